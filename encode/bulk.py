"""Encodes many prompts into a folder of shards, and does only what the folder lacks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..errors import GGUFError, printable
from ..hf.batches import MAX_TOKENS, by_length
from ..storage import results
from ..storage.cache import EncodingCache, checksum
from ..storage.sizes import size_text
from .folder import OutputFolder, ShardEntry
from .prompt_files import Prompt

logger = logging.getLogger("lazygguf")

# A shard is what is held in RAM, and what is lost when a run is killed. At T5-XXL's width: 67 MB.
SHARD_TOKENS, SHARD_PROMPTS = 4096, 256

# A longer text is no prompt, and tokenizing it could take minutes.
MAX_CHARACTERS = 200_000

# If so many prompts fail before any succeeds, the fault is not theirs.
_FAILURES_TO_GIVE_UP = 8


class Encoded(NamedTuple):
    """A result, as `results.py` takes it, or the problem that there was."""

    result: Any = None
    problem: str = ""
    cache_key: str = ""


class Encoder(Protocol):
    """settings: all that decides its results, as JSON. cache: the node's, if they belong in it."""

    path: str
    settings: dict[str, Any]
    cache: EncodingCache | None

    def count_tokens(self, prompt: str) -> int:
        """Raises a `GGUFError` for a prompt that it cannot take."""

    def cache_key(self, prompt: str) -> str: ...

    def encode(self, prompts: Sequence[str]) -> list[Encoded]: ...


Shard = list[str]
Finished = tuple[Shard, list[Encoded]]
Run = Generator[Finished, None, None]


def encode_here(encoder: Encoder, shards: Iterable[Shard]) -> Run:
    return ((shard, encoder.encode(shard)) for shard in shards)


def _checked_length(encoder: Encoder, text: str) -> int:
    if len(text) > MAX_CHARACTERS:
        raise GGUFError("", f"it has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
    if not 0 < (count := encoder.count_tokens(text)) <= MAX_TOKENS:
        raise GGUFError("", f"it has {count} tokens, and encode takes 1 to {MAX_TOKENS}")
    return count


class EncodeJob:
    """One run of the command: `plan`, then `store` for each shard, then `finish`.

    `report` is told of each prompt that is left out, with its problem filled in.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        folder: OutputFolder,
        dtype: torch.dtype,
        report: Callable[[Prompt], None],
    ) -> None:
        self.prompts, self.folder, self.dtype, self._report = prompts, folder, dtype, report
        self.by_text: dict[str, list[Prompt]] = {}
        for prompt in prompts:
            if prompt.problem:
                report(prompt)
            else:
                self.by_text.setdefault(prompt.text, []).append(prompt)
        self.found = [text for text in self.by_text if text in folder.places]
        self.encoded = self._failures = 0
        self._cache: EncodingCache | None = None
        self._cache_keys: list[str] = []
        self._model = ""

    def _leave_out(self, text: str, problem: str) -> None:
        for prompt in self.by_text[text]:
            self._report(prompt._replace(problem=problem))

    def plan(self, encoder: Encoder) -> list[Shard]:
        """The shards that are missing. They are those that an unbroken run would have made."""
        self._cache, self._model = encoder.cache, encoder.path
        self.folder.rewrite_index(self.prompts)
        self._refill_cache(encoder)
        lengths = {}
        # Where ComfyUI pads all prompts to one length, their texts' lengths give the order.
        for text in sorted(self.by_text.keys() - self.found, key=lambda text: (len(text), text)):
            try:
                lengths[text] = _checked_length(encoder, text)
            except GGUFError as error:
                self._leave_out(text, error.found)
        shards = []
        for is_retry in (False, True):
            texts = [text for text in lengths if (text in self.folder.failed) == is_retry]
            groups = by_length([lengths[text] for text in texts], SHARD_TOKENS, SHARD_PROMPTS)
            shards += [[texts[at] for at in group] for group in groups]
        return shards

    def _refill_cache(self, encoder: Encoder) -> None:
        """The checksum fits only a result that was not rounded, and was made by the same code."""
        if (cache := self._cache) is None:
            return
        keys = {text: encoder.cache_key(text) for text in self.found}
        self._cache_keys += keys.values()
        room = cache.limit
        for entry in self.folder.entries(text for text in keys if not cache.holds(keys[text])):
            if room > 0 and entry.checksum == checksum(keys[entry.prompt], entry.result):
                room -= cache.put(keys[entry.prompt], entry.result)
        cache.trim()

    def _entry(self, text: str, encoded: Encoded) -> ShardEntry:
        problem, result = encoded.problem, results.in_dtype(encoded.result, self.dtype)
        if not results.has_only_finite_values(encoded.result):
            problem = "the text encoder gave values that are NaN or infinite"
        elif not results.has_only_finite_values(result):
            problem = "its values are too large for float16, but not for --dtype bfloat16"
        if problem:
            self._leave_out(text, problem)
            self._failures += 1
            return ShardEntry(text)
        self.encoded += 1
        if self._cache is None:
            return ShardEntry(text, result)
        self._cache.put(encoded.cache_key, encoded.result)
        self._cache_keys.append(encoded.cache_key)
        return ShardEntry(text, result, checksum(encoded.cache_key, encoded.result))

    def store(self, shard: Shard, encoded: Sequence[Encoded]) -> None:
        entries = [self._entry(text, each) for text, each in zip(shard, encoded, strict=True)]
        if any(entry.result is not None for entry in entries):
            self.folder.add_shard(entries)
            self.folder.extend_index(prompt for text in shard for prompt in self.by_text[text])
        elif not self.folder.places and self._failures >= _FAILURES_TO_GIVE_UP:
            found = f"none of the first {self._failures} prompts could be encoded"
            remedy = "See their lines above, and check for damage with `lazygguf verify`."
            raise GGUFError(self._model, found, remedy)
        if self._cache:
            self._cache.trim()

    def finish(self) -> None:
        self.folder.rewrite_index(self.prompts)
        cache = self._cache
        if cache and (absent := sum(not cache.holds(key) for key in self._cache_keys)):
            logger.warning(
                "lazygguf: %s lacks %d of the encodings. It keeps %s (--cache-size). "
                "It is refilled only from float32 shards that this ComfyUI and lazygguf made.",
                printable(str(cache.folder)),
                absent,
                size_text(cache.limit),
            )
