"""Damage inside a file of the right length."""

from lazygguf.container import read_gguf


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)
    return path


def zero_tail(path, share):
    size = path.stat().st_size
    return overwrite(path, size - int(size * share), bytes(int(size * share)))


def put_nan(path, name, block_bytes=34, block=5):
    """Into the scale at the start of a block."""
    return overwrite(path, read_gguf(path).tensors[name].offset + block * block_bytes, b"\x00\x7e")


def with_a_small_hole(path):
    """Zero a few rows of a T5, which the samples of a load miss and its first encode finds."""
    tensor = read_gguf(path).tensors["enc.blk.5.ffn_up.weight"]
    return overwrite(path, tensor.offset + tensor.nbytes // 3 + 100, bytes(8192))
