"""The file that `lazygguf encode` writes. docs/headless.md describes its format."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..container import is_gguf_name
from ..errors import GGUFError, printable

FORMAT_VERSION = "1"


class Encoding(NamedTuple):
    prompt: str
    input_ids: list[int]
    hidden_states: Tensor


def refuse_to_replace(path: str, inputs: Iterable[str]) -> None:
    is_input = os.path.exists(path) and any(os.path.samefile(path, other) for other in inputs)
    if is_input or is_gguf_name(path):
        found = "the output would replace an input or a model"
        raise GGUFError(path, found, "End -o with .safetensors.")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Path]:
    """A temporary path that becomes `path` only if the block completes."""
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise GGUFError(path, "this is not a file name in an existing folder", "Choose another -o.")
    with tempfile.TemporaryDirectory(prefix=".lazygguf-", dir=target.parent) as folder:
        yield Path(folder, "partial")
        os.replace(Path(folder, "partial"), target)


def save_encodings(
    path: Path, encodings: Sequence[Encoding], model_path: str, layer: int, chat: bool
) -> None:
    tensors = {}
    for number, encoding in enumerate(encodings):
        tensors[f"hidden_states.{number}"] = encoding.hidden_states.contiguous()
        tensors[f"input_ids.{number}"] = torch.tensor(encoding.input_ids)
    metadata = {
        "lazygguf.encoding": FORMAT_VERSION,
        "model": printable(os.path.basename(model_path)),
        "layer": str(layer),
        "chat": json.dumps(chat),
        "prompts": json.dumps([encoding.prompt for encoding in encodings]),
    }
    save_file(tensors, path, metadata)
