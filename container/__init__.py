"""The GGUF container: headers, limits and split files. Nothing here imports torch."""

from .header import Strings, TensorInfo
from .model import GGUFFile, is_gguf_name, is_later_part, part_paths, read_gguf

__all__ = [
    "GGUFFile",
    "Strings",
    "TensorInfo",
    "is_gguf_name",
    "is_later_part",
    "part_paths",
    "read_gguf",
]
