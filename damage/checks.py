"""The checks of a loaded file, each made when its bytes would be read anyway."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Iterable

from ..container import GGUFFile, TensorInfo
from .finding import Finding
from .scan import OpenFile, Scanner
from .zeros import is_token_embedding

logger = logging.getLogger("lazygguf")

# A file with many holes would otherwise fill the log.
_MOST_WARNINGS = 3


class FileCheck:
    """The damage check of one loaded file.

    With `refuses`, certain damage is an error. Everything else that is found is a warning, and the
    search then ends with the first that is certain.
    """

    def __init__(self, file: GGUFFile, opened: OpenFile, refuses: bool) -> None:
        self.scanner, self._refuses = Scanner(file, opened), refuses
        self._warned: set[Finding] = set()
        self._is_known_damaged = False
        # ComfyUI tells a node by its context, and a warning about the file belongs to the loader.
        self._context_of_load = contextvars.copy_context()

    def sample(self) -> None:
        self.report(self.scanner.sample_file())

    def report(self, findings: Iterable[Finding]) -> None:
        """Raise or warn of the findings, which are searched for only as they are taken."""
        if self._is_known_damaged:
            return
        for finding in findings:
            if finding.is_certain and self._refuses:
                raise finding.as_error()
            has_room = len(self._warned) < _MOST_WARNINGS
            if finding not in self._warned and (has_room or finding.is_certain):
                self._warned.add(finding)
                self._context_of_load.copy().run(logger.warning, "lazygguf: %s", finding.as_error())
            if finding.is_certain:
                self._is_known_damaged = True
                return


class TensorCheck:
    """The `DamageCheck` of `quant/params.py`. A check that has passed is not made again."""

    def __init__(self, file: FileCheck, info: TensorInfo) -> None:
        self._info = info
        self._file: FileCheck | None = file
        self._is_sampled = False

    def check_all(self) -> None:
        if file := self._file:
            file.report(file.scanner.scan_tensor(self._info))
            self._file = None  # So that a copy of the weight does not keep the file open.

    def check_samples(self) -> None:
        if (file := self._file) and not self._is_sampled:
            file.report(file.scanner.sample_tensor(self._info))
            self._is_sampled = True

    def check_for_lookup(self) -> None:
        """Check a weight that rows are looked up in: a token embedding only by samples.

        A prompt reads a few of its rows, and it may be a quarter of the file.
        """
        if self._file and not self._is_sampled:
            if is_token_embedding(self._info):
                self.check_samples()
            else:
                self.check_all()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # An open file means nothing in a pickle.
