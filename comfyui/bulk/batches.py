"""Runs the transformer of several encodes as one batch, so that weights are read once.

ComfyUI encodes one prompt at a time, and each family adds its own steps before and after the
transformer. So each encode is stopped where it calls the transformer. The calls are run together,
and each encode is then started anew and handed its share of the output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...hf.batches import batch_tokens, by_length
from ..text_encoders.skipping.known_transformers import Transformer
from ..text_encoders.skipping.padding import (
    BY_POSITION,
    WITHOUT_POSITIONS,
    Arguments,
    padding_is_harmless,
)

Outputs = tuple[Tensor | None, ...]

# The arguments that a batch has in common. The transformers do not read `num_tokens`.
_OPTIONS = sorted(WITHOUT_POSITIONS - {"num_tokens"})


class _Call(NamedTuple):
    """One call of a transformer's `forward`.

    `inputs` are [rows, positions, ...]. Only calls of one `kind` can run together.
    """

    forward: Callable[..., Any]
    kind: tuple[Any, ...]
    options: Arguments
    inputs: dict[str, Tensor]

    @property
    def mask(self) -> Tensor:
        return self.inputs["attention_mask"]


class _Stopped(BaseException):
    """Stops an encode where it calls the transformer.

    It is not an `Exception`, which the code on its way out might catch.
    """

    def __init__(self, call: _Call) -> None:
        self.call = call


@dataclass
class _Encode:
    """One prompt's encode, which is attempted again after each of its calls has been answered.

    outputs: those of its calls so far, in RAM.
    used: how many of them this attempt has had.
    """

    run: Callable[[], Any]
    outputs: list[Outputs] = field(default_factory=list)
    used: int = 0


_current: ContextVar[_Encode | None] = ContextVar("lazygguf_batch", default=None)


def is_gathering() -> bool:
    """Say whether this encode is one of those of a `run_together`."""
    return _current.get() is not None


def _as_call(
    forward: Callable[..., Any], transformer: Transformer, arguments: Arguments
) -> _Call | None:
    """Return the call as a `_Call`, or None if padding on its right would change its result."""
    arguments = dict(arguments)
    positions = arguments.pop("position_ids", None)
    if not padding_is_harmless(transformer, arguments):
        return None
    inputs = {name: arguments[name] for name in BY_POSITION if arguments.get(name) is not None}
    states = inputs.get("embeds", inputs.get("x"))
    if states is None or not states.is_floating_point():
        return None
    ones = torch.ones(states.shape[:2], dtype=torch.long, device=states.device)
    counts_from_zero = positions is None or positions.tolist() == [list(range(states.shape[1]))]
    # A position that may attend to no other attends to all, and so to the padding too.
    if not counts_from_zero or not inputs.setdefault("attention_mask", ones)[:, 0].all():
        return None
    options = {"x": None} | {name: arguments[name] for name in _OPTIONS if name in arguments}
    return _Call(forward, (transformer.module, repr(options), *sorted(inputs)), options, inputs)


def in_a_batch(forward: Callable[..., Any], transformer: Transformer) -> Callable[..., Any]:
    """Wrap a transformer's `forward` so that its calls join the current `run_together`."""
    encode = _current.get()
    assert encode is not None

    def stop_or_answer(**arguments: Any) -> Any:
        if (call := _as_call(forward, transformer, arguments)) is None:
            return forward(**arguments)
        if encode.used == len(encode.outputs):
            raise _Stopped(call)
        outputs = encode.outputs[encode.used]
        encode.used += 1
        # Copies, because ComfyUI changes them in place.
        return tuple(None if x is None else x.to(call.mask.device, copy=True) for x in outputs)

    return stop_or_answer


def _padded(values: Tensor, length: int) -> Tensor:
    return functional.pad(values, (0, 0) * (values.ndim - 2) + (0, length - values.shape[1]))


def _run_batch(calls: Sequence[_Call]) -> list[Outputs]:
    """Run the calls as one padded batch, and return each one's share of the outputs.

    Each output is [rows, ..., positions, width].
    """
    length = max(call.mask.shape[1] for call in calls)
    inputs = {
        name: torch.cat([_padded(call.inputs[name], length) for call in calls])
        for name in calls[0].inputs
    }
    outputs = [x if x is None else x.cpu() for x in calls[0].forward(**calls[0].options | inputs)]
    shares, row = [], 0
    for rows, positions in (call.mask.shape for call in calls):
        own = (slice(row, row + rows), ..., slice(positions), slice(None))
        shares.append(tuple(x if x is None else x[own].contiguous() for x in outputs))
        row += rows
    return shares


def _answer(stopped: Sequence[tuple[_Encode, _Call]]) -> None:
    """Run the stopped calls in batches of similar length, and give each encode its outputs."""
    by_kind: dict[tuple[Any, ...], list[tuple[_Encode, _Call]]] = {}
    for encode, call in stopped:
        by_kind.setdefault((*call.kind, len(call.mask)), []).append((encode, call))
    for alike in by_kind.values():
        masks = [call.mask for _, call in alike]
        tokens = batch_tokens(masks[0].device) // len(masks[0])
        for group in by_length([mask.shape[1] for mask in masks], tokens):
            for at, outputs in zip(group, _run_batch([alike[at][1] for at in group]), strict=True):
                alike[at][0].outputs.append(outputs)


def run_together(encodes: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run the encodes with their transformer calls batched, and return what each returns.

    All must use one CLIP, and each may be called several times.
    """
    waiting, results = dict(enumerate(map(_Encode, encodes))), [None] * len(encodes)
    while waiting:
        stopped = []
        for at, encode in list(waiting.items()):
            encode.used = 0
            token = _current.set(encode)
            try:
                results[at] = encode.run()
                del waiting[at]
            except _Stopped as stop:
                stopped.append((encode, stop.call))
            finally:
                _current.reset(token)
        _answer(stopped)
    return results
