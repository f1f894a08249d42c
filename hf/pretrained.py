"""`from_gguf`: a model and a tokenizer to use where those of `from_pretrained` would be."""

from __future__ import annotations

import torch
import transformers
from torch.nn import Module

from ..container import read_gguf
from ..errors import StrPath
from ..families.detect import identify
from ..quant.matmuls import EXACT
from ..quant.tensor import is_quantized
from .model import load_model
from .tokenizer import transformers_tokenizer

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _require_frozen(model: Module, inputs: object) -> None:
    """Refuse a pass that is to train a packed weight, which would get no gradient."""
    if torch.is_grad_enabled():
        for key, weight in model.named_parameters():
            if weight.requires_grad and is_quantized(weight):
                raise RuntimeError(
                    f"{key} is a packed GGUF weight, which cannot be trained. Freeze it with "
                    "requires_grad_(False), and train a LoRA or the layers after the encoder."
                )


def from_gguf(
    path: StrPath,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    matmul: str = EXACT,
) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerFast]:
    """Load a llama.cpp file as transformers' encoder, with packed weights, and its tokenizer.

    `dtype` is what the model computes in. `matmul` is "exact" or "int8".

    >>> model, tokenizer = from_gguf("t5xxl-Q8_0.gguf", "cuda", torch.bfloat16)
    >>> states = model(**tokenizer("a red fox", return_tensors="pt").to("cuda"))[0]
    """
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}. Choose one of {', '.join(map(str, _DTYPES))}.")
    encoder = identify(read_gguf(path))
    model = load_model(encoder, torch.device(device), matmul, dtype)
    model.register_forward_pre_hook(_require_frozen)
    return model, transformers_tokenizer(encoder.file)
