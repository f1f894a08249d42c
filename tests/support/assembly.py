"""Generated code as another processor would get it."""

from llvmlite import binding as llvm

from lazygguf.quant.backends.llvm_processors import optimized

# LLVM's features of a processor with AVX2, and of one with AVX-512.
X86 = "+avx2,+fma,+f16c"
WIDE = X86 + ",+avx512f,+avx512bw,+avx512vl"


def assembly(module, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = processor.machine()
    return machine.emit_assembly(optimized(module, machine))
