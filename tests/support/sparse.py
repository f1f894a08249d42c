"""GGUF files of any size that take no room on disk."""

import math

import gguf
import numpy as np


def write_sparse(path, architecture, tensors):
    """`tensors` maps names to (shape, quant type). All their bytes are zero."""
    writer, total = gguf.GGUFWriter(path, architecture), 0
    for name, (shape, qtype) in tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, qtype)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), qtype)
        total += writer.ggml_pad(math.prod(byte_shape), writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)
    return path
