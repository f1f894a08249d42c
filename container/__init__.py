"""The GGUF container: headers, limits and split files. Nothing here imports torch."""

from .file import GGUFFile, is_gguf_name, is_later_part, part_paths, read_gguf
from .header import Strings, TensorInfo

__all__ = [
    "GGUFFile",
    "Strings",
    "TensorInfo",
    "is_gguf_name",
    "is_later_part",
    "part_paths",
    "read_gguf",
]
