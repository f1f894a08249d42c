"""How each of ggml's block formats is dequantized, written once for torch, LLVM and C.

A format is one function under `@block_format`, in the module of its kind. The decorator lists the
fields of the `block_*` struct in `ggml-common.h`, and the function mirrors the `dequantize_row_*`
of its name in `ggml-quants.c`. It takes a backend's `Reader` and one `Block`, and says how the
weights are made: ``q * scale + offset``. No multiplication is rounded more than once in float32,
so the results equal gguf-py's bit for bit whether or not a machine fuses the multiply and the add.

The fields have ggml's names. `d` is the scale, `m` and `dmin` set the minimum, and `qs` holds the
quants. Where a quant is split, `ql` has its low bits, and `qh` or `hmask` its high bits. Where ggml
keeps two things in one array, they are two fields here.

A right shift of bytes is always followed by a mask: on Apple's GPUs, torch 2.5 shifts them as if
they were signed. Nothing here imports torch.
"""

from gguf import GGMLQuantizationType as Type

from .registry import FORMATS, Format

# Importing these registers their formats, in the order in which `lazygguf doctor` lists them.
from . import legacy, k_quants, ternary, fp4, i_quants  # noqa: F401  # isort: skip

__all__ = ["FORMATS", "PACKABLE", "Format"]

# F32 needs no kernel. But as a packed weight, a large one can stay in the map like the others.
PACKABLE: dict[int, Format] = FORMATS | {Type.F32: Format(Type.F32, size=1, nbytes=4)}
