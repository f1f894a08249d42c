"""docs/models.md follows from the families."""

from lazygguf.families import FAMILIES
from lazygguf.families.clip_types import DUAL_CLIP_LOADER, USES
from support.manual import rows


def test_the_models_table_is_the_family_table():
    def cells(use):
        types = ", ".join(f"`{name}`" for name in use.types) or "any"
        loader = "dual" if use.node == DUAL_CLIP_LOADER else "single"
        projector = "for images" if use.family.projectors and use.uses_mmproj else "no"
        return [use.models, use.encoder, types, loader, projector]

    _heading, *documented = [row for row in rows("docs/models.md") if len(row) == 5]
    assert documented == list(map(cells, USES))
    assert {use.family for use in USES} == {f for f in FAMILIES if f.te_model_prefixes}
