"""What a packed weight knows besides its bytes.

The bytes stay as they lie in the file. Whatever a converter did to them is recorded here, and
undone on each result, so that loading copies nothing.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple, Protocol

import torch
from comfy_kitchen.tensor.base import BaseLayoutParams
from torch import Tensor

from . import lasting
from .matmuls import EXACT


class Patches(Protocol):
    """A layer's LoRAs and other patches. `comfyui/patching/lora.py` has the real class."""

    # Whether all are plain LoRAs, whose share can be added to the output of the unpatched weight.
    are_low_rank: bool

    def merge_into(self, weight: Tensor) -> Tensor: ...

    def add_to_linear(self, out: Tensor, x: Tensor) -> Tensor: ...

    def add_to_embedding(self, out: Tensor, ids: Tensor) -> Tensor: ...


class DamageCheck(Protocol):
    """The check of the file's tensor that a weight came from. `damage/checks.py` has the class.

    Each method raises an error for damage, and costs nothing once it has passed.
    """

    def check_all(self) -> None: ...

    def check_samples(self) -> None: ...

    def check_for_lookup(self) -> None: ...


class RowGroups(NamedTuple):
    """A converter's reordering of a weight's rows.

    After the first `kept`, rows are stored as [outer, a, b, n] and meant as [outer, b, a, n].
    """

    outer: int
    a: int
    b: int
    kept: int = 0


class RowFactors(bytes):
    """The float32 factors of a weight's rows, which are uploaded once to each device.

    An upload at each call would make the GPU wait, and cannot be captured in a CUDA graph.
    """

    def on(self, device: torch.device) -> Tensor:
        copies = vars(self).setdefault("copies", {})
        if device not in copies:
            # Autograd refuses a tensor that was made in inference mode.
            with lasting.allocation(), torch.inference_mode(False):
                copies[device] = torch.frombuffer(bytearray(self), dtype=torch.float32).to(device)
        return copies[device]

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (bytes(self),)


class Part(NamedTuple):
    """A tensor of the file that is some rows of a weight. `start` is its first byte in those."""

    start: int
    row_bytes: int
    params: GGMLParams

    def bytes_in(self, data: Tensor) -> Tensor:
        rows = math.prod(self.params.orig_shape[:-1])
        return data[0, self.start : self.start + rows * self.row_bytes].view(rows, self.row_bytes)


@dataclasses.dataclass(frozen=True)
class GGMLParams(BaseLayoutParams):
    """How to get from the bytes to the weight, in this order.

    qtype: the GGML type's number.
    parts: if the file has the weight as several tensors, those in the order of their rows. The
        bytes are then [1, all that they span], and each part has its own type.
    factor: multiplies every value. NVFP4 and scaled fp8 have such a scale for the whole tensor.
    row_factors: the same for each row, as the bytes of float32s. `RowFactors` keeps their uploads.
    column_groups: `(a, b)` if the columns are stored as [b, a, n] and meant as [a, b, n].
    row_groups: how the rows of each matrix are reordered.
    zero_rows: how many rows of zeros follow those that are stored.
    patches: those of the layer that holds this weight. The layer keeps this up to date, so that
        code which reads `layer.weight` gets the values that the layer computes with.
    matmul: the choice of the model that holds this weight, if it is one that may be multiplied
        in int8. The weight's values are the same either way.
    damage_check: where the bytes came from, to check them when they are first used.

    The base class adds `orig_shape` and `orig_dtype`, which are those of the weight.
    """

    qtype: int
    parts: tuple[Part, ...] = ()
    factor: float = 1.0
    row_factors: bytes = dataclasses.field(default=b"", repr=False)
    column_groups: tuple[int, int] | None = None
    row_groups: RowGroups | None = None
    zero_rows: int = 0
    patches: Patches | None = None
    matmul: str = EXACT
    damage_check: DamageCheck | None = dataclasses.field(default=None, compare=False, repr=False)

    def _tensor_fields(self) -> list[str]:
        """Name no tensor to move with the bytes: the base class's `scale` is inside ours."""
        return []

    @property
    def rows_stand_alone(self) -> bool:
        """Whether row `n` of the weight follows from row `n` of the bytes, and nothing else."""
        return not (self.parts or self.row_factors or self.row_groups)

    def check_all(self) -> None:
        """Look for damage in the file's bytes.

        Call it after a kernel has read them, and before its result is used. The kernel's threads
        read from the disk while they compute, and a check that came first would only wait for it.
        """
        if self.damage_check is not None and not torch.compiler.is_dynamo_compiling():
            self.damage_check.check_all()
        for part in self.parts:
            part.params.check_all()

    def check_for_lookup(self) -> None:
        if self.damage_check is not None and not torch.compiler.is_dynamo_compiling():
            self.damage_check.check_for_lookup()
