"""Tells a hole in a download from the zeros that real models have.

A model's zeros are whole tensors, such as a layer that was never trained, or whole rows, such as
padding and unused tokens, or whole columns. A hole knows nothing of those, and begins or ends in
the middle of a row, where the next row has values.
"""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import TokenType

from ..container import GGUFFile, TensorInfo
from ..errors import some
from .finding import Finding

# A run of zeros is passed over below the first length, and is impossible from the last. From the
# middle one, or from this share of a small file, it is long.
SHORTEST_RUN, LONG_RUN, IMPOSSIBLE_RUN = 4 << 10, 1 << 20, 256 << 20
_LONG_SHARE = 0.04

# A row beside the zeros may begin or end with this many zero bytes of its own.
_SLACK_BYTES = 256

_TOKEN_EMBEDDING = re.compile(
    r"^output\.weight$|(token_embd|embed_tokens\w*|token_embedding|lm_head|shared)\.weight$"
)

# Given a file offset and a count, that many bytes.
Read = Callable[[int, int], np.ndarray]


def is_token_embedding(info: TensorInfo) -> bool:
    return len(info.shape) == 2 and _TOKEN_EMBEDDING.search(info.name) is not None


def places_of_zeros(data: np.ndarray) -> list[int]:
    """Return an index into each run of zeros that may be long enough, reading few bytes."""
    size = SHORTEST_RUN // 2
    pieces = data[: len(data) // size * size].reshape(-1, size)
    maybe = np.flatnonzero(pieces.view(np.uint32)[:, 0] == 0)
    empty = maybe[~pieces[maybe].any(axis=1)]
    firsts = empty[np.diff(empty, prepend=-2) > 1] * size
    # A run can also reach in from the next tensor.
    ends = [at for at, end in ((0, data[:64]), (len(data) - 1, data[-64:])) if not end.any()]
    return sorted(firsts.tolist() + ends)


class _ZeroedSpan(NamedTuple):
    """The bytes of one tensor that a run covers, counted from the tensor's start."""

    info: TensorInfo
    start: int
    stop: int

    @property
    def row_bytes(self) -> int:
        """The bytes in a row. A convolution's row is all the weights of one output channel."""
        shape = self.info.shape
        return self.info.nbytes // (shape[0] if len(shape) > 3 else math.prod(shape[:-1]))

    @property
    def slack(self) -> int:
        """The zero bytes that a row of ordinary values may begin or end with."""
        return min(_SLACK_BYTES, max(self.row_bytes // 8, 4))

    @property
    def rows(self) -> range:
        """The rows that are covered whole."""
        return range(-(-self.start // self.row_bytes), self.stop // self.row_bytes)

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.info.nbytes


class ZeroRuns:
    """The runs of zeros in one file on disk, which may be a part of a split model."""

    def __init__(self, file: GGUFFile, path: str, read: Read) -> None:
        stored = (info for info in file.tensors.values() if info.path == path and info.nbytes)
        self.tensors = sorted(stored, key=lambda info: info.offset)
        self._ends = [info.offset + info.nbytes for info in self.tensors]
        self.span = range(self.tensors[0].offset, self._ends[-1]) if self.tensors else range(0)
        self._path, self._read = path, read
        types = file.metadata.get("tokenizer.ggml.token_type")
        self._token_types = types if isinstance(types, np.ndarray) else None

    def run_around(self, at: int) -> range:
        """Follow the run that has the zero byte `at`, until it ends or is impossibly long."""
        before = self._count_zeros(at, min(IMPOSSIBLE_RUN, at - self.span.start), backwards=True)
        left = max(IMPOSSIBLE_RUN - before, 1)
        after = self._count_zeros(at, min(left, self.span.stop - at), backwards=False)
        return range(at - before, at + after)

    def _count_zeros(self, at: int, limit: int, backwards: bool) -> int:
        count = 0
        while count < limit:
            size = min(limit - count, max(count, SHORTEST_RUN), LONG_RUN)
            data = self._read(at - count - size if backwards else at + count, size)
            if data.any():
                return count + int(((data[::-1] if backwards else data) != 0).argmax())
            count += size
        return count

    def judge(self, run: range) -> Finding | None:
        """Return the finding for a run, or None for zeros that real models have too."""
        if len(run) < SHORTEST_RUN:
            return None
        zeroed_spans = self._zeroed_spans(run)
        if len(run) < IMPOSSIBLE_RUN and self._is_padding(zeroed_spans, run):
            return None
        is_large_share = len(run) >= _LONG_SHARE * len(self.span)
        is_long = len(run) >= LONG_RUN or is_large_share
        # Biases do not count, since many are zero.
        has_several_layers = sum(len(zeroed.info.shape) > 1 for zeroed in zeroed_spans) > 1
        is_most_of_file = has_several_layers and 2 * len(run) >= len(self.span)
        cuts_a_row = any(self._cuts_a_row(zeroed, run) for zeroed in zeroed_spans)
        is_certain = (cuts_a_row and is_long) or is_most_of_file or len(run) >= IMPOSSIBLE_RUN
        odd_bytes = sum(
            zeroed.stop - zeroed.start
            for zeroed in zeroed_spans
            if (has_several_layers or not zeroed.is_whole) and not self._are_unused_tokens(zeroed)
        )
        is_tail = is_large_share and run.stop == self.span.stop
        if not (is_certain or cuts_a_row or is_tail or odd_bytes >= LONG_RUN):
            return None
        names = some(zeroed.info.name for zeroed in zeroed_spans)
        count = f"{'at least ' if len(run) >= IMPOSSIBLE_RUN else ''}{len(run):,}"
        text = f"{count} bytes from byte {run.start:,} on are all zeros, in {names}"
        return Finding(self._path, text, is_certain)

    def _zeroed_spans(self, run: range) -> list[_ZeroedSpan]:
        zeroed_spans = []
        for info in self.tensors[bisect.bisect_right(self._ends, run.start) :]:
            if info.offset >= run.stop:
                break
            start, stop = max(run.start - info.offset, 0), min(run.stop - info.offset, info.nbytes)
            zeroed = _ZeroedSpan(info, start, stop)
            if zeroed.is_whole or stop - start > _SLACK_BYTES:
                zeroed_spans.append(zeroed)
        return zeroed_spans

    def _is_padding(self, zeroed_spans: list[_ZeroedSpan], run: range) -> bool:
        """Return whether the zeros are the rows that were added to widen a weight.

        Those reach the end of the weight, or go with columns of zeros. A tensor of one axis beside
        it, such as its bias, may be widened too.
        """
        layers = [zeroed for zeroed in zeroed_spans if len(zeroed.info.shape) > 1]
        if len(layers) != 1 or layers[0].is_whole or is_token_embedding(layers[0].info):
            return False
        (zeroed,) = layers
        # An unfinished download ends in zeros too, so at the file's end the columns must show it.
        is_appended = zeroed.stop == zeroed.info.nbytes and run.stop < self.span.stop
        has_columns = (self._starts_in_zero_columns(zeroed) and self._follows_values(run)) or (
            self._stops_in_zero_columns(zeroed) and self._precedes_values(run)
        )
        return (is_appended or has_columns) and not self._cuts_a_row(zeroed, run)

    def _starts_in_zero_columns(self, zeroed: _ZeroedSpan) -> bool:
        return self._continues_a_column(zeroed, zeroed.start, -zeroed.start % zeroed.row_bytes, -1)

    def _stops_in_zero_columns(self, zeroed: _ZeroedSpan) -> bool:
        count = zeroed.stop % zeroed.row_bytes
        return self._continues_a_column(zeroed, zeroed.stop - count, count, 1)

    def _continues_a_column(self, zeroed: _ZeroedSpan, at: int, count: int, step: int) -> bool:
        """Return whether these bytes of a row are zeros in the row `step` further on too."""
        at, slack = at + step * zeroed.row_bytes, zeroed.slack
        if count <= slack or not 0 <= at <= zeroed.info.nbytes - count:
            return False
        # The run may take in a few zero bytes of the values beside it.
        first = zeroed.info.offset + at + (slack if step < 0 else 0)
        return not self._read(first, count - slack).any()

    def _cuts_a_row(self, zeroed: _ZeroedSpan, run: range) -> bool:
        """Return whether the zeros begin or end in the middle of a row of ordinary values."""
        row = zeroed.row_bytes
        if not zeroed.rows or len(run) < 2 * row:
            return False
        cuts_first = -zeroed.start % row > zeroed.slack and not self._starts_in_zero_columns(zeroed)
        cuts_last = zeroed.stop % row > zeroed.slack and not self._stops_in_zero_columns(zeroed)
        return (cuts_first and self._follows_values(run)) or (
            cuts_last and self._precedes_values(run)
        )

    def _follows_values(self, run: range) -> bool:
        return self._has_values(max(run.start - _SLACK_BYTES, 0))

    def _precedes_values(self, run: range) -> bool:
        return self._has_values(min(run.stop, self.span.stop - _SLACK_BYTES))

    def _has_values(self, at: int) -> bool:
        """Tell ordinary values from the stray ones of a tensor that is nearly all zeros."""
        return bool(np.count_nonzero(self._read(at, _SLACK_BYTES)) > 64)

    def _are_unused_tokens(self, zeroed: _ZeroedSpan) -> bool:
        """Return whether these rows are an embedding's padding, or reserved and control tokens."""
        if not is_token_embedding(zeroed.info) or zeroed.is_whole:
            return False
        if zeroed.stop == zeroed.info.nbytes:
            return True
        types, rows = self._token_types, zeroed.rows
        return types is not None and TokenType.NORMAL not in types[rows.start : rows.stop]
