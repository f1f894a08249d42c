"""Runs a text encoder on many prompts at once, with one of its matrices in memory at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..container import GGUFFile
from ..encode.prompts import read_prompts
from ..families.readings import LAST
from ..hf.batches import Batch, require_embeddings, tokenize_prompts
from ..hf.config import SUPPORTED_FAMILIES
from ..quant.int8.layers import announce, may_round
from ..quant.matmuls import INT8
from ..quant.tensor import with_params
from ..vocab import load_tokenizer
from ..weights.text_encoder import ROPE_FREQS
from .model import Model
from .progress import Tick, no_tick

# Given the key of a Linear's weight and its input as [tokens, width], their matmul.
Linear = Callable[[str, Tensor], Tensor]

EMBEDDING_KEYS = ("shared.weight", "model.embed_tokens.weight")

# So many multiplications take a slow CPU about a second.
_PRODUCTS_AT_ONCE = 1 << 35


def built_in_prompts(name: str) -> list[str]:
    """Read the `calibration` or the `comparison` prompts. The two have none in common."""
    path = resources.files(__package__) / "prompts" / f"{name}.txt"
    return [prompt.text for prompt in read_prompts(str(path))]


def can_run(model: Model) -> bool:
    return model.family in SUPPORTED_FAMILIES


def embedding_key_of(model: Model) -> str:
    return next(key for key in EMBEDDING_KEYS if key in model.weights)


def is_linear(model: Model, key: str) -> bool:
    """Tell whether this is the weight of a Linear that an encode runs."""
    is_other = key in (*EMBEDDING_KEYS, "lm_head.weight", ROPE_FREQS) or "attention_bias" in key
    return len(model.weights[key].shape) == 2 and not is_other


def tokenize(model: Model, prompts: Sequence[str]) -> list[list[int]]:
    tokenizer = load_tokenizer(GGUFFile(model.path, model.metadata, {}))
    all_ids = tokenize_prompts(tokenizer, prompts, False, model.path)
    require_embeddings(tokenizer, all_ids, model.weights[embedding_key_of(model)].shape[0])
    return all_ids


def int8_linear(model: Model, device: torch.device) -> Linear:
    """Return the `Linear` of a model that is loaded with matmul on int8."""
    keys = [key for key in model.weights if is_linear(model, key) and may_round(key)]
    packed = {key: model.weights[key].load() for key in keys if model.weights[key].is_quantized}
    announce(packed.values(), device, torch.float32)

    def linear(key: str, x: Tensor) -> Tensor:
        if key not in packed:
            return x @ model.weights[key].values(device).T
        return ops.linear(x, with_params(packed[key], matmul=INT8).to(device))

    return linear


def matmul_in_steps(x: Tensor, weight: Tensor, tick: Tick = no_tick) -> Tensor:
    """Return `x @ weight.T` by some rows at a time, because one matmul cannot be cancelled."""
    out, count = x.new_empty(len(x), len(weight)), max(256, _PRODUCTS_AT_ONCE // weight.numel())
    for rows, result in zip(x.split(count), out.split(count), strict=True):
        torch.mm(rows, weight.T, out=result)
        tick()
    return out


def blocks_of(network: torch.nn.Module) -> torch.nn.ModuleList:
    return next(each for each in network.modules() if isinstance(each, torch.nn.ModuleList))


def network_for(
    model: Model, batch: Batch, device: torch.device, linear: Linear | None = None
) -> tuple[Any, Tensor]:
    """Build the model for one batch, and return it with the ids that it has for those tokens."""
    from ..hf.model import build_model  # transformers takes seconds to import.

    assert model.family
    # The network gets an embedding of only the rows that the prompts use.
    used, ids = batch.ids.unique(return_inverse=True)
    embedding, mask = embedding_key_of(model), batch.mask.to(device)
    state_dict = {
        embedding: model.require_finite(embedding, model.weights[embedding].rows(used, device))
    }
    linears = [key for key in model.weights if is_linear(model, key)]
    for key, weight in model.weights.items():
        if key in linears:
            state_dict[key] = torch.empty(weight.shape, device="meta")
        elif key not in (embedding, "lm_head.weight"):
            state_dict[key] = model.require_finite(key, weight.values().clone())
    network = build_model(model.hparams, model.family, state_dict, device)

    def forward(key: str, bias: Tensor | None, x: Tensor) -> Tensor:
        """Run one Linear, leaving the padding out of the matmul."""
        if linear:
            result = linear(key, x[mask])
        else:
            result = matmul_in_steps(x[mask], model.weights[key].values(device))
        out = result.new_zeros(*mask.shape, result.shape[1])
        out[mask] = result if bias is None else result + bias
        return out

    for key in linears:
        layer = network.get_submodule(key.removeprefix("model.").removesuffix(".weight"))
        layer.forward = functools.partial(forward, key, layer.bias)
    return network, ids.to(device)


def states_of(
    network: torch.nn.Module, ids: Tensor, attended: Tensor, layers: Sequence[int] | None = (LAST,)
) -> list[Tensor]:
    """Run a network, and return [prompts, tokens, width] for each of a `Reading`'s `layers`."""
    blocks, found = blocks_of(network), {}
    count = len(blocks) + 1
    numbers = range(count) if layers is None else [number % count for number in layers]

    def keep(number: int, block: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        found[number] = inputs[0]

    for number in set(numbers) - {len(blocks)}:
        blocks[number].register_forward_pre_hook(functools.partial(keep, number))
    mask = attended.to(ids.device, torch.long)
    found[len(blocks)] = network(ids, attention_mask=mask).last_hidden_state
    return [found[number] for number in numbers]


@torch.inference_mode()
def last_hidden_states(
    model: Model, batch: Batch, device: torch.device, linear: Linear | None = None
) -> Tensor:
    """Return the last hidden states of all the prompts, as [tokens, width]."""
    (states,) = states_of(*network_for(model, batch, device, linear), batch.mask)
    return model.require_finite("that the encoder gives", states[batch.mask.to(device)])
