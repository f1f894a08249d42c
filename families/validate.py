"""Finds the tensors that a file lacks, or has in a wrong shape, from its header alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ..container import GGUFFile, limits
from ..errors import GGUFError, brief, some
from .names import embedding_length, mtp_block_count, split_block_number, used_tensors
from .schema import Family, Schema
from .vision_steps import CLIP_LIMIT_SUFFIXES

# A name table's entry that ends like this is a tensor's whole name. Any other is a layer's.
_WHOLE_NAME_ENDINGS = (".weight", ".bias", "ssm_a", *CLIP_LIMIT_SUFFIXES)

_BLOCK_COUNT_KEYS = {
    "blk.": "{arch}.block_count",
    "enc.blk.": "{arch}.block_count",
    "v.blk.": "clip.vision.block_count",
    "a.blk.": "clip.audio.block_count",
}

# A layer may be stored fused with others, or in parts. A converter step or a fixup rebuilds it.
_ALSO_STORED_AS = {
    "attn_q": ("attn_qkv",),
    "attn_k": ("attn_qkv",),
    "attn_v": ("attn_qkv",),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

# For a language model's layer: its weight's number of axes, and the one of the model's width.
_NORMS = ("attn_norm", "ffn_norm", "output_norm", "post_attention_norm", "post_ffw_norm")
_WIDTH_AXES = {
    **dict.fromkeys(_NORMS, (1, 0)),
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_qkv", "ffn_gate", "ffn_up"), (2, 1)),
    **dict.fromkeys(("token_embd", "output"), (2, 1)),
    **dict.fromkeys(("attn_output", "attn_o", "ffn_down"), (2, 0)),
}


def _name_parts(name: str) -> tuple[str, str, str]:
    """Split `blk.0.attn_q.weight` into `blk.0`, `attn_q` and `weight`."""
    path, _, suffix = name.rpartition(".")
    block, _, layer = path.rpartition(".")
    return block, layer, suffix


def _other_spelling(name: str) -> list[str]:
    """List the tensors that together may stand for this one. For most there are none."""
    block, layer, suffix = _name_parts(name)
    return [f"{block}.{other}.{suffix}" for other in _ALSO_STORED_AS.get(layer, ())]


def _is_stored(file: GGUFFile, name: str) -> bool:
    others = _other_spelling(name)
    return name in file.tensors or (bool(others) and all(other in file.tensors for other in others))


def _block_numbers(file: GGUFFile, prefix: str, seen: set[int]) -> list[int]:
    """List the blocks that the file should have: as many as it states, or its tensors imply."""
    if prefix not in _BLOCK_COUNT_KEYS:
        return sorted(seen)
    stated = file.get(_BLOCK_COUNT_KEYS[prefix], 0) - mtp_block_count(file)
    count = max(stated, max(seen, default=0) + 1)
    if count > limits.BLOCKS:
        found = f"the number of blocks is {count}, past the limit of {limits.BLOCKS}"
        raise GGUFError(file.path, found)
    return list(range(count))


def _required_patterns(schema: Schema, entry: str, present: set[str]) -> list[str]:
    """List the tensors that every block needs for one entry of a name table.

    An optional weight, or a bias, is required of every block once any block has it.
    """
    weight = entry if entry.endswith(_WHOLE_NAME_ENDINGS) else f"{entry}.weight"
    bias = f"{entry}.bias"
    required = []
    if entry in schema.names or weight in present:
        required.append(weight)
    if present.intersection([bias, *_other_spelling(bias)]):
        required.append(bias)
    return required


def missing(schema: Schema, file: GGUFFile) -> list[str]:
    present: set[str] = set()
    blocks_seen: dict[str, set[int]] = defaultdict(set)
    for name in used_tensors(schema, file):
        pattern, block = split_block_number(name)
        present.add(pattern)
        blocks_seen[pattern.partition("{}")[0]].add(block)
    absent = []
    for entry in (*schema.names, *schema.optional_names):
        prefix, is_numbered, _ = entry.partition("{}")
        required = _required_patterns(schema, entry, present)
        for block in _block_numbers(file, prefix, blocks_seen[prefix]) if is_numbered else [0]:
            names = [pattern.format(block) for pattern in required]
            names = [name for name in names if not _is_stored(file, name)]
            if names and not schema.may_omit(file, entry, block):
                absent += names
    return list(dict.fromkeys(absent))


def _fits_width(layer: str, shape: tuple[int, ...], width: int) -> bool:
    if layer not in _WIDTH_AXES:
        return True
    axes, axis = _WIDTH_AXES[layer]
    return len(shape) == axes and shape[axis] == width


def misshapen(family: Family, file: GGUFFile) -> Iterator[str]:
    """Describe each tensor whose shape disagrees with the model's width or a neighbour."""
    width = embedding_length(file)
    shapes = {name: file.tensors[name].shape for name in used_tensors(family, file)}
    for name, shape in shapes.items():
        block, layer, suffix = _name_parts(name)
        if 0 in shape or (suffix == "weight" and not _fits_width(layer, shape, width)):
            yield f"{brief(name)} has the shape {shape}, in a model {width} wide"
        elif suffix == "bias":
            weight = shapes.get(name.removesuffix("bias") + "weight")
            # A norm's bias has its weight's shape. Any other lacks the weight's last axis.
            if weight and shape != (weight if len(weight) == 1 else weight[:-1]):
                yield f"{brief(name)} has the shape {shape}, beside a weight of {weight}"
        elif suffix == "weight" and layer in ("ffn_gate", "ffn_up"):
            down = shapes.get(f"{block}.ffn_down.weight")
            if down and shape != down[::-1]:
                yield f"{brief(name)} has the shape {shape}, beside an ffn_down of {down}"


def check_tensors(schema: Schema, file: GGUFFile) -> None:
    if absent := missing(schema, file):
        raise GGUFError(file.path, f"this {schema.name} file is missing the weights {some(absent)}")
    if isinstance(schema, Family) and (found := next(misshapen(schema, file), None)):
        raise GGUFError(file.path, f"a weight is misshapen: {found}")
