"""The state dict that converter steps and fixups work on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..dequant import dequantize_tensor, swap_column_groups
from ..quant.params import RowGroups
from ..quant.tensor import has_plain_rows, is_quantized, with_params
from . import rows


class StoredWeights(dict[str, Tensor]):
    """Weights under llama.cpp's names. Each edit keeps a packed weight packed where it can."""

    def layers(self, layer: str) -> Iterator[tuple[str, str, str]]:
        """Yield a layer's tensors, for `attn_q` as ("blk.0.attn_q.bias", "blk.0.", "bias")."""
        for name in list(self):
            block, found, suffix = name.partition(f".{layer}.")
            if found and suffix in ("weight", "bias"):
                yield name, block + ".", suffix

    def ending_in(self, *endings: str) -> list[str]:
        return [name for name in self if name.endswith(endings)]

    def dense(self, name: str) -> Tensor:
        """Return a weight's values in float32."""
        return dequantize_tensor(self[name], torch.float32)

    def scale(self, name: str, factor: float) -> None:
        if is_quantized(self[name]):
            self[name] = with_params(self[name], factor=factor)
        else:
            self[name] = self.dense(name) * factor

    def regroup_rows(self, name: str, outer: int, a: int, b: int, kept: int = 0) -> None:
        """View the rows after the first `kept` as [outer, a, b, n], and exchange a and b."""
        if (len(self[name]) - kept) % (outer * a * b):
            raise ValueError(f"the rows of {name} are not {outer * a * b} equal groups")
        self[name] = rows.regroup(self[name], RowGroups(outer, a, b, kept))

    def regroup_columns(self, name: str, stored: tuple[int, int]) -> None:
        """View the columns as [*stored, n], and exchange the first two axes."""
        if is_quantized(self[name]):
            # A group can be half a block, so the bytes stay and each use does the exchange.
            self[name] = with_params(self[name], column_groups=stored[::-1])
        else:
            self[name] = swap_column_groups(self[name], *stored)

    def pad_rows(self, name: str, count: int) -> None:
        """Add rows of zeros until the matrix has `count`."""
        weight = self[name]
        added = count - len(weight)
        if has_plain_rows(weight):
            self[name] = with_params(weight, orig_shape=(count, weight.shape[1]), zero_rows=added)
        else:
            self[name] = functional.pad(dequantize_tensor(weight), (0, 0, 0, added))

    def split(self, name: str, row_counts: Mapping[str, int]) -> None:
        """Replace a weight by consecutive runs of its rows, under the given names."""
        whole, start = self.pop(name), 0
        for part, count in row_counts.items():
            self[part] = rows.take(whole, slice(start, start + count))
            start += count

    def cat(self, parts: Sequence[str], name: str) -> None:
        self[name] = rows.cat([self.pop(part) for part in parts])

    def interleave(self, even: str, odd: str, name: str) -> None:
        self[name] = rows.interleave(self.pop(even), self.pop(odd))

    def stack(self, parts: Sequence[str], name: str, axis: int) -> None:
        dense = [dequantize_tensor(self.pop(part), torch.float32) for part in parts]
        self[name] = torch.stack(dense, axis)

    def rename(self, new_names: Mapping[str, str]) -> None:
        """Rename weights all at once, so that two can exchange their names."""
        self.update({new: self.pop(old) for old, new in new_names.items()})
