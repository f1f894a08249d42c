"""A GGUF text encoder as a transformers model, with its weights still packed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
import transformers
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..container import GGUFMetadata
from ..dequant import dequantize_tensor
from ..errors import GGUFError, some
from ..families import Family
from ..families.detect import IdentifiedFile
from ..quant.int8.layers import set_matmul
from ..quant.matmuls import EXACT
from ..quant.tensor import StateDict, is_quantized, pack_floats, with_params
from ..weights.text_encoder import ROPE_FREQS, read_with_rope_freqs
from .batches import Batch
from .config import supported_family

_T5_TIED = "encoder.embed_tokens.weight"


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Put the parameters of the modules that this thread builds on the meta device.

    accelerate's `init_empty_weights` does so for all threads. Buffers still get memory, because
    their values come from the config.
    """
    thread = threading.get_ident()

    def to_meta(module: Module, name: str, parameter: Parameter) -> Parameter:
        if threading.get_ident() != thread:
            return parameter
        return Parameter(parameter.to("meta"), requires_grad=False)

    # torch uses what the hook returns, although its annotation says None.
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def _in_dtype(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a packed matrix, or a copy of a vector, which unlike the map may be written to."""
    weight = pack_floats(weight)
    if is_quantized(weight):
        return with_params(weight, orig_dtype=dtype)
    return weight.to(dtype, copy=True)


def _check_shapes(path: str, model: Module, weights: StateDict) -> None:
    wanted = {key: value.shape for key, value in model.named_parameters(remove_duplicate=False)}
    found = {key: value.shape for key, value in weights.items()}
    if unfit := sorted(key for key in wanted | found if wanted.get(key) != found.get(key)):
        name = type(model).__name__
        raise GGUFError(path, f"the weights {some(unfit)} are missing or misshapen for a {name}")


def _set(model: Module, key: str, value: Tensor) -> None:
    path, _, name = key.rpartition(".")
    setattr(model.get_submodule(path), name, value)


def build_model(
    file: GGUFMetadata,
    family: Family,
    state_dict: StateDict,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> transformers.PreTrainedModel:
    """Build a family's transformers model around these weights, which stay packed.

    `state_dict` has ComfyUI's names, and may have ROPE_FREQS. Meta tensors stay such.
    """
    weights = {key.removeprefix("model."): weight for key, weight in state_dict.items()}
    weights.pop("lm_head.weight", None)
    divisors = weights.pop(ROPE_FREQS, None)
    assert family.hf_class
    model_class = getattr(transformers, family.hf_class)
    shapes = {key: tuple(weight.shape) for key, weight in state_dict.items()}
    config = model_class.config_class(**family.hf_config.from_gguf(file, shapes), use_cache=False)
    with _parameters_on_meta():
        model = model_class(config).eval()
    is_t5 = "shared.weight" in weights
    _check_shapes(
        file.path, model, weights | ({_T5_TIED: weights["shared.weight"]} if is_t5 else {})
    )
    # As `from_pretrained` has it: T5's `wo` overflows in float16.
    in_float32 = (model._keep_in_fp32_modules if dtype == torch.float16 else None) or ()
    for key, weight in weights.items():
        if not weight.is_meta:
            own = torch.float32 if any(part in in_float32 for part in key.split(".")) else dtype
            _set(model, key, Parameter(_in_dtype(weight, own).to(device), requires_grad=False))
    if is_t5:
        _set(model, _T5_TIED, model.shared.weight)
    if divisors is not None:
        model.rotary_emb.inv_freq /= dequantize_tensor(divisors, torch.float32).cpu()
    for key, buffer in list(model.named_buffers()):
        _set(model, key, buffer.to(device))
    return model


def load_model(
    encoder: IdentifiedFile,
    device: torch.device,
    matmul: str = EXACT,
    dtype: torch.dtype = torch.float32,
) -> transformers.PreTrainedModel:
    file, family = encoder.file, supported_family(encoder)
    model = build_model(file, family, read_with_rope_freqs(family, file), device, dtype)
    set_matmul(model, matmul, device, dtype)
    return model


@torch.inference_mode()
def padded_hidden_states(model: transformers.PreTrainedModel, batch: Batch, layer: int) -> Tensor:
    device = model.get_input_embeddings().weight.device
    mask = None if batch.mask.all() else batch.mask.to(device, torch.long)
    output = model(batch.ids.to(device), attention_mask=mask, output_hidden_states=layer != -1)
    return (output.last_hidden_state if layer == -1 else output.hidden_states[layer]).cpu()


@torch.inference_mode()
def hidden_states_of_batch(
    model: transformers.PreTrainedModel, all_ids: Sequence[Sequence[int]], layer: int = -1
) -> list[Tensor]:
    """Encode prompts together, and return [tokens, width] for each.

    Layer 0 is the embeddings, and only the last is normalized.
    """
    states = padded_hidden_states(model, Batch.of(all_ids), layer)
    return [padded[: len(ids)] for padded, ids in zip(states, all_ids, strict=True)]


def hidden_states(model: transformers.PreTrainedModel, ids: list[int], layer: int = -1) -> Tensor:
    return hidden_states_of_batch(model, [ids], layer)[0]
