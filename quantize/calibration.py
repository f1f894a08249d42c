"""Quantizes an encoder's Linears for the inputs that real prompts give them.

All prompts go through the model once, as one batch. Each Linear is quantized when they reach it,
and they go on through the result. So only one weight and one Hessian are in memory at a time.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..errors import GGUFError
from ..hf.batches import Batch
from ..quant import dispatch
from . import running
from .blocks.gptq import GPTQ, quantize_with_gptq
from .blocks.packing import QUANTIZERS
from .llama_cpp_weights import convert_tensor, name_in_file
from .model import Model

logger = logging.getLogger("lazygguf")

# With padding, and before the padded copies that T5 gets. All their activations are in memory.
MAX_CALIBRATION_TOKENS = 16_384
MAX_PROMPT_TOKENS = 256
FEW_TOKENS = 1_000

_T5_PAD, _ONE_PADDED_IN = 0, 8

# A few thousand tokens show only roughly how columns move together, so the Hessian's diagonal is
# raised by this share. With GPTQ's usual 1%, the result would fit only those prompts.
_DAMPING = 0.5


def calibration_batch(model: Model, prompts: Sequence[str]) -> Batch:
    if not running.can_run(model):
        what = model.family.name if model.family else f"this {model.kind.value}"
        found = f"calibration runs the model, and cannot run {what}"
        raise GGUFError(model.path, found, "Quantize it without prompts.")
    # No more than these could be used, however short they are.
    all_ids = running.tokenize(model, prompts[: MAX_CALIBRATION_TOKENS // 2])
    # One long prompt would pad all the others. A cut one keeps its last token, which is T5's EOS.
    length = min(sorted(map(len, all_ids))[len(all_ids) * 9 // 10], MAX_PROMPT_TOKENS)
    used = [
        ids[: min(len(ids), length) - 1] + ids[-1:]
        for ids in all_ids[: MAX_CALIBRATION_TOKENS // length]
    ]
    if len(used) < len(prompts):
        logger.warning("lazygguf: calibration takes the first %d prompts.", len(used))
    if (count := sum(map(len, used))) < FEW_TOKENS:
        message = "lazygguf: %d tokens are few to calibrate with. Give a hundred prompts or more."
        logger.warning(message, count)
    if running.embedding_key_of(model) == "shared.weight":
        # Flux and SD3 pad T5's prompt without a mask, so most of their conditioning is padding.
        starts = [ids[: len(ids) // 3] + ids[-1:] for ids in used[::_ONE_PADDED_IN]]
        used += [ids + [_T5_PAD] * (length - len(ids)) for ids in starts]
    return Batch.of(used)


def _gptq_for(x: Tensor) -> GPTQ:
    # A few tokens, such as a language model's first, are so large that they would drown the rest.
    norms = x.norm(dim=1, keepdim=True)
    x = x / torch.maximum(norms, norms.mean()).clamp(min=1e-20)
    hessian = x.T @ x
    diagonal = hessian.diagonal()
    # The second term is for columns that these prompts never used.
    diagonal += _DAMPING * (diagonal + 0.1 * diagonal.mean()) + 1e-12
    return GPTQ(hessian)


def quantize_linears(
    model: Model,
    batch: Batch,
    types: Mapping[str, Type],
    device: torch.device,
    write: Callable[[str, Tensor], None],
) -> None:
    """Quantize each Linear with GPTQ, and give `write` its name in the file and its bytes."""
    last: tuple[Tensor, GPTQ] | None = None

    def linear(key: str, x: Tensor) -> Tensor:
        nonlocal last
        assert model.family
        name = name_in_file(model.family, key)
        weight = model.require_finite(key, model.weights[key].values(device))
        if types[name] not in QUANTIZERS:
            return x @ weight.T
        if last is None or not torch.equal(last[0], x):  # Q, K and V have the same input.
            last = None  # Free it first.
            last = x, _gptq_for(model.require_finite(f"before {key}", x))
        with model.naming_overflow(name, types[name], weight):
            stored = convert_tensor(model, name, weight)
            packed = quantize_with_gptq(stored, types[name], last[1])
        write(name, packed)
        rounded = dispatch.dequantize(packed, types[name], torch.float32)
        return x @ convert_tensor(model, name, rounded, undo=True).T

    running.last_hidden_states(model, batch, device, linear)
