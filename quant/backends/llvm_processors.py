"""The processors that the llvm backend compiles for, and the register tile that fits each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from ..once import Once


@dataclass(frozen=True, eq=False)
class VectorUnit:
    """A processor's vector registers, and the tile of a matmul that fits them.

    A tile is `sums` vectors, which stay in registers while it is summed. It is at most `vectors`
    wide in tokens, and as many rows high as that leaves. The other registers hold the tokens'
    vectors and a weight.
    """

    name: str
    lanes: int  # float32s in a vector
    sums: int
    vectors: int
    # LLVM's name for the instruction that looks up 16 bytes in a table of 16.
    byte_lookup: str
    # Whether a load can widen bytes to 32 bits at no cost.
    widens_on_load: bool


_X86: dict[str, Any] = {"byte_lookup": "llvm.x86.ssse3.pshuf.b.128", "widens_on_load": True}
_ARM: dict[str, Any] = {"byte_lookup": "llvm.aarch64.neon.tbl1.v16i8", "widens_on_load": False}

AVX2 = VectorUnit("AVX2", lanes=8, sums=12, vectors=2, **_X86)  # 16 registers
AVX512 = VectorUnit("AVX-512", lanes=16, sums=24, vectors=2, **_X86)  # 32 registers
NEON = VectorUnit("NEON", lanes=4, sums=24, vectors=4, **_ARM)  # 32 registers


@dataclass(frozen=True)
class Processor:
    """A processor in LLVM's terms. `features` is a list such as `+avx2,-avx512f`."""

    triple: str
    cpu: str
    features: str

    @cached_property
    def unit(self) -> VectorUnit:
        features = set(self.features.split(","))
        if self.triple.startswith(("aarch64", "arm64")):
            return NEON
        if {"+avx512f", "+avx512bw", "+avx512vl"} <= features:
            return AVX512
        if {"+avx2", "+fma", "+f16c"} <= features:
            return AVX2
        raise RuntimeError("the processor has neither AVX2 nor NEON")

    def machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=3, jit=True
        )


@Once
def host() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def optimized(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    # The loops are written as they should run.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return parsed
