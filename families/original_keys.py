"""Finds the family of an encoder's original weights, from their keys or from their config."""

from __future__ import annotations

import re

from ..vocab.tokenizer_files import SPIECE_MODEL
from . import FAMILIES
from .configs import Shapes
from .names import split_block_number, stored_name
from .schema import Family

# LLaVA and Gemma 3 only put their tower's output among the tokens, so any decoder may have one.
_LLAVA_TOWER = r"(model\.)?(vision_tower|vision_model|multi_modal_projector)\."
TOWER_KEY = re.compile(rf"{_LLAVA_TOWER}|(model\.)?visual\.")

_BUFFER = re.compile(r"(.*\.)?(logit_scale|rotary_emb\.inv_freq|position_ids)")

MODEL_TYPES = tuple(dict.fromkeys(name for family in FAMILIES for name in family.hf_model_types))


def is_unused(family: Family, key: str) -> bool:
    """Tell whether a GGUF file of the encoder is right to leave this weight out."""
    return bool(_BUFFER.fullmatch(key) or re.fullmatch(family.unused_keys, key))


def _is_in_name_table(family: Family, key: str) -> bool:
    """Tell whether the family has this weight. Only a bias that its table lists counts."""
    name = stored_name(family, key)
    if name and name.endswith(".bias"):
        return split_block_number(name)[0] in (*family.names, *family.optional_names)
    return name is not None


def _accounts_for_every_key(family: Family, shapes: Shapes) -> bool:
    towers = {key.partition(".")[0] for each in family.projectors for key in each.names.values()}
    return all(
        _is_in_name_table(family, key)
        or is_unused(family, key)
        or key.partition(".")[0] in towers
        or re.match(_LLAVA_TOWER, key)
        or key == SPIECE_MODEL.key  # The one embedded tokenizer that can be converted.
        for key in shapes
    )


def families_of_keys(shapes: Shapes) -> list[Family]:
    """Return the families whose `matches_keys` holds, and which account for every key."""
    return [f for f in FAMILIES if f.matches_keys(shapes) and _accounts_for_every_key(f, shapes)]


def family_of_keys(shapes: Shapes) -> Family | None:
    """Return the family of weights that come without a config, if their keys leave no doubt."""
    families = families_of_keys(shapes)
    return families[0] if len(families) == 1 else None


def family_of_model_type(model_type: str, shapes: Shapes) -> Family:
    """Return the family that lists this one of MODEL_TYPES. Where several do, the keys decide."""
    listing = [family for family in FAMILIES if model_type in family.hf_model_types]
    return max(listing, key=lambda family: family.matches_keys(shapes))
