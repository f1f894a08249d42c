"""Says which of a model's layers may multiply in int8, and marks their weights."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..formats import PACKABLE, Format
from ..matmuls import EXACT, INT8, MATMULS
from ..tensor import has_whole_rows, params_of, with_params
from .selection import prepare

logger = logging.getLogger("lazygguf")

# A block has a number, and its layers have names below that. Embedders and final layers have not.
_IN_A_BLOCK = re.compile(r"(^|\.)[0-9]+\.[^0-9]")
# Modulation, embedders within blocks, and the routers of experts: an error there reaches every
# channel of a token. `norm` is diffusers' name for a block's modulation.
_SENSITIVE_WORDS = (
    *("mod[cfx]*", "modulation", "ada_?ln", "scale_shift", "film", "norm"),
    *("t?emb", "embed(der|ding)?s?", "time", "final", "router"),
)
_SENSITIVE = re.compile(rf"(^|[._])({'|'.join(_SENSITIVE_WORDS)})([._0-9]|$)", re.IGNORECASE)


def may_round(path: str) -> bool:
    """Say whether the layer at this path in a model is one that int8 does no special harm to."""
    return bool(_IN_A_BLOCK.search(path)) and not _SENSITIVE.search(path)


def quant_formats(weight: Tensor) -> list[Format]:
    """Return the quant types of a packed weight. One of floats has none, and so stays exact.

    So does one whose blocks run on from row to row.
    """
    if not has_whole_rows(weight):
        return []
    params = params_of(weight)
    formats = (PACKABLE[each.qtype] for each in [part.params for part in params.parts] or [params])
    return [fmt for fmt in formats if fmt.read]


def announce(weights: Iterable[Tensor], device: torch.device, dtype: torch.dtype) -> None:
    """Warn if these weights of a model will not be multiplied in int8."""
    if formats := dict.fromkeys(fmt for weight in weights for fmt in quant_formats(weight)):
        prepare(device, formats, dtype)
    else:
        logger.warning(
            "lazygguf: matmul is exact and not int8, because the model's blocks have no quantized "
            "Linear. Use a quant of it, such as Q8_0 or Q4_K_M."
        )


def set_matmul(
    model: Module,
    matmul: str,
    device: torch.device,
    dtype: torch.dtype,
    heads: Iterable[Module] = (),
) -> None:
    """Give a freshly loaded model its choice. `device` and `dtype` are what it will compute in.

    `heads` give a language model's logits. They are up to a third of what a generated token reads,
    and take int8 as in llama.cpp.
    """
    if matmul not in MATMULS:
        raise ValueError(f"matmul is {matmul!r}. Choose {EXACT} or {INT8}.")
    if matmul == EXACT:
        return
    layers = (layer for path, layer in model.named_modules() if may_round(path))
    marked = []
    for layer in (*layers, *heads):
        if (weight := layer._parameters.get("weight")) is not None and quant_formats(weight):
            layer.weight = Parameter(with_params(weight, matmul=INT8), requires_grad=False)
            marked.append(weight)
    announce(marked, device, dtype)
