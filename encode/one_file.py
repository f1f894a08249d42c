"""The file that `lazygguf encode -o` writes. docs/encoding.md describes its format."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..container import is_gguf_name
from ..errors import GGUFError, brief, printable
from ..storage import results
from ..storage.atomic import replacing
from .bulk import ShardEntry

FORMAT_VERSION = "1"

# safetensors allows a header of this size. It holds the prompts, and two tensors for each.
_HEADER_BYTES, _LEAST_BYTES_PER_PROMPT = 100_000_000, 140


class OutputFile:
    """A `bulk.Writer` that holds all results in RAM, and writes them to `partial` at the end.

    A result is found by its prompt's number, so the job must not go on after a bad prompt.
    """

    # Nothing is kept from an earlier run.
    finished = failed = frozenset[str]()

    def __init__(
        self, path: str, partial: Path, prompts: Sequence[str], metadata: dict[str, str]
    ) -> None:
        self._path, self._partial, self._metadata = path, partial, metadata
        self._tensors: dict[str, Tensor] = {}
        self._numbers: dict[str, list[int]] = {}
        for number, prompt in enumerate(prompts):
            self._numbers.setdefault(prompt, []).append(number)

    def read_entries(self, prompts: Iterable[str]) -> Iterable[ShardEntry]:
        return ()

    def add_shard(self, entries: Sequence[ShardEntry]) -> None:
        """Keep a copy of each result under every number that its prompt has."""
        for entry in entries:
            for number in self._numbers[entry.prompt]:
                results.flatten(entry.result, self._tensors, f".{number}")

    def finish(self) -> None:
        try:
            save_file(self._tensors, self._partial, self._metadata)
        except SafetensorError as error:
            found = f"it could not be written ({brief(error)})"
            remedy = "Free some space, or give --output-dir, which keeps what is finished."
            raise GGUFError(self._path, found, remedy) from error


def refuse_input_or_gguf(path: str, inputs: Iterable[str]) -> None:
    is_input = os.path.exists(path) and any(os.path.samefile(path, other) for other in inputs)
    if is_input or is_gguf_name(path) or is_gguf_name(os.path.realpath(path)):
        found = "the output would replace an input or a model"
        raise GGUFError(path, found, "End -o with .safetensors.")


def _require_room_in_header(path: str, prompts: Sequence[str]) -> None:
    in_header = len(json.dumps(json.dumps(prompts))) + _LEAST_BYTES_PER_PROMPT * len(prompts)
    if in_header > _HEADER_BYTES:
        found = "these prompts do not fit the 100 MB header of one safetensors file"
        raise GGUFError(path, found, "Give --output-dir in place of -o.")


@contextlib.contextmanager
def output_file(
    path: str, prompts: Sequence[str], model_path: str, layer: int, chat: bool
) -> Iterator[OutputFile]:
    """Yield a writer whose file becomes `path` only if the block completes.

    A path that cannot be written is refused before the block starts.
    """
    _require_room_in_header(path, prompts)
    metadata = {
        "lazygguf.encoding": FORMAT_VERSION,
        "model": printable(os.path.basename(model_path)),
        "layer": str(layer),
        "chat": json.dumps(chat),
        "prompts": json.dumps(prompts),
    }
    with replacing(path) as partial:
        yield OutputFile(path, partial, prompts, metadata)
