"""Which kinds of skipping are known to be right with this ComfyUI's source.

A verdict is for one kind, class of encoder, layer setting, range of lengths and type of device. It
is kept in ComfyUI's user folder until that source or ours changes.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.sd1_clip
import folder_paths
import torch

from ....errors import SAID_ONCE
from ....storage.atomic import write_whole
from ...feature import both_versions
from ...source_digest import SourceWasUpdated, digest_of_sources

logger = logging.getLogger("lazygguf")

# What an encode runs of ComfyUI's, below `comfy/`, and its digest in the release that we test.
_SOURCES = (
    "sd1_clip.py",
    "text_encoders/*.py",
    "ldm/modules/attention.py",
    "ldm/common_dit.py",
    "model_prefetch.py",
    "ops.py",
    "rmsnorm.py",
)
TESTED_SOURCE = "06831101d4346761c62940299a9b223c0196c2d5e12ee7540e52088985609850"

_said: set[str] = set()


class Kind(enum.Enum):
    LAYERS = "skipping unread layers"
    ZEROED_PADDING = "skipping zeroed padding"
    CUT_PADDING = "skipping left padding"
    LTX_CUT = "skipping what LTX-2 cuts off"
    BATCH = "encoding in batches"


@functools.cache
def source_digest() -> str | None:
    """Return the digest of ComfyUI's encoders, or None if they were updated since its start."""
    root = Path(comfy.sd1_clip.__file__).parent
    try:
        return digest_of_sources(root, (path for each in _SOURCES for path in root.glob(each)))
    except SourceWasUpdated:
        return None


def is_tested_source() -> bool:
    return source_digest() == TESTED_SOURCE


def _sources() -> list[str] | None:
    """Return what the stored verdicts must have been reached with, or None to store none."""
    ours = Path(__file__).parents[2]
    paths = [*Path(__file__).parent.glob("*.py"), ours / "bulk/batches.py"]
    with contextlib.suppress(SourceWasUpdated):
        if theirs := source_digest():
            return [theirs, digest_of_sources(ours, paths)]
    return None


def path() -> Path:
    return Path(folder_paths.get_system_user_directory("lazygguf"), "skipping.json")


@functools.cache
def known() -> dict[str, bool]:
    """Return the verdicts so far. A file that cannot be read has none."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path().read_bytes())
        if _sources() and stored["sources"] == _sources():
            return {key: verdict is True for key, verdict in dict(stored["verdicts"]).items()}
    return {}


def _store() -> None:
    """Write the verdicts. Where that fails, they are only reached again after a restart."""
    with contextlib.suppress(OSError):
        if sources := _sources():
            path().parent.mkdir(parents=True, exist_ok=True)
            stored = {"sources": sources, "verdicts": known()}
            write_whole(path(), json.dumps(stored, indent=1).encode())


def _subject(clip_model: Any, kind: Kind) -> str:
    own = type(clip_model)
    names = ("layer", "layer_idx", "layer_norm_hidden_state", "enable_attention_masks")
    settings = ", ".join(f"{name}={getattr(clip_model, name)}" for name in names)
    encoder = f"{own.__name__} over {type(clip_model.transformer).__name__}"
    return f"{kind.value} in {own.__module__}.{encoder} of {clip_model.num_layers} ({settings})"


def has_failed(clip_model: Any, kind: Kind) -> bool:
    """Say whether a proof has failed, at any length and on any device."""
    if is_tested_source():
        return False
    subject = _subject(clip_model, kind)
    return any(key.startswith(subject) and not verdict for key, verdict in known().items())


def is_trusted(clip_model: Any, kind: Kind, length: int, prove: Callable[[], bool | None]) -> bool:
    """Say whether an `SDClipModel` may skip so, as it is set now. A verdict of `prove` is kept."""
    if is_tested_source():
        return True
    device = torch.device(clip_model.execution_device or "cpu").type
    subject = _subject(clip_model, kind)
    key = f"{subject} at {length} tokens on {device}"
    if key not in known():
        if (verdict := prove()) is None:
            return False
        known()[key] = verdict
        _store()
    if not known()[key] and subject not in _said:
        _said.add(subject)
        logger.warning(
            "lazygguf: ComfyUI has changed, and %s would alter the result of %s. So that is off, "
            "which is slower. %s. Update lazygguf.",
            *(kind.value, type(clip_model).__name__, both_versions()),
            extra=SAID_ONCE,
        )
    return known()[key]
