"""Which fixtures `encode` runs and `quantize` converts, as their families' records say."""

from fixtures.models import MODELS
from lazygguf.families import FAMILIES

from .originals import manifest


def family_of(name):
    (family,) = (family for family in FAMILIES if family.name == MODELS[name].family)
    return family


RUNS = [name for name, record in MODELS.items() if family_of(name).hf_class and record.encodes]
WRITTEN = [
    name
    for name in MODELS
    if manifest(name)["config"]["model_type"] in family_of(name).hf_model_types
]
