"""Quantizes an encoder's Linears for the inputs that real prompts give them.

All prompts go through the model once, as one batch. Each Linear is quantized when they reach it, to
every type that is wanted. So only one weight and one Hessian are in memory at a time. The prompts
go on through the original weight, so that a file is the same whichever others are made with it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..errors import GGUFError
from ..families.detect import FileKind
from ..families.node_names import CALIBRATE_NODE, SAVE_IMATRIX_NODE, TITLES
from ..hf.batches import Batch
from . import running
from .blocks.gptq import GPTQ, quantize_with_gptq
from .blocks.packing import QUANTIZERS
from .llama_cpp_weights import convert_tensor, name_in_file
from .model import Model
from .progress import Tick

logger = logging.getLogger("lazygguf")

# With padding, and before the padded copies that T5 gets. All their activations are in memory.
MAX_CALIBRATION_TOKENS = 16_384
MAX_PROMPT_TOKENS = 256
FEW_TOKENS = 1_000

_T5_PAD, _ONE_PADDED_IN = 0, 8

# A few thousand tokens show only roughly how columns move together, so the Hessian's diagonal is
# raised by this share. With GPTQ's usual 1%, the result would fit only those prompts.
_DAMPING = 0.5
_HESSIAN_PANEL = 256


def require_runnable(model: Model) -> None:
    if not running.can_run(model):
        what = model.family.name if model.family else f"this {model.kind.value}"
        remedy = "Quantize it without prompts."
        if model.kind == FileKind.DIFFUSION:
            nodes = f"{TITLES[CALIBRATE_NODE]} and {TITLES[SAVE_IMATRIX_NODE]}"
            remedy = f"Sample with it in ComfyUI, through {nodes}, and give that file as --imatrix."
        raise GGUFError(model.path, f"calibration runs the model, and cannot run {what}", remedy)


def calibration_batch(model: Model, prompts: Sequence[str]) -> Batch:
    require_runnable(model)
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


def _hessian_of(x: Tensor, tick: Tick) -> Tensor:
    """Return `x.T @ x` panel by panel, which can be cancelled and computes only one triangle."""
    hessian = x.new_empty(x.shape[1], x.shape[1])
    for start in range(0, len(hessian), _HESSIAN_PANEL):
        end = start + _HESSIAN_PANEL
        panel = x[:, start:end].T @ x[:, start:]
        hessian[start:end, start:], hessian[start:, start:end] = panel, panel.T
        tick()
    return hessian


def _gptq_for(x: Tensor, tick: Tick) -> GPTQ:
    # A few tokens, such as a language model's first, are so large that they would drown the rest.
    norms = x.norm(dim=1, keepdim=True)
    hessian = _hessian_of(x / torch.maximum(norms, norms.mean()).clamp(min=1e-20), tick)
    diagonal = hessian.diagonal()
    # The second term is for columns that these prompts never used.
    diagonal += _DAMPING * (diagonal + 0.1 * diagonal.mean()) + 1e-12
    return GPTQ(hessian, tick)


def calibrated_names(model: Model, types: Mapping[str, Type]) -> list[str]:
    """Return the names of the tensors that calibration quantizes, in a file with these types."""
    assert model.family
    keys = (key for key in model.weights if running.is_linear(model, key))
    names = (name_in_file(model.family, key) for key in keys)
    return [name for name in names if types[name] in QUANTIZERS]


def quantize_linears(
    model: Model,
    batch: Batch,
    wanted: Mapping[str, Collection[Type]],
    device: torch.device,
    write: Callable[[str, Type, Tensor], None],
    tick: Tick,
) -> None:
    """Quantize Linears with GPTQ to the types that are `wanted` for their names in the file.

    `write` is given each name, type and the bytes.
    """
    last: tuple[Tensor, GPTQ] | None = None

    def linear(key: str, x: Tensor) -> Tensor:
        nonlocal last
        assert model.family
        name = name_in_file(model.family, key)
        weight = model.require_finite(key, model.weights[key].values(device))
        for qtype in wanted.get(name, ()):
            if last is None or not torch.equal(last[0], x):  # Q, K and V have the same input.
                last = None  # Free it first.
                last = x, _gptq_for(model.require_finite(f"before {key}", x), tick)
            with model.naming_overflow(name, qtype, weight):
                stored = convert_tensor(model, name, weight)
                write(name, qtype, quantize_with_gptq(stored, qtype, last[1], tick))
        return running.matmul_in_steps(x, weight, tick)

    running.last_hidden_states(model, batch, device, linear)
