"""The state dict that converter steps and fixups work on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..dequant import dequantize_tensor, swap_column_groups
from ..quant.tensor import is_quantized, packed_bytes, with_params
from . import rows


class StoredWeights(dict[str, Tensor]):
    """Weights under llama.cpp's names. Each edit keeps a packed weight packed where it can."""

    def layers(self, layer: str) -> Iterator[tuple[str, str, str]]:
        """For `attn_q`, tuples such as ("blk.0.attn_q.bias", "blk.0.", "bias")."""
        for name in list(self):
            block, found, suffix = name.partition(f".{layer}.")
            if found and suffix in ("weight", "bias"):
                yield name, block + ".", suffix

    def ending_in(self, *endings: str) -> list[str]:
        return [name for name in self if name.endswith(endings)]

    def dense(self, name: str) -> Tensor:
        """A weight's values in float32."""
        return dequantize_tensor(self[name], torch.float32)

    def scale(self, name: str, factor: float) -> None:
        if is_quantized(self[name]):
            self[name] = with_params(self[name], factor=factor)
        else:
            self[name] = self.dense(name) * factor

    def reorder_rows(self, name: str, order: np.ndarray) -> None:
        self[name] = rows.take(self[name], torch.from_numpy(order))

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
        shape = (count - len(weight), weight.shape[1])
        if is_quantized(weight):
            # A block of zero bytes has the scale 0 in every format.
            data = packed_bytes(weight)
            zero_blocks = data.new_zeros(shape[0], data.shape[1])
            zeros: Tensor = with_params(weight, zero_blocks, orig_shape=shape)
        else:
            zeros = weight.new_zeros(shape)
        self[name] = rows.cat([weight, zeros])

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
        """All at once, so that two weights can exchange their names."""
        self.update({new: self.pop(old) for old, new in new_names.items()})
