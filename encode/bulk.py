"""The job behind `lazygguf encode`: takes prompts through an encoder to a writer, in shards."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..errors import GGUFError, printable
from ..hf.batches import MAX_TOKENS, by_length
from ..storage import results
from ..storage.cache import EncodingCache, checksum
from ..storage.inputs import InputFiles
from ..storage.sizes import size_text
from .prompts.prompt import Prompt, group_by_text

logger = logging.getLogger("lazygguf")

# A shard is what is held in RAM, and what is lost when a run is killed. At T5-XXL's width: 67 MB.
SHARD_TOKENS, SHARD_PROMPTS = 4096, 256

# A longer text is no prompt, and tokenizing it could take minutes.
MAX_CHARACTERS = 200_000

# If so many prompts fail before any succeeds, the fault is not theirs.
_FAILURES_TO_GIVE_UP = 8

# The problem of a prompt whose result is not finite.
NOT_FINITE = "the text encoder gave values that are NaN or infinite"


class Encoded(NamedTuple):
    """One prompt's result, as `storage/results.py` takes it, or the problem that there was."""

    result: Any = None
    problem: str = ""
    cache_key: str = ""


class Encoder(Protocol):
    """A text encoder that the job can run.

    options: its `settings` without the files' digests.
    cache: the node's, if the results belong in it.
    """

    path: str
    options: dict[str, Any]
    files: InputFiles
    cache: EncodingCache | None

    @property
    def settings(self) -> dict[str, Any]:
        """Return all that decides the results, as JSON. This may read the whole model."""

    def count_tokens(self, prompt: str) -> int:
        """Count the prompt's tokens, or raise a `GGUFError` if the encoder cannot take it."""

    def is_changed_by_syntax(self, prompt: str) -> bool:
        """Tell whether a part of the prompt is read as a weight or an embedding."""

    def cache_key(self, prompt: str) -> str: ...

    def encode(self, prompts: Sequence[str]) -> list[Encoded]: ...


class ShardEntry(NamedTuple):
    """A prompt in a shard. One that failed has no result. `checksum` is for the node's cache."""

    prompt: str
    result: Any = None
    checksum: str = ""


class Writer(Protocol):
    """The place for a job's results: `OutputFolder`, `OutputFile` or `CaptionFiles`."""

    @property
    def finished(self) -> Collection[str]:
        """Return the prompts that need no encoding, because their results are stored."""

    @property
    def failed(self) -> Collection[str]:
        """Return the prompts that an earlier run could not encode."""

    def read_entries(self, prompts: Iterable[str]) -> Iterable[ShardEntry]:
        """Read the entries of some of the finished prompts, in any order."""

    def add_shard(self, entries: Sequence[ShardEntry]) -> None: ...

    def finish(self) -> None: ...


Shard = list[str]
Finished = tuple[Shard, list[Encoded]]
Run = Generator[Finished, None, None]


def encode_shard(encoder: Encoder, shard: Shard) -> Finished:
    """Encode a shard, and refuse the results if the model's files have changed."""
    encoder.files.require_unchanged()
    try:
        return shard, encoder.encode(shard)
    finally:
        encoder.files.require_unchanged()


def encode_here(encoder: Encoder, shards: Iterable[Shard]) -> Run:
    """Encode each shard in this process, when it is asked for."""
    return (encode_shard(encoder, shard) for shard in shards)


def _checked_length(encoder: Encoder, text: str) -> int:
    """Count a prompt's tokens, or raise a `GGUFError` if it has none or too many."""
    if len(text) > MAX_CHARACTERS:
        raise GGUFError("", f"it has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
    if not 0 < (count := encoder.count_tokens(text)) <= MAX_TOKENS:
        raise GGUFError("", f"it has {count} tokens, and encode takes 1 to {MAX_TOKENS}")
    return count


class EncodeJob:
    """One run of the command: `plan`, then `store` for each shard, then `finish`.

    `report` is told of each prompt that is left out, with its problem filled in. It may raise, to
    end the job. All that can be told from a prompt's text is reported before any is encoded.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        writer: Writer,
        dtype: torch.dtype,
        report: Callable[[Prompt], None],
    ) -> None:
        self.writer, self.dtype, self._report = writer, dtype, report
        for prompt in prompts:
            if prompt.problem:
                report(prompt)
        self.by_text = group_by_text(prompts)
        self.found = [text for text in self.by_text if text in writer.finished]
        self.encoded = self._failures = 0
        self._cache: EncodingCache | None = None
        self._cache_keys: list[str] = []
        self._model = ""

    def _leave_out(self, text: str, problem: str) -> None:
        for prompt in self.by_text[text]:
            self._report(prompt._replace(problem=problem))

    def plan(self, encoder: Encoder) -> list[Shard]:
        """Return the shards that are missing, which are those of an unbroken run."""
        self._cache, self._model = encoder.cache, encoder.path
        self._refill_cache(encoder)
        lengths = {}
        for text in (text for text in self.by_text if text not in self.writer.finished):
            try:
                lengths[text] = _checked_length(encoder, text)
            except GGUFError as error:
                self._leave_out(text, error.found)
        # Where ComfyUI pads all prompts to one length, their texts' lengths give the order.
        in_order = sorted(lengths, key=lambda text: (len(text), text))
        shards = []
        for is_retry in (False, True):
            texts = [text for text in in_order if (text in self.writer.failed) == is_retry]
            groups = by_length([lengths[text] for text in texts], SHARD_TOKENS, SHARD_PROMPTS)
            shards += [[texts[at] for at in group] for group in groups]
        return shards

    def _refill_cache(self, encoder: Encoder) -> None:
        """Copy into the node's cache those finished results that it lacks.

        The checksum fits only a result that was not rounded, and was made by the same code.
        """
        if (cache := self._cache) is None:
            return
        keys = {text: encoder.cache_key(text) for text in self.found}
        self._cache_keys += keys.values()
        room = cache.limit
        for entry in self.writer.read_entries(text for text in keys if not cache.holds(keys[text])):
            if room > 0 and entry.checksum == checksum(keys[entry.prompt], entry.result):
                room -= cache.put(keys[entry.prompt], entry.result)
        cache.trim()

    def _entry(self, text: str, encoded: Encoded) -> ShardEntry:
        """Check and round a result, and put it into the node's cache as it was."""
        problem, result = encoded.problem, results.in_dtype(encoded.result, self.dtype)
        if not results.has_only_finite_values(encoded.result):
            problem = NOT_FINITE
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
            self.writer.add_shard(entries)
        elif not self.writer.finished and self._failures >= _FAILURES_TO_GIVE_UP:
            found = f"none of the first {self._failures} prompts could be encoded"
            remedy = "See their lines above, and check for damage with `lazygguf verify`."
            raise GGUFError(self._model, found, remedy)
        if self._cache:
            self._cache.trim()

    def finish(self) -> None:
        """Complete the output, and warn if the node's cache lacks some of the results."""
        self.writer.finish()
        cache = self._cache
        if cache and (absent := sum(not cache.holds(key) for key in self._cache_keys)):
            logger.warning(
                "lazygguf: %s lacks %d of the encodings. It keeps %s (--cache-size). "
                "It is refilled only from float32 shards that this ComfyUI and lazygguf made.",
                printable(str(cache.folder)),
                absent,
                size_text(cache.limit),
            )
