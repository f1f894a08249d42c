"""The GGUF container: headers, limits and split files. Nothing here imports torch."""

from .file import (
    ORIGINAL_SHAPE_KEY,
    GGUFFile,
    GGUFMetadata,
    is_gguf_name,
    is_later_part,
    part_paths,
    read_gguf,
    split_model_of,
)
from .header import Strings, TensorInfo, read_architecture

__all__ = [
    "ORIGINAL_SHAPE_KEY",
    "GGUFFile",
    "GGUFMetadata",
    "Strings",
    "TensorInfo",
    "is_gguf_name",
    "is_later_part",
    "part_paths",
    "read_architecture",
    "read_gguf",
    "split_model_of",
]
