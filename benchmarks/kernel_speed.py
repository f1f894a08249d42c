"""Dequantizing and one Linear, by quant type. Each backend that works here has a column."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Type
from torch.nn.functional import linear

sys.path.insert(0, str(Path(__file__).parent))  # Portable ComfyUI's Python leaves it out.
from common import ROOT, backends_on, forcing, import_folder, race, table

import_folder("lazygguf", ROOT, run=False)
from lazygguf.quant import dispatch  # noqa: E402
from lazygguf.quant.formats import FORMATS  # noqa: E402
from lazygguf.quant.samples import random_rows  # noqa: E402

# The largest matrix of each model.
SHAPES = {"gemma2-2b": (9216, 2304), "qwen3-4b": (9728, 2560), "t5-xxl": (10240, 4096)}
# We read types that gguf-py has no name for, such as Q2_0.
TYPES = {fmt.name: qtype for qtype, fmt in FORMATS.items()}

Contenders = dict[str, Callable[[], object]]


class Weight:
    def __init__(self, qtype: Type, model: str, args: argparse.Namespace) -> None:
        self.qtype, self.dtype = qtype, getattr(torch, args.dtype)
        self.packed = torch.from_numpy(random_rows(qtype, *SHAPES[model])).to(args.device)
        self.dense = dispatch.dequantize(self.packed, qtype, self.dtype)
        self.buffer, self.backends = self.dense.clone(), args.backends
        self.for_peer = (
            self.packed.view(torch.float16) if qtype == Type.F16 else self.packed.clone()
        )
        vars(self.for_peer).update(tensor_type=qtype, tensor_shape=self.dense.shape)
        self.peer = args.peer and importlib.import_module("peer.dequant").dequantize_tensor

    def dequantize(self) -> None:
        """Dequantize into a reused buffer, as a Linear does it."""
        fmt = FORMATS[self.qtype]
        choice = dispatch.choose(self.packed.device, fmt, self.dtype)
        choice.kernels.dequantize(self.packed, fmt, self.buffer)

    def on_each_backend(self, function: Callable[[], object]) -> Contenders:
        return {name: forcing(backend, function) for name, backend in self.backends.items()}

    def dequantizers(self) -> Contenders:
        found = self.on_each_backend(self.dequantize) | {
            "copy": lambda: self.buffer.copy_(self.dense)
        }
        return found | (
            {"ComfyUI-GGUF": lambda: self.peer(self.for_peer, self.dtype)} if self.peer else {}
        )

    def linears(self, tokens: int) -> Contenders:
        x = torch.randn(tokens, self.dense.shape[1], dtype=self.dtype, device=self.dense.device)
        found = self.on_each_backend(lambda: dispatch.linear(x, self.packed, self.qtype))
        found["int8"] = lambda: dispatch.linear(x, self.packed, self.qtype, int8=True)
        found["dense"] = lambda: linear(x, self.dense)
        if x.is_cpu:  # Its result is left transposed, which is in its favour.
            found["dense, weight first"] = lambda: self.dense @ x.T
        if not x.is_cpu and self.dtype != torch.bfloat16:
            narrow_x, narrow = x.bfloat16(), self.dense.bfloat16()
            found["dense bfloat16"] = lambda: linear(narrow_x, narrow)
        return found | (
            {"ComfyUI-GGUF": lambda: linear(x, self.peer(self.for_peer, self.dtype))}
            if self.peer
            else {}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--types", nargs="+", default=list(TYPES))
    parser.add_argument("--tokens", nargs="*", type=int, default=[1, 4, 8, 16, 32, 77, 256, 512])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    args.backends = backends_on(args.device)
    if args.peer:  # It has no decoder for these.
        args.types = [name for name in args.types if name not in ("Q1_0", "Q2_0")]
    compiled = [name for name in args.backends if name != "torch"]
    # A GPU's cache can hold most of the smaller matrix, which would flatter every dequantizer.
    dequantized = "gemma2-2b" if args.device == "cpu" else "t5-xxl"
    if args.peer:
        import_folder("peer", args.peer, run=False)

    def milliseconds(contenders: Contenders) -> dict[str, float]:
        with contextlib.redirect_stdout(
            io.StringIO()
        ):  # The peer prints a line for each NumPy fallback.
            times = race(contenders, args.repeats, args.device)
        return {name: 1e3 * time for name, time in times.items()}

    def by_type() -> Iterator[list[object]]:
        for name in args.types:
            weight = Weight(TYPES[name], dequantized, args)
            dequantizing, matmuls = (
                milliseconds(weight.dequantizers()),
                milliseconds(weight.linears(32)),
            )
            # A copy reads and writes the dense bytes. Dequantizing reads the packed ones instead.
            moved = (weight.packed.nbytes + weight.dense.nbytes) / (2 * weight.dense.nbytes)
            ideal = moved * dequantizing.pop("copy")
            shares = [f"{ideal / dequantizing[backend]:.0%}" for backend in compiled]
            yield [name, *dequantizing.values(), *shares, *matmuls.values()]

    def by_tokens() -> Iterator[list[object]]:
        for model, shape in SHAPES.items():
            weight = Weight(Type.Q4_K, model, args)
            for tokens in args.tokens:
                yield [
                    f"{shape[0]} x {shape[1]}",
                    tokens,
                    *milliseconds(weight.linears(tokens)).values(),
                ]

    sample, where = Weight(Type.Q8_0, "gemma2-2b", args), f"ms, {args.dtype} on {args.device}"
    dequantizers = [f"Dequantize: {name}" for name in sample.dequantizers() if name != "copy"]
    columns = [
        "Type",
        *dequantizers,
        *(f"Of copy bandwidth: {name}" for name in compiled),
        *(f"32 tokens: {name}" for name in sample.linears(1)),
    ]
    table("A {} x {} matrix, {}".format(*SHAPES[dequantized], where), columns, by_type())
    table(f"One Q4_K Linear, {where}", ["Matrix", "Tokens", *sample.linears(1)], by_tokens())


if __name__ == "__main__":
    with torch.inference_mode():
        main()
