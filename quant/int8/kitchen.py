"""The integer product on a GPU, which is comfy-kitchen's, as for ComfyUI's own int8 models.

Each call dequantizes the weight a tile at a time, and has comfy-kitchen rotate and round each tile
into one temporary int8 matrix. `int8_linear` then rotates and rounds the tokens once for all tiles.
"""

from __future__ import annotations

import comfy_kitchen
import torch
from comfy_kitchen import tensor as layouts
from torch import Tensor

from ..backends import selection, self_check
from ..backends.tiles import rows_per_tile
from ..formats import Format
from .interface import Unavailable

# The columns that are rotated together. comfy-kitchen's fused kernels take only this many.
GROUP = 256
# With fewer tokens, converting the weight would take longer than the product saves. With fewer
# rows, rounding the tokens would. Both follow from the bytes moved, and are not measured.
FEWEST_TOKENS, FEWEST_ROWS = 256, 256
# Every vendor's int8 GEMM takes a multiple of so many rows.
ROW_STEP = 16
# The most bytes of a dense tile, and of the int8 matrix. A larger weight takes several products.
DENSE_BYTES, INT8_BYTES = 32 << 20, 128 << 20

# Rounding both operands gives an error of about 1.3%, and a lost tile or scale far more.
_TOLERANCE = 0.04


def _fast_backend(device: torch.device, dtype: torch.dtype) -> str:
    """Return the name of the backend that comfy-kitchen would run, unless that is its slow one."""
    if not hasattr(comfy_kitchen, "int8_linear"):
        raise Unavailable("comfy-kitchen is older than 0.2.11. Update it, with ComfyUI")
    operands = {
        "x": torch.empty(1, GROUP, dtype=dtype, device=device),
        "weight": torch.empty(ROW_STEP, GROUP, dtype=torch.int8, device=device),
        "weight_scale": torch.empty(ROW_STEP, 1, dtype=torch.float32, device=device),
        "out_dtype": dtype,
    }
    name: str = comfy_kitchen.registry.get_capable_backend("int8_linear", operands)
    if name == "eager":
        raise Unavailable(
            "comfy-kitchen has no fast int8 kernel there. It needs an NVIDIA card from the RTX 20 "
            "series on with a torch for CUDA 13, or an AMD card from RDNA3 on"
        )
    return name


class KitchenProduct:
    def __init__(self, device: torch.device, fmt: Format, dtype: torch.dtype) -> None:
        self.name = f"comfy-kitchen {_fast_backend(device, dtype)}"
        self.device, self.fmt, self.dtype = device, fmt, dtype
        self._kernels = selection.choose(device, fmt, dtype).kernels

    def takes(self, tokens: int, rows: int, width: int) -> bool:
        is_large = tokens >= FEWEST_TOKENS and rows >= FEWEST_ROWS
        return is_large and not (rows % ROW_STEP or width % GROUP)

    def _rounded_tile(self, packed: Tensor, dense: Tensor) -> tuple[Tensor, Tensor]:
        self._kernels.dequantize(packed, self.fmt, dense)
        values, params = layouts.TensorWiseINT8Layout.quantize(
            dense, per_channel=True, convrot=True, convrot_groupsize=GROUP
        )
        return values, params.scale

    def _rounded(self, packed: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Return the rotated weight as int8, and the scale of each row."""
        rows = packed.shape[0]
        step = rows_per_tile(rows, width * self.dtype.itemsize, DENSE_BYTES)
        dense = packed.new_empty(step, width, dtype=self.dtype)
        if step == rows:
            return self._rounded_tile(packed, dense)
        values = packed.new_empty(rows, width, dtype=torch.int8)
        scales = packed.new_empty(rows, 1, dtype=torch.float32)
        for first in range(0, rows, step):
            part = slice(first, first + step)
            values[part], scales[part] = self._rounded_tile(packed[part], dense[: rows - first])
        return values, scales

    def _multiply(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        values, scales = self._rounded(packed, x.shape[1])
        return comfy_kitchen.int8_linear(
            x, values, scales, bias, x.dtype, convrot=True, convrot_groupsize=GROUP
        )

    def linear(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        (tokens, width), rows = x.shape, packed.shape[0]
        step = rows_per_tile(rows, width, INT8_BYTES)
        if step == rows:
            return self._multiply(x, packed, bias)
        out = x.new_empty(tokens, rows)
        for first in range(0, rows, step):
            part = slice(first, first + step)
            out[:, part] = self._multiply(x, packed[part], None if bias is None else bias[part])
        return out

    def is_right(self) -> bool:
        return self._sums_are_right() and self._route_is_right()

    def _sums_are_right(self) -> bool:
        """Multiply bytes that are all at the ends of their range, where a narrow sum saturates."""
        generator = torch.Generator().manual_seed(0)
        x, weight = (
            torch.randint(2, (count, 2 * GROUP), generator=generator, device="cpu") * 254 - 127
            for count in (FEWEST_TOKENS, FEWEST_ROWS)
        )
        x[0] = weight[0] = 127
        scales = torch.full((FEWEST_ROWS, 1), 2.0**-10, dtype=torch.float32, device=self.device)
        operands = (x.to(self.dtype).to(self.device), weight.to(torch.int8).to(self.device), scales)
        found = comfy_kitchen.int8_linear(*operands, None, self.dtype)
        expected = x.double() @ weight.double().T * 2.0**-10
        return self_check.is_close(found, expected, max(1e-5, torch.finfo(self.dtype).eps))

    def _route_is_right(self) -> bool:
        packed, weight = self_check.sample_weight(self.fmt, FEWEST_ROWS, 2 * GROUP)
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(FEWEST_TOKENS, 2 * GROUP, generator=generator, device="cpu").to(self.dtype)
        bias = x[0, :FEWEST_ROWS] / 4
        found = self.linear(*(tensor.to(self.device) for tensor in (x, packed, bias)))
        return self_check.is_close(found, x.double() @ weight.double().T + bias, _TOLERANCE)
