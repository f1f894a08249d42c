"""A GGUF text encoder as a transformers model, for `encode`, calibration, `compare` and users."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pretrained import from_gguf

__all__ = ["from_gguf"]


def __getattr__(name: str) -> Any:
    """Import `from_gguf` only when it is asked for, because transformers takes seconds."""
    if name == "from_gguf":
        from .pretrained import from_gguf

        return from_gguf
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
