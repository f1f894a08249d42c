"""Applies a scheme's name table to a header: renames, and finds what is missing or misshapen."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..container import GGUFFile, limits
from ..errors import GGUFError, brief, some
from .schema import Family, Scheme

_NUMBERED = re.compile(r"((?:\w+\.)?(?:blk|deepstack)\.)(0|[1-9][0-9]{0,8})(\..+)")
_WHOLE_NAMES = (".weight", ".bias", "ssm_a", "_min", "_max")

_BLOCK_COUNTS = {
    "blk.": "{arch}.block_count",
    "enc.blk.": "{arch}.block_count",
    "v.blk.": "clip.vision.block_count",
    "a.blk.": "clip.audio.block_count",
}

# A weight may be stored joined with others, or in pieces. The transforms sort that out.
_STORED_AS = {
    **{f"attn_{x}": ("attn_qkv",) for x in "qkv"},
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

# The number of axes that a text weight has, and which of them is as long as the model is wide.
_WIDTH_AXES = {
    **dict.fromkeys(
        ("attn_norm", "ffn_norm", "output_norm", "post_attention_norm", "post_ffw_norm"), (1, 0)
    ),
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_qkv", "ffn_gate", "ffn_up"), (2, 1)),
    **dict.fromkeys(("token_embd", "output"), (2, 1)),
    **dict.fromkeys(("attn_output", "attn_o", "ffn_down"), (2, 0)),
}


def _pattern(name: str) -> tuple[str, int]:
    """`blk.3.attn_q.weight` gives `blk.{}.attn_q.weight` and 3."""
    match = _NUMBERED.fullmatch(name)
    return (f"{match[1]}{{}}{match[3]}", int(match[2])) if match else (name, 0)


def original_name(scheme: Scheme, name: str) -> str | None:
    pattern, block = _pattern(name)
    stem, _, end = pattern.rpartition(".")
    for table in (scheme.names, scheme.extra):
        if pattern in table:
            return table[pattern].format(block)
        if stem in table and end in ("weight", "bias"):
            return f"{table[stem].format(block)}.{end}"
    return None


def width(file: GGUFFile) -> int:
    table = file.tensors.get("token_embd.weight")
    return file.get("{arch}.embedding_length", table.shape[-1] if table and table.shape else 0)


def used_tensors(scheme: Scheme, file: GGUFFile) -> list[str]:
    """Without what the scheme drops, and without the last blocks if they only draft tokens."""
    names = [name for name in file.tensors if not re.fullmatch(scheme.drop, name)]
    if drafting := file.get("{arch}.nextn_predict_layers", 0):
        return [
            name
            for name in names
            if _pattern(name)[1] < file.count("{arch}.block_count") - drafting
        ]
    return names


def _blocks(file: GGUFFile, prefix: str, seen: set[int]) -> list[int]:
    if prefix not in _BLOCK_COUNTS:
        return sorted(seen)
    stated = file.get(_BLOCK_COUNTS[prefix], 0) - file.get("{arch}.nextn_predict_layers", 0)
    count = max(stated, max(seen, default=0) + 1)
    if count > limits.BLOCKS:
        raise GGUFError(
            file.path, f"the number of blocks is {count}, past the limit of {limits.BLOCKS}"
        )
    return list(range(count))


def _is_stored(file: GGUFFile, name: str) -> bool:
    if name in file.tensors:
        return True
    head, stem, end = ["", "", *name.rsplit(".", 2)][-3:]
    return all(f"{head}.{piece}.{end}" in file.tensors for piece in _STORED_AS.get(stem, ("",)))


def missing(scheme: Scheme, file: GGUFFile) -> list[str]:
    patterns, seen = set(), dict[str, set[int]]()
    for pattern, block in map(_pattern, used_tensors(scheme, file)):
        patterns.add(pattern)
        seen.setdefault(pattern.partition("{}")[0], set()).add(block)
    absent = []
    for entry in (*scheme.names, *scheme.extra):
        prefix, numbered, _ = entry.partition("{}")
        weight = entry if entry.endswith(_WHOLE_NAMES) else f"{entry}.weight"
        wanted = [weight] if entry in scheme.names or weight in patterns else []
        head, _, stem = entry.rpartition(".")
        spellings = [entry, *(f"{head}.{piece}" for piece in _STORED_AS.get(stem, ()))]
        wanted += [f"{entry}.bias"] * any(f"{name}.bias" in patterns for name in spellings)
        for block in _blocks(file, prefix, seen.get(prefix, set())) if numbered else [0]:
            names = [p.format(block) for p in wanted if not _is_stored(file, p.format(block))]
            if names and not scheme.lacks(file, entry, block):
                absent += names
    return list(dict.fromkeys(absent))


def misshapen(family: Family, file: GGUFFile) -> Iterator[str]:
    wide = width(file)
    shapes = {name: file.tensors[name].shape for name in used_tensors(family, file)}
    for name, shape in shapes.items():
        stem, _, end = name.rpartition(".")
        head, _, part = stem.rpartition(".")
        rank, axis = _WIDTH_AXES.get(part, (0, 0))
        weight, down = shapes.get(f"{stem}.weight", ()), shapes.get(f"{head}.ffn_down.weight", ())
        if 0 in shape or (end == "weight" and rank and (len(shape) != rank or shape[axis] != wide)):
            yield f"{brief(name)} has the shape {shape}, in a model {wide} wide"
        elif end == "bias" and weight and shape != weight[: max(1, len(weight) - 1)]:
            yield f"{brief(name)} has the shape {shape}, beside a weight of {weight}"
        elif end == "weight" and part in ("ffn_gate", "ffn_up") and down and shape != down[::-1]:
            yield f"{brief(name)} has the shape {shape}, beside an ffn_down of {down}"


def check(scheme: Scheme, file: GGUFFile) -> None:
    if absent := missing(scheme, file):
        raise GGUFError(file.path, f"this {scheme.name} file is missing the weights {some(absent)}")
    if isinstance(scheme, Family) and (found := next(misshapen(scheme, file), None)):
        raise GGUFError(file.path, f"a weight is misshapen: {found}")
