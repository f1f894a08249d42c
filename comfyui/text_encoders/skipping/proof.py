"""Compares an encode with and without one kind of skipping, made cheap by `stand_ins.py`."""

from __future__ import annotations

import contextvars
import functools
import itertools
import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...attributes import temporary_attributes
from ...bulk.batches import run_together
from ...feature import may_be_a_change
from .known_transformers import Transformer
from .padding import is_padding
from .stand_ins import cheap_layers, cheap_linears
from .verdicts import Kind

logger = logging.getLogger("lazygguf")

Rows = list[list[int]]

# T5 tells distances apart in another way from 8 on.
_TOKENS, _FEWER_TOKENS, _SHORT = 10, 5, 16

# Prompts share a proof in ranges of this many tokens.
_LENGTH_STEP = 64

# Rounding alone gives about 1e-6.
_TOLERANCE = 1e-4


def length_for(tokens: int) -> int:
    """Return the length at which a prompt of so many tokens is proved: the end of its range."""
    return math.ceil(max(tokens, 1) / _LENGTH_STEP) * _LENGTH_STEP


def _row(clip_model: Any, count: int, length: int = 0, pad_left: bool = False) -> list[int]:
    """Return a prompt of `count` ordinary tokens, padded to `length`."""
    special = clip_model.special_tokens
    ids = itertools.cycle(token for token in range(100, 120) if token not in special.values())
    start, end = ([special[name]] if name in special else [] for name in ("start", "end"))
    row = [*start, *itertools.islice(ids, count), *end]
    pads = [special["pad"]] * (length - len(row))
    return pads + row if pad_left else row + pads


class _NothingToCompare(Exception):
    """The whole encode gave zeros or NaN, as the stand-ins do with a hole in the embedding."""


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Compare each position by itself, since one token's states can dwarf all others."""
    if not expected.any() or not expected.isfinite().all():
        raise _NothingToCompare
    if found.shape != expected.shape:
        return False
    found, expected = found.float(), expected.float()
    return bool(((found - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())


def _holds(comparison: Callable[[], bool]) -> bool | None:
    """Run a comparison apart from the encode in progress, its batch and its progress bar.

    None says that it proved nothing, for a cause in the file and not in ComfyUI.
    """
    try:
        return contextvars.Context().run(comparison)
    except _NothingToCompare:
        return None
    except Exception as error:
        if not may_be_a_change(error):
            raise
        logger.debug("lazygguf: a proof of skipping failed", exc_info=True)
        return False


def _encode(clip_model: Any, kinds: Collection[Kind], rows: Rows) -> Tensor:
    with temporary_attributes(clip_model, kinds_on_trial=kinds):
        return clip_model(rows)[0]


def _is_unchanged(clip_model: Any, kinds: Collection[Kind], rows: Rows) -> bool:
    found, expected = _encode(clip_model, kinds, rows), _encode(clip_model, (), rows)
    if Kind.CUT_PADDING in kinds:
        found, expected = found[..., -_TOKENS:, :], expected[..., -_TOKENS:, :]
    return _agree(found, expected)


def _is_unchanged_in_a_batch(clip_model: Any, kinds: Collection[Kind], length: int) -> bool:
    prompts = [[_row(clip_model, count)[:length]] for count in (_TOKENS, length)]
    found = run_together([functools.partial(_encode, clip_model, kinds, rows) for rows in prompts])
    return all(map(_agree, found, (_encode(clip_model, (), rows) for rows in prompts)))


def _is_unchanged_without_padding(
    clip_model: Any, kinds: Collection[Kind], length: int, is_left: bool
) -> bool:
    """Compare a short padding, and one to `length`."""
    # A prompt with weights is encoded together with an empty one.
    counts = (_TOKENS,) if Kind.CUT_PADDING in kinds else (_TOKENS, _FEWER_TOKENS)
    short = [_row(clip_model, count, _SHORT, is_left) for count in counts]
    if not _is_unchanged(clip_model, kinds, short):
        return False
    # All of LTX-2's layers would take 770 MB at that length.
    layer = "last" if clip_model.layer == "all" else clip_model.layer
    with temporary_attributes(clip_model, layer=layer):
        return _is_unchanged(clip_model, kinds, [_row(clip_model, _TOKENS, length, is_left)])


def of_clip_model(
    clip_model: Any,
    transformer: Transformer,
    prompt: Sequence[Any],
    kinds: Sequence[Kind],
    length: int,
) -> bool | None:
    """Say whether an `SDClipModel` gives the same with these kinds, of which the last is new."""
    is_left = Kind.CUT_PADDING in kinds or is_padding(clip_model, prompt[0])

    def compare() -> bool:
        with cheap_linears(clip_model), cheap_layers(transformer):
            if kinds[-1] == Kind.LAYERS:
                count = length // 2 if is_left or is_padding(clip_model, prompt[-1]) else length
                return _is_unchanged(clip_model, kinds, [_row(clip_model, count, length, is_left)])
            if kinds[-1] == Kind.BATCH:
                return _is_unchanged_in_a_batch(clip_model, kinds, length)
            return _is_unchanged_without_padding(clip_model, kinds, length, is_left)

    return _holds(compare)


def of_ltx_cut(
    outer: Module, encode: Callable[..., Any], clip_model: Any, tokens: Any, length: int
) -> bool | None:
    """Say whether `encode`, a method of the model around `clip_model`, ignores the left padding.

    The transformer's Linears are idle, so that `outer` rounds the same values in both runs. It is
    given all layers with a short padding, and two with one to `length`.
    """

    def is_unchanged(padded_length: int, layer: Any) -> bool:
        row = [(token, 1.0) for token in _row(clip_model, _TOKENS, padded_length, pad_left=True)]
        results = []
        for kinds in ([Kind.CUT_PADDING], []):
            with temporary_attributes(clip_model, kinds_on_trial=kinds, layer=layer):
                results.append(encode({name: [row] for name in tokens})[0])
        return _agree(*results)

    def compare() -> bool:
        with cheap_linears(outer, idle=clip_model), cheap_layers(clip_model.shortenable()):
            return is_unchanged(_SHORT, clip_model.layer) and is_unchanged(length, [0, 1])

    return _holds(compare)
