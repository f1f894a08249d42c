"""Reads all of a file, for its SHA-256 and for all the damage that can be found."""

from __future__ import annotations

import hashlib
import io
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..container import GGUFFile
from .finding import Finding
from .scan import Scanner

_READ_BYTES = 4 << 20


class Verdict(NamedTuple):
    sha256: str
    findings: list[Finding]


class _VerifiedFile(NamedTuple):
    path: str
    handle: io.FileIO
    lock: threading.Lock


def verify(file: GGUFFile, path: str, progress: Callable[[int], object]) -> Verdict:
    """Hash and scan `path`, which is the file or one of its parts.

    `progress` is told of each count of bytes read.
    """
    digest, size = hashlib.sha256(), os.path.getsize(path)
    findings: list[Finding] = []
    with open(path, "rb") as stream, open(path, "rb", buffering=0) as handle:

        def hash_up_to(end: int) -> None:
            while data := stream.read(min(_READ_BYTES, end - stream.tell())):
                digest.update(data)
                progress(len(data))

        scanner = Scanner(file, _VerifiedFile(path, handle, threading.Lock()))
        for info in scanner.tensors:
            hash_up_to(info.offset + info.nbytes)
            findings += scanner.scan_tensor(info)
        hash_up_to(size)
    return Verdict(digest.hexdigest(), list(dict.fromkeys(findings)))


def certain_damage(file: GGUFFile) -> Finding | None:
    """Scan a file of one part, and return the first finding for which a loader would refuse it."""
    with open(file.path, "rb", buffering=0) as handle:
        scanner = Scanner(file, _VerifiedFile(file.path, handle, threading.Lock()))
        findings = (each for info in scanner.tensors for each in scanner.scan_tensor(info))
        return next((finding for finding in findings if finding.is_certain), None)
