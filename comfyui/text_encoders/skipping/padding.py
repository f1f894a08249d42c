"""Runs a transformer without the masked padding at either end of a prompt."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .known_transformers import Transformer

Arguments = dict[str, Any]

# The arguments that are [batch, positions, ...], and those that have nothing to do with positions.
# With any other, such as an image's positions, nothing is left out.
BY_POSITION = {"x", "embeds", "attention_mask"}
WITHOUT_POSITIONS = {"num_tokens", "intermediate_output", "final_layer_norm_intermediate", "dtype"}


def is_padding(clip_model: Any, token: Any) -> bool:
    """Say whether a token, which may be an embedding or an image, is an `SDClipModel`'s pad."""
    return isinstance(token, int) and token == clip_model.special_tokens["pad"]


def padding_is_harmless(transformer: Transformer, arguments: Arguments) -> bool:
    """Say whether masked positions can be added or taken away, with no effect on the others."""
    given = {name for name, value in arguments.items() if value is not None} - {"embeds_info"}
    has_media = any(each["type"] != "embedding" for each in arguments.get("embeds_info") or ())
    all_are_known = given <= BY_POSITION | WITHOUT_POSITIONS
    return transformer.traits.masks_padding and all_are_known and not has_media


def _attended_span(transformer: Transformer, arguments: Arguments) -> slice | None:
    """Return the span from the first to the last position that any prompt of the batch attends to.

    Return None if nothing may be left out.
    """
    if not padding_is_harmless(transformer, arguments) or arguments.get("attention_mask") is None:
        return None
    attended = arguments["attention_mask"].cpu().any(dim=0).nonzero().flatten().tolist()
    return slice(attended[0], attended[-1] + 1) if attended else None


def _run_on_span(
    forward: Callable[..., Any], transformer: Transformer, arguments: Arguments, span: slice
) -> tuple[Tensor | None, ...]:
    shortened = arguments | {
        name: value[:, span].contiguous()
        for name, value in arguments.items()
        if name in BY_POSITION and value is not None
    }
    # T5's positions are relative. RoPE's are too, but for how their angles are rounded.
    if "position_ids" in inspect.signature(transformer.forward).parameters:
        device = arguments["attention_mask"].device
        shortened["position_ids"] = torch.arange(span.start, span.stop, device=device)[None]
    return forward(**shortened)


def _padded(
    outputs: tuple[Tensor | None, ...], before: int, after: int, value: float
) -> tuple[Tensor | None, ...]:
    """Pad the positions of each output, which is [..., positions, width], with `value`."""
    return tuple(
        None if states is None else functional.pad(states, (0, 0, before, after), value=value)
        for states in outputs
    )


def run_without_zeroed_padding(
    forward: Callable[..., Any], transformer: Transformer, arguments: Arguments
) -> Any:
    """Run only the attended positions, and give zeros for the others.

    This is for an `SDClipModel` with `zero_out_masked`.
    """
    if (span := _attended_span(transformer, arguments)) is None:
        return forward(**arguments)
    length = arguments["attention_mask"].shape[1]
    outputs = _run_on_span(forward, transformer, arguments, span)
    return _padded(outputs, span.start, length - span.stop, 0.0)


def run_without_cut_padding(
    forward: Callable[..., Any], transformer: Transformer, arguments: Arguments
) -> Any:
    """Run without the padding on the left, and give one position of NaN in its place.

    This is for a caller that keeps as many positions, from the end, as the mask has ones. For
    LTX-2, the whole padding would take up to 770 MB.
    """
    span, mask = _attended_span(transformer, arguments), arguments.get("attention_mask")
    if span is None or mask is None or span.start == 0:
        return forward(**arguments)
    if len(mask) > 1 or not mask[0, span.start :].all():  # Masked positions would be kept.
        return forward(**arguments)
    return _padded(_run_on_span(forward, transformer, arguments, span), 1, 0, math.nan)
