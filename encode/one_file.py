"""The file that `lazygguf encode -o` writes. docs/encoding.md describes its format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..container import is_gguf_name
from ..errors import GGUFError, brief, printable
from ..storage.atomic import replacing

FORMAT_VERSION = "1"

# safetensors allows a header of this size. It holds the prompts, and two tensors for each.
_HEADER_BYTES, _LEAST_BYTES_PER_PROMPT = 100_000_000, 140


class Encoding(NamedTuple):
    prompt: str
    input_ids: list[int]
    hidden_states: Tensor


def refuse_input_or_gguf(path: str, inputs: Iterable[str]) -> None:
    is_input = os.path.exists(path) and any(os.path.samefile(path, other) for other in inputs)
    if is_input or is_gguf_name(path) or is_gguf_name(os.path.realpath(path)):
        found = "the output would replace an input or a model"
        raise GGUFError(path, found, "End -o with .safetensors.")


def require_room_for(path: str, prompts: Sequence[str]) -> None:
    in_header = len(json.dumps(json.dumps(prompts))) + _LEAST_BYTES_PER_PROMPT * len(prompts)
    if in_header > _HEADER_BYTES:
        found = "these prompts do not fit the 100 MB header of one safetensors file"
        raise GGUFError(path, found, "Give --output-dir in place of -o.")


def save_encodings(
    path: str, encodings: Iterable[Encoding], model_path: str, layer: int, chat: bool
) -> None:
    """A path that cannot be written is refused before the first encoding is asked for."""
    with replacing(path) as partial:
        tensors, prompts = {}, []
        for number, encoding in enumerate(encodings):
            tensors[f"hidden_states.{number}"] = encoding.hidden_states.contiguous()
            tensors[f"input_ids.{number}"] = torch.tensor(encoding.input_ids)
            prompts.append(encoding.prompt)
        metadata = {
            "lazygguf.encoding": FORMAT_VERSION,
            "model": printable(os.path.basename(model_path)),
            "layer": str(layer),
            "chat": json.dumps(chat),
            "prompts": json.dumps(prompts),
        }
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            remedy = "Free some space, or give --output-dir, which keeps what is finished."
            raise GGUFError(path, f"it could not be written ({brief(error)})", remedy) from error
