"""Generated code as another processor would get it."""

from llvmlite import binding as llvm

from lazygguf.quant.backends.llvm_processors import optimized


def assembly(module, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = processor.machine()
    return machine.emit_assembly(optimized(module, machine))
