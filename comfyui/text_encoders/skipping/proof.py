"""Compares a short encode with and without one kind of skipping.

ComfyUI's loop runs at its full depth, with a few tokens, and all but a few layers pass their input
on. A cheap function stands in for each Linear. So no matrix is read or sent, and neither the
file's quant types nor int8 can blur the comparison.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from ...attributes import temporary_attributes
from ...bulk.batches import run_together
from ...feature import may_be_a_change
from .known_transformers import Transformer
from .unread_layers import layers_to_run
from .verdicts import Kind

logger = logging.getLogger("lazygguf")

Rows = list[list[int]]

# T5 tells distances apart in another way from 8 on.
_TOKENS, _FEWER_TOKENS, _LENGTH = 10, 5, 16

# Rounding alone gives about 1e-6.
_TOLERANCE = 1e-4


def _mixed(out_features: int, number: int, x: Tensor) -> Tensor:
    """Stand in for a Linear: pick each token's channels, in an order that differs with `number`."""
    channels = torch.arange(out_features, device=x.device) * 7 + 13 * number
    return x.index_select(-1, channels % x.shape[-1]) / 4


def _idle(out_features: int, x: Tensor) -> Tensor:
    """Stand in for a Linear with zeros, so that its layer passes its input on."""
    return x.new_zeros(*x.shape[:-1], out_features)


@contextlib.contextmanager
def _stand_ins(model: Module, idle: Sequence[Module]) -> Iterator[None]:
    """Replace each Linear of the model. ComfyUI's quantized ones are not of torch's class."""
    idle_modules = {module for layer in idle for module in layer.modules()}
    linears = (each for each in model.modules() if "out_features" in vars(each))
    with contextlib.ExitStack() as stack:
        for number, linear in enumerate(linears):
            forward = functools.partial(_mixed, vars(linear)["out_features"], number)
            if linear in idle_modules:
                forward = functools.partial(_idle, vars(linear)["out_features"])
            stack.enter_context(temporary_attributes(linear, forward=forward))
        yield


@contextlib.contextmanager
def _only_layers(layers: ModuleList, numbers: Collection[int]) -> Iterator[None]:
    """Run the first layer and the numbered ones. Each other returns what the one before it did."""
    last: list[Any] = [None]

    def run(forward: Callable[..., Any] | None, *args: Any, **options: Any) -> Any:
        if forward:
            last[0] = forward(*args, **options)
        return last[0]

    with contextlib.ExitStack() as stack:
        for number, layer in enumerate(layers):
            forward = functools.partial(run, layer.forward if number in (0, *numbers) else None)
            stack.enter_context(temporary_attributes(layer, forward=forward))
        yield


@contextlib.contextmanager
def _cheaply(clip_model: Any, transformer: Transformer, kind: Kind) -> Iterator[None]:
    """Leave only the layers at which this kind of skipping is likeliest to go wrong.

    Gemma 4's layers read each other's keys, so its other layers run too, with idle Linears.
    """
    lists = (each for each in transformer.module.children() if isinstance(each, ModuleList))
    layers = transformer.layers or max(lists, key=len)
    numbers = [0, len(layers) // 2, len(layers) - 1]
    if kind == Kind.LAYERS:
        count = layers_to_run(clip_model, len(layers))
        numbers = [0, count - 1, count, len(layers) - 1]
    others = [layer for number, layer in enumerate(layers) if number not in numbers]
    with _stand_ins(clip_model, others), _only_layers(transformer.layers, numbers):
        yield


def _row(clip_model: Any, count: int, length: int = 0, pad_left: bool = False) -> list[int]:
    """Return a prompt of `count` ordinary tokens, padded to `length`."""
    special = clip_model.special_tokens
    ids = [token for token in range(100, 120) if token not in special.values()][:count]
    start, end = ([special[name]] if name in special else [] for name in ("start", "end"))
    row = [*start, *ids, *end]
    pads = [special["pad"]] * (length - len(row))
    return pads + row if pad_left else row + pads


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Compare each position by itself, since one token's states can dwarf all others."""
    if found.shape != expected.shape or not expected.any():
        return False
    found, expected = found.float(), expected.float()
    return bool(((found - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())


def _holds(comparison: Callable[[], bool]) -> bool:
    """Run a comparison apart from the encode in progress, its batch and its progress bar."""
    try:
        return contextvars.Context().run(comparison)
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


def _is_unchanged_in_a_batch(clip_model: Any, kinds: Collection[Kind]) -> bool:
    prompts = [[_row(clip_model, count)] for count in (_TOKENS, _TOKENS - 1)]
    found = run_together([functools.partial(_encode, clip_model, kinds, rows) for rows in prompts])
    return all(map(_agree, found, (_encode(clip_model, (), rows) for rows in prompts)))


def _is_unchanged_without_padding(
    clip_model: Any, transformer: Transformer, kinds: Collection[Kind], prompt: Sequence[Any]
) -> bool:
    """Compare a short padding at full depth, and one as long as the prompt's in the first layer."""
    is_cut = Kind.CUT_PADDING in kinds
    is_left = is_cut or (
        isinstance(prompt[0], int) and prompt[0] == clip_model.special_tokens["pad"]
    )
    counts = (_TOKENS,) if is_cut else (_TOKENS, _FEWER_TOKENS)  # Weights add an empty prompt.
    short = [_row(clip_model, count, _LENGTH, is_left) for count in counts]
    if not _is_unchanged(clip_model, kinds, short):
        return False
    if transformer.traits.layers is None or len(prompt) <= _LENGTH:
        return True
    long = [_row(clip_model, _TOKENS, len(prompt), is_left)]
    only_the_first = {transformer.traits.layers: transformer.layers[:1]}
    with (
        temporary_attributes(transformer.module, **only_the_first),
        temporary_attributes(clip_model, layer="last", layer_idx=None),
    ):
        return _is_unchanged(clip_model, kinds, long)


def of_clip_model(
    clip_model: Any, transformer: Transformer, tokens: Any, trusted: Collection[Kind], kind: Kind
) -> bool:
    """Say whether an `SDClipModel` gives the same with `kind` added to the trusted kinds."""
    kinds = [*trusted, kind]

    def compare() -> bool:
        with _cheaply(clip_model, transformer, kind):
            if kind == Kind.LAYERS:
                return _is_unchanged(clip_model, kinds, [_row(clip_model, _FEWER_TOKENS)])
            if kind == Kind.BATCH:
                return _is_unchanged_in_a_batch(clip_model, kinds)
            return _is_unchanged_without_padding(clip_model, transformer, kinds, tokens[0])

    return _holds(compare)


def of_ltx_cut(outer: Module, encode: Callable[..., Any], clip_model: Any, tokens: Any) -> bool:
    """Say whether `encode`, a method of the model around `clip_model`, ignores the left padding.

    The whole transformer is idle, so that `outer` rounds the same values in both runs.
    """

    def compare() -> bool:
        row = [(token, 1.0) for token in _row(clip_model, _TOKENS, _LENGTH, pad_left=True)]
        results = []
        for kinds in ([Kind.CUT_PADDING], []):
            with temporary_attributes(clip_model, kinds_on_trial=kinds):
                results.append(encode({name: [row] for name in tokens})[0])
        return _agree(*results)

    with _stand_ins(outer, idle=[clip_model]), _only_layers(clip_model.shortenable().layers, ()):
        return _holds(compare)
