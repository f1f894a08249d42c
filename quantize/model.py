"""A model whose weights are read only when they are asked for, and a few rows at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..container import GGUFMetadata
from ..container.types import QuantType, quant_type
from ..dequant import dequantize_tensor
from ..errors import GGUFError, brief
from ..families import Family
from ..families.detect import FileKind
from ..ops import embedding
from ..quant.tensor import has_plain_rows, is_quantized, params_of, with_params
from ..storage.inputs import InputFiles
from ..storage.safetensors_stream import DTYPE_NAMES, DTYPES
from ..weights import rows
from .blocks.rows import chunk_rows, is_finite, rows_in_whole_blocks
from .metadata import description, notes_on_metadata

CPU = torch.device("cpu")


def type_name_of(tensor: Tensor) -> str:
    if is_quantized(tensor):
        return quant_type(params_of(tensor).qtype).name
    return DTYPE_NAMES[tensor.dtype]


@dataclass(frozen=True)
class Weight:
    """One tensor of a model.

    type_name: how the source stores it: a key of DTYPES, or a quant type's name.
    load: gives it, dense or packed. It is called for each use, so nothing is kept.
    scale: what multiplies it: one number, or one for each index of its first axis.
    type_in_file: finds the type that it had before a loader made it float32.
    """

    shape: tuple[int, ...]
    type_name: str
    load: Callable[[], Tensor]
    scale: Tensor | None = None
    type_in_file: Callable[[], str] | None = None

    @classmethod
    def of(cls, tensor: Tensor, scale: Tensor | None = None) -> Weight:
        return cls(tuple(tensor.shape), type_name_of(tensor), lambda: tensor, scale)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.type_name not in DTYPES and self.scale is None

    @property
    def holds_integers(self) -> bool:
        dtype = DTYPES.get(self.type_name, torch.float32)
        return not dtype.is_floating_point and self.scale is None

    def first_rows(self, count: int) -> Weight:
        """Return an embedding cut to its first `count` rows."""

        def load() -> Tensor:
            matrix = self.load()
            if is_quantized(matrix) and params_of(matrix).zero_rows:
                stored = len(matrix) - params_of(matrix).zero_rows
                shape = (max(stored, count), matrix.shape[1])
                matrix = with_params(matrix, orig_shape=shape, zero_rows=shape[0] - stored)
            return matrix if len(matrix) == count else rows.take(matrix, slice(count))

        return replace(self, shape=(count, self.shape[1]), load=load)

    def _matrix(self) -> Tensor:
        """Load the weight with all axes but the last as one, packed if single rows can be read."""
        tensor, width = self.load(), self.shape[-1] if self.shape else 1
        if is_quantized(tensor):
            params_of(tensor).check_all()
            if has_plain_rows(tensor):
                return with_params(tensor, orig_shape=(self.size // width, width))
            if params_of(tensor).zero_rows and params_of(tensor).rows_stand_alone:
                return tensor
            tensor = dequantize_tensor(tensor, torch.float32)
        return tensor.reshape(-1, width)

    def _rows(self, matrix: Tensor, index: Tensor | slice, device: torch.device) -> Tensor:
        if is_quantized(matrix):
            values = embedding(torch.arange(len(matrix))[index].to(device), matrix, torch.float32)
        else:
            values = matrix[index].to(device).float()
        if self.scale is None:
            return values
        scales = self.scale.repeat_interleave(len(matrix) // self.scale.numel())
        return values * scales[index, None].to(device)

    def rows(self, index: Tensor, device: torch.device) -> Tensor:
        """Return some rows of a matrix, in float32."""
        return self._rows(self._matrix(), index, device)

    def chunks(self, device: torch.device) -> Iterator[Tensor]:
        """Yield the whole weight as read-only float32 matrices, as wide as its last axis.

        Each but the last is whole blocks, even where a row is not.
        """
        if self.size:
            matrix = self._matrix()
            run = rows_in_whole_blocks(matrix.shape[1])
            count = -(-chunk_rows(matrix.shape[1], device) // run) * run
            for start in range(0, len(matrix), count):
                yield self._rows(matrix, slice(start, start + count), device)

    def is_held_by(self, dtype: torch.dtype, tolerance: float = 0) -> bool:
        """Tell whether `dtype` holds the values, to within a relative error."""
        return all(
            (rows.to(dtype).double() - rows).norm() <= tolerance * rows.double().norm()
            for rows in self.chunks(CPU)
        )

    def values(self, device: torch.device = CPU) -> Tensor:
        """Return the whole weight in float32, read-only."""
        return self._rows(self._matrix(), slice(None), device).reshape(self.shape)


@dataclass(frozen=True)
class Model:
    """What is to be written or compared.

    path: names it in messages.
    metadata: the keys of a GGUF file of it.
    weights: under ComfyUI's names if there is a `family`, and else under those to be written.
    family: that of a text encoder which is to get llama.cpp's names.
    files: those that it is read from.
    notes: what the user is to be told when it is written, such as a part that is left out.
    projector: its vision tower, as the model of an mmproj file.
    """

    path: str
    kind: FileKind
    metadata: dict[str, Any]
    weights: dict[str, Weight]
    family: Family | None = None
    files: InputFiles = field(default_factory=InputFiles)
    notes: tuple[str, ...] = ()
    projector: Model | None = None

    @property
    def hparams(self) -> GGUFMetadata:
        return GGUFMetadata(self.path, self.metadata)

    @property
    def size(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    def also_from(self, files: InputFiles) -> Model:
        return replace(self, files=self.files | files)

    def with_notes(self, *notes: str) -> Model:
        return replace(self, notes=(*self.notes, *notes))

    def described_as(self, source: Mapping[str, Any]) -> Model:
        """Add the name, author and licence that a source's metadata has."""
        metadata = self.metadata | description(source)
        return replace(self, metadata=metadata).with_notes(*notes_on_metadata(source, metadata))

    def require_finite(self, name: str, values: Tensor) -> Tensor:
        if not is_finite(values):
            found = f"the tensor {brief(name)} holds NaN or infinity"
            remedy = "The model is damaged, or a merge or its training overflowed. Use another one."
            raise GGUFError(self.path, found, remedy)
        return values

    @contextlib.contextmanager
    def naming_overflow(self, name: str, qtype: QuantType, values: Tensor) -> Iterator[None]:
        """Turn an overflow in quantizing `values` into an error that names the tensor."""
        try:
            yield
        except OverflowError:
            self.require_finite(name, values)
            found = f"the tensor {brief(name)} has values too large for {qtype.name}"
            remedy = "Choose BF16 or F32, or check that the model is sound."
            raise GGUFError(self.path, found, remedy) from None
