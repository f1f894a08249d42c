"""For `IS_CHANGED`: values that change when a file that a node reads has been replaced."""

from __future__ import annotations

import functools

from ...container import is_gguf_name, part_paths, read_gguf
from ...errors import GGUFError
from ...families.detect import identify
from ...families.mmproj import choose_mmproj, projector_paths_beside
from ...storage.fingerprints import Stamps, stamps
from . import folders, runs


@functools.lru_cache(maxsize=64)
def _projector_paths(path: str, of_candidates: Stamps) -> list[str]:
    """Return the parts of the projector that the encoder at `path` takes.

    `of_candidates` is only a key for the cache: the stamps say when to choose again.
    """
    try:
        mmproj = choose_mmproj(identify(read_gguf(path)))
    except GGUFError:  # The load will report it.
        return projector_paths_beside(path)
    return part_paths(mmproj.file.path) if mmproj else []


def _fingerprint(key: str, name: str, with_projector: bool) -> str:
    path = folders.find(key, name)
    if path is None:
        return ""
    paths = part_paths(path)
    if with_projector and is_gguf_name(path) and (beside := projector_paths_beside(path)):
        paths += _projector_paths(path, stamps([*paths, *beside]))
    return str(stamps(paths))


class FileWatch:
    """The files that one kind of node has read.

    ComfyUI gives `IS_CHANGED` None for a name that arrives over a link, so such a node may be
    reading any of them. It runs again once whenever one of them has been replaced.

    Every loader comes here first, also inside another pack's node. So this follows the run.
    """

    def __init__(self) -> None:
        self._read: dict[tuple[str, str, bool], str] = {}
        self._replacements = 0

    def _update(self, file: tuple[str, str, bool]) -> None:
        now = _fingerprint(*file)
        self._replacements += self._read.get(file, now) != now
        self._read[file] = now

    def resolve(self, key: str, name: str, with_projector: bool = False) -> str:
        """Return the path of a file that a node is about to read, and watch that file."""
        runs.follow()
        path = folders.resolve(key, name)
        self._update((key, name, with_projector))
        return path

    def fingerprint(self, key: str, name: str | None, with_projector: bool = False) -> str:
        """Return the stamps of the named file, or without a name the count of replacements."""
        runs.follow()
        if name is not None:
            return _fingerprint(key, name, with_projector)
        for file in list(self._read):
            self._update(file)
        return f"{self._replacements} replaced"


DIFFUSION_MODELS, ENCODERS, HEADERS = FileWatch(), FileWatch(), FileWatch()
VAES, CONTROLNETS, LORAS = FileWatch(), FileWatch(), FileWatch()
