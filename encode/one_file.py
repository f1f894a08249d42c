"""The file that `lazygguf encode -o` writes. docs/encoding.md describes its format."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..container import is_gguf_name
from ..errors import GGUFError, printable
from ..storage import results
from ..storage.inputs import InputFiles
from ..storage.new_file import new_file
from ..storage.safetensors_stream import HEADER_BYTES, bytes_of, plan_safetensors
from .bulk import ShardEntry

FORMAT, FORMAT_VERSION = "lazygguf.encoding", "1"

# The header holds the prompts, and two tensors for each.
_LEAST_BYTES_PER_PROMPT = 140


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
        planned = {name: (tuple(each.shape), each.dtype) for name, each in self._tensors.items()}
        header, order, _ = plan_safetensors(planned, self._metadata)
        _require_room_in_header(self._path, len(header))
        try:
            with self._partial.open("wb") as output:
                output.write(header)
                output.writelines(bytes_of(self._tensors[name]) for name in order)
        except OSError as error:
            found = f"it could not be written ({error.strerror})"
            remedy = "Free some space, or give --output-dir, which keeps what is finished."
            raise GGUFError(self._path, found, remedy) from error


def _is_an_encoding(path: str) -> bool:
    """Tell whether `encode -o` wrote this file. A folder's shards have another key."""
    try:
        with safe_open(path, "np") as file:
            return FORMAT in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def _require_room_in_header(path: str, nbytes: int) -> None:
    if nbytes > HEADER_BYTES:
        found = "these prompts do not fit the 100 MB header of one safetensors file"
        raise GGUFError(path, found, "Give --output-dir in place of -o.")


@contextlib.contextmanager
def output_file(
    path: str, prompts: Sequence[str], settings: dict[str, str], inputs: InputFiles, force: bool
) -> Iterator[OutputFile]:
    """Yield a writer whose file becomes `path` only if the block completes.

    A path that cannot be written is refused before the block starts. An earlier encoding is
    replaced without `force`.
    """
    if is_gguf_name(path) or is_gguf_name(os.path.realpath(path)):
        found = "the output is a safetensors file, and would replace or pass for a GGUF model"
        raise GGUFError(path, found, "End -o with .safetensors.")
    metadata = {FORMAT: FORMAT_VERSION, **settings, "prompts": json.dumps(prompts)}
    least = len(json.dumps(metadata)) + _LEAST_BYTES_PER_PROMPT * len(prompts)
    _require_room_in_header(path, least)
    with new_file(path, least, inputs, force, _is_an_encoding) as partial:
        yield OutputFile(path, partial, prompts, metadata)


def as_metadata(model_path: str, options: dict[str, Any]) -> dict[str, str]:
    """Return an encoder's options as the file's metadata spells them."""
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in options.items()}
    return {"model": printable(os.path.basename(model_path))} | texts
