"""SHA-256 digests of values and of files, which are the same on every machine."""

from __future__ import annotations

import contextlib
import hashlib
import json
import numbers
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from .atomic import remove_dead_partials, write_whole

Stamps = tuple[tuple[int, int, int, int], ...]

_READ_BYTES = 4 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 1024

# The digests that this process has taken, by the state that each file was in.
_digests: dict[str, str] = {}


class NotData(TypeError):
    """A value, such as a function, whose meaning can be neither compared nor stored."""

    def __init__(self, value: object) -> None:
        super().__init__(f"a value of the type {type(value).__name__}")


def is_dense(value: object) -> bool:
    """Tell whether a value is a plain tensor, which its bytes describe in full."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_meta


def _refuse(value: object) -> object:
    raise NotData(value)


def fingerprint(value: object, as_data: Callable[[object], object] = _refuse) -> str:
    """Hash tensors, numbers and text in any lists and dicts.

    `as_data` turns any other value into such data.
    """

    def spelled(part: object) -> object:
        if part is None or isinstance(part, bool | str):
            return part
        if isinstance(part, numbers.Real):  # NumPy's too.
            return int(part) if isinstance(part, numbers.Integral) else float(part)
        if isinstance(part, list | tuple):  # In a patch, the two mean different things.
            return ["list" if isinstance(part, list) else "tuple", *map(spelled, part)]
        if isinstance(part, dict):
            items = sorted(part.items(), key=lambda item: repr(item[0]))
            return ["dict", *map(spelled, items)]
        if isinstance(part, torch.dtype):
            return ["dtype", str(part)]
        if isinstance(part, Tensor) and is_dense(part):
            flat = part.detach().cpu().flatten().contiguous()
            flat = flat.as_strided(flat.shape, (1,))  # One value alone may have any stride.
            digest = hashlib.sha256(flat.view(torch.uint8).numpy().data if len(flat) else b"")
            return ["tensor", str(part.dtype), list(part.shape), digest.hexdigest()]
        return ["object", spelled(as_data(part))]

    return hashlib.sha256(json.dumps(spelled(value)).encode()).hexdigest()


def stamps(paths: Iterable[str]) -> Stamps:
    """Return a value that changes when one of the files is written to, replaced or removed."""
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            stat = os.stat(path)
            found.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return tuple(found)


def _samples(path: str) -> str:
    """Hash a few samples of a file, to notice a change that its stamp misses.

    On Windows and on FAT, a file that is copied over another can keep that one's stamp.
    """
    size, digest = os.path.getsize(path), hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def file_state(path: str) -> str:
    """Return a value that changes with a file's contents, without reading all of them."""
    return fingerprint([os.path.realpath(path), stamps([path]), _samples(path)])


def file_digest(
    path: str, digest_folder: Path | None = None, progress: Callable[[int], object] | None = None
) -> str:
    """Return a file's SHA-256.

    The file is read once, and its digest is cached in `digest_folder` until it changes.
    `progress` is told of each count of bytes read.
    """
    state = file_state(path)
    cached = digest_folder / f"{state}.sha256" if digest_folder else None
    if cached:
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", known := cached.read_text("ascii")):
                return known
    if state not in _digests:
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while data := file.read(_READ_BYTES):
                digest.update(data)
                if progress:
                    progress(len(data))
        _digests[state] = digest.hexdigest()
    if cached:
        with contextlib.suppress(OSError):  # A cache that cannot be written still gives hits.
            cached.parent.mkdir(parents=True, exist_ok=True)
            remove_dead_partials(cached.parent)
            write_whole(cached, _digests[state].encode())
    return _digests[state]
