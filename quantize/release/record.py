"""What a release's folder remembers, so that the command can go on where it stopped.

The record has names, digests and figures, and no path: it may be uploaded with the files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from ...storage.atomic import write_whole
from ...storage.fingerprints import file_digest, file_state

RECORD = ".lazygguf-release.json"
_FORMAT = {"format": "lazygguf.release", "version": 1}


@dataclass
class Entry:
    """One quant, or the mmproj.

    recipe: a digest of all that decides its bytes.
    digests: the SHA-256 of each part, by its name.
    states: each part's `file_state` when its digest was last found right.
    errors: its measured errors by their titles, or None before they are measured.
    """

    recipe: str
    type: str
    bits: float
    nbytes: int
    calibration: str
    is_projector: bool
    digests: dict[str, str]
    states: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] | None = None


@dataclass
class Record:
    """The record of one folder.

    source: a digest of the state of the model's files.
    entries: by the name that each file has if it is not split.
    texts: for the model card and the checksums, the digests of what this release has written there.
    """

    folder: Path
    source: str
    entries: dict[str, Entry] = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, source: str) -> Record:
        """Return the folder's record of this source, or an empty one, to which no file belongs."""
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            stored = json.loads((folder / RECORD).read_bytes())
            if all(stored[key] == value for key, value in (_FORMAT | {"source": source}).items()):
                entries = {name: Entry(**stored["entries"][name]) for name in stored["entries"]}
                return cls(folder, source, entries, dict(stored["texts"]))
        return cls(folder, source)

    def save(self) -> None:
        entries = {name: dataclasses.asdict(entry) for name, entry in self.entries.items()}
        stored = _FORMAT | {"source": self.source, "entries": entries, "texts": self.texts}
        write_whole(self.folder / RECORD, json.dumps(stored, indent=1).encode())

    def has_its_digest(self, entry: Entry, part: str) -> bool:
        """Tell whether a part is as it was written. It is read only if it may have changed."""
        path = os.fspath(self.folder / part)
        if part not in entry.digests or not os.path.isfile(path):
            return False
        state = file_state(path)
        if entry.states.get(part) != state and file_digest(path) != entry.digests[part]:
            return False
        entry.states[part] = state
        return True

    def is_whole(self, entry: Entry) -> bool:
        return all(self.has_its_digest(entry, part) for part in entry.digests)

    def has_written(self, path: str) -> bool:
        """Tell whether a text file is still as this release has written it."""
        return file_digest(path) in self.texts.get(os.path.basename(path), ())
