"""Reports on a load: its progress, its errors and its line in the log."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

import comfy.model_management
import torch

from ...container import GGUFFile
from ...errors import GGUFError, naming_lack_of_memory, printable
from ...quant.backends.selection import choose
from ...quant.formats import FORMATS
from ...reports.report import bytes_by_type
from ...storage.sizes import size_text
from ..feature import error_summary
from ..progress import NodeProgress
from .load_hooks import ShapeMismatch

logger = logging.getLogger("lazygguf")


class LoadProgress:
    """The node's progress bar. Each step is also a chance to cancel."""

    def __init__(self, steps: int) -> None:
        self.bar = NodeProgress(steps)

    def step(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        self.bar.move_to(self.bar.current + 1)


@contextlib.contextmanager
def wrap_errors(path: str, explain: Callable[[Exception], GGUFError]) -> Iterator[None]:
    """Turn ComfyUI's errors within the block into those of `explain`, which name the file.

    A cancel or a lack of memory is not the file's fault, and is not given to `explain`.
    """
    try:
        with naming_lack_of_memory(path):
            yield
    except (
        GGUFError,
        MemoryError,
        torch.OutOfMemoryError,
        comfy.model_management.InterruptProcessingException,
    ):
        raise
    except Exception as error:
        raise explain(error) from error


def could_not_build(path: str, model: str, remedy: str, error: Exception) -> GGUFError:
    """Explain why ComfyUI failed to build a `model`, such as "VAE", from a file."""
    if isinstance(error, ShapeMismatch):
        return GGUFError(path, "a weight is misshapen", remedy, str(error))
    found = f"ComfyUI could not build a {model} from it"
    return GGUFError(path, found, remedy, error_summary(error))


def log_load(file: GGUFFile, title: str, device: torch.device, dtype: torch.dtype) -> None:
    """Log one line with the file's quant types, its size, and the kernel for most of its bytes."""
    sizes = bytes_by_type(file)
    packed = [fmt for fmt in FORMATS.values() if fmt.name in sizes]
    largest = max(packed, key=lambda fmt: sizes[fmt.name], default=None)
    # A tensor's device has its index, which ComfyUI's may lack.
    indexed = torch.empty(0, device=device).device
    kernel = choose(indexed, largest, dtype).name if largest else "none"
    size, types = size_text(sum(sizes.values())), " ".join(sizes)
    name = os.path.basename(file.path)
    line = f"lazygguf: {name}: {title}, {types}, {size}, {kernel} kernel on {device}"
    logger.info(printable(line))
