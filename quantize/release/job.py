"""Writes the files of a release that its folder does not have yet."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ...container import Strings, read_gguf
from ...container.split import split_file
from ...container.writer import planned_size
from ...errors import GGUFError
from ...storage.fingerprints import file_digest, file_state, fingerprint
from ...storage.locks import locked
from ...storage.new_file import new_file, refuse_to_replace, require_room
from .. import calibration
from ..devices import working_device
from ..importance import Importance
from ..model import Model
from ..planning import CALIBRATION_KEY, Options, Plan, plan
from ..progress import Progress, Tick, counting
from ..source_card import CARD
from ..write import plan_projector, warn, warnings_for, write_plan
from .card import SUMS, checksums, model_card
from .measuring import errors_of
from .pieces import Piece, Pieces, remove_if_empty
from .record import Entry, Record

# Opens a progress bar with this title.
Stage = Callable[[str], contextlib.AbstractContextManager[Progress]]


def _as_data(value: object) -> object:
    if isinstance(value, Strings):
        return hashlib.sha256(b"\0".join(value.raw)).hexdigest()
    if isinstance(value, Importance):
        return [value.squares, value.directions]
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return repr(value)


def _recipe(model: Model, options: Options) -> str:
    """Return a digest of all that decides a file's bytes, but for the source's weights."""
    choices = [(each.pattern.pattern, each.qtype.name) for each in options.tensor_types]
    parts = [model.metadata, options.type, options.size, choices, options.split_max_size]
    return fingerprint([*parts, list(options.prompts), dict(options.importance)], _as_data)


@dataclass(frozen=True)
class _Task:
    """A file that is to be written."""

    name: str
    recipe: str
    model: Model
    plan: Plan
    options: Options

    @property
    def pieces(self) -> list[Piece]:
        if not self.options.prompts:
            return []
        types = self.plan.types
        return [(name, types[name]) for name in calibration.calibrated_names(self.model, types)]


class ReleaseJob:
    """One run of the command. `options` are those that all the files share."""

    def __init__(self, model: Model, folder: Path, options: Options, stage: Stage) -> None:
        self._model, self._folder, self._options, self._stage = model, folder, options, stage
        source = fingerprint(sorted(map(str, model.files.states.values())))
        self._record = Record.read(folder, source)
        # No name or licence changes a calibrated tensor.
        own = {k: v for k, v in model.metadata.items() if not k.startswith("general.")}
        self._pieces = Pieces(folder, fingerprint([source, own, list(options.prompts)], _as_data))

    def _path(self, name: str) -> str:
        return os.fspath(self._folder / name)

    def _is_done(self, name: str, recipe: str) -> bool:
        entry = self._record.entries.get(name)
        return entry is not None and entry.recipe == recipe and self._record.is_whole(entry)

    def _may_replace(self, task: _Task, path: str) -> bool:
        """Tell whether this is a part that is left of the very file that is to be written."""
        entry = self._record.entries.get(task.name)
        if entry is None or entry.recipe != task.recipe:
            return False
        return self._record.has_its_digest(entry, os.path.basename(path))

    def _tasks(self, wanted: Mapping[str, Options], mmproj: str | None) -> Iterator[_Task]:
        for name, options in wanted.items():
            if not self._is_done(name, recipe := _recipe(self._model, options)):
                with self._stage(f"Planning {name}") as progress:
                    planned = plan(self._model, options, progress)
                yield _Task(name, recipe, self._model, planned, options)
        if mmproj:
            tower, planned = plan_projector(self._model)
            options = Options(planned.mix, force=self._options.force)
            if not self._is_done(mmproj, recipe := _recipe(tower, options)):
                yield _Task(mmproj, recipe, tower, planned, options)

    def _require_room(self, tasks: list[_Task]) -> None:
        """Refuse now what would otherwise be refused after hours."""
        files, force = self._model.files, self._options.force
        for task in tasks:
            may_replace = functools.partial(self._may_replace, task)
            for part in split_file(
                task.plan.file, self._path(task.name), task.options.split_max_size
            ):
                refuse_to_replace(part.path, files, force, may_replace)
        for name in (CARD, SUMS):
            refuse_to_replace(self._path(name), files, force, self._record.has_written)
        sizes = [planned_size(task.plan.file) for task in tasks]
        # One file's calibrated tensors lie beside it while it is written.
        kept = {p: t.plan.file.tensors[p[0]].nbytes for t in tasks for p in t.pieces}
        there = sum(nbytes for piece, nbytes in kept.items() if self._pieces.has(piece))
        require_room(self._folder, self._folder, sum(sizes) + (max(sizes) if kept else 0) - there)

    def _calibrate(self, tasks: list[_Task], device: torch.device) -> None:
        """Run the prompts once, for each tensor and type that is not on the disk yet."""
        needed = dict.fromkeys(piece for task in tasks for piece in task.pieces)
        self._pieces.keep_only(needed)
        wanted, weights = defaultdict(list), tasks[0].plan.rules.weights
        for name, qtype in (piece for piece in needed if not self._pieces.has(piece)):
            wanted[name].append(qtype)
        if not wanted:
            return
        batch = calibration.calibration_batch(self._model, self._options.prompts)
        with self._stage("Calibrating") as progress:
            advance = counting(progress, sum(weights[n].size * len(wanted[n]) for n in wanted))

            def write(name: str, qtype: Type, packed: Tensor) -> None:
                self._model.files.require_unchanged()
                self._pieces.write(name, qtype, packed)
                advance(weights[name].size)

            tick = functools.partial(advance, 0)
            calibration.quantize_linears(self._model, batch, wanted, device, write, tick)

    def _write(self, task: _Task, device: torch.device) -> str:
        def calibrated(write: Callable[[str, Type, Tensor], None], tick: Tick) -> None:
            needed = set(task.pieces)
            for piece in task.plan.types.items():
                if (packed := self._pieces.read(piece)) is not None:
                    write(*piece, packed)
                elif piece in needed:
                    found = "a calibrated tensor was removed from it during the run"
                    raise GGUFError(self._folder, found, "Run the command again.")

        def record(partials: dict[str, Path]) -> None:
            """Record the digests before the file has its name, so that it is never unknown."""
            digests = {os.path.basename(k): file_digest(os.fspath(v)) for k, v in partials.items()}
            self._record.entries[task.name] = Entry(
                recipe=task.recipe,
                type="mixed" if task.options.size and task.plan.changed else task.plan.mix,
                bits=task.plan.bits,
                nbytes=sum(partial.stat().st_size for partial in partials.values()),
                calibration=task.plan.file.get(CALIBRATION_KEY, ""),
                is_projector=task.model is not self._model,
                digests=digests,
            )
            self._record.save()

        options = replace(task.options, device=device)
        may_replace = functools.partial(self._may_replace, task)
        with self._stage(f"Writing {task.name}") as progress:
            path = self._path(task.name)
            written = write_plan(
                task.model, task.plan, path, options, progress, calibrated, may_replace, record
            )
        states = {os.path.basename(path): file_state(path) for path in written.paths}
        self._record.entries[task.name].states = states
        self._record.save()
        if task.model is self._model:
            self._pieces.add_those_of(read_gguf(written.paths[0]))
        return written.line

    def _measure(self, name: str, entry: Entry, device: torch.device) -> None:
        with self._stage(f"Measuring {name}") as progress:
            path, importance = self._path(next(iter(entry.digests))), self._options.importance
            errors = errors_of(self._model, path, importance, device, progress)
        self._model.files.require_unchanged()
        entry.errors = errors
        self._record.save()

    def _write_text(self, name: str, text: str) -> None:
        """Write the card or the checksums. If there is nothing new, the user's edits stay."""
        path, data, record = self._path(name), text.encode(), self._record
        digest, known = hashlib.sha256(data).hexdigest(), record.texts.get(name, [])
        if known[-1:] == [digest] and os.path.isfile(path):
            return
        files, force = self._model.files, self._options.force
        with new_file(path, len(data), files, force, record.has_written) as partial:
            partial.write_bytes(data)
            record.texts[name] = [digest, *known]
            record.save()
        record.texts[name] = [digest]
        record.save()

    def run(self, name: str, wanted: Mapping[str, Options], mmproj: str | None) -> Iterator[str]:
        """Make the `wanted` files, by their names, and yield a line for each as it is done."""
        if self._options.prompts:
            calibration.require_runnable(self._model)
        tasks, record = list(self._tasks(wanted, mmproj)), self._record
        for done in (*wanted, mmproj):
            if done and all(task.name != done for task in tasks):
                yield f"Kept {self._path(next(iter(record.entries[done].digests)))}"
        qtypes = {qtype for task in tasks for qtype in task.plan.types.values()} or {Type.Q8_0}
        device = working_device(self._options.device, qtypes, self._options.is_calibrated)
        if tasks:
            self._require_room(tasks)
            warn(self._model, (w for t in tasks for w in warnings_for(t.model, t.plan, t.options)))
            self._calibrate(tasks, device)
        for number, task in enumerate(tasks, 1):
            yield self._write(task, device)
            self._pieces.keep_only([piece for later in tasks[number:] for piece in later.pieces])
        self._pieces.keep_only([])
        whole = {file: entry for file, entry in record.entries.items() if record.is_whole(entry)}
        for file, entry in whole.items():
            if entry.errors is None and not entry.is_projector:
                self._measure(file, entry, device)
        entries = sorted(whole.values(), key=lambda entry: (entry.is_projector, -entry.nbytes))
        self._write_text(SUMS, checksums(entries))
        self._write_text(CARD, model_card(self._model, name, self._folder, entries))
        yield f"The model card is {self._path(CARD)}, and the checksums are in {SUMS}"


@contextlib.contextmanager
def release_folder(path: str) -> Iterator[Path]:
    """Make the folder, and keep other runs out of it. An empty one of ours is removed again."""
    folder = Path(path)
    if folder.exists() and not folder.is_dir():
        raise GGUFError(path, "this is a file", "Give --output-dir a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if is_new:
            stack.callback(remove_if_empty, folder)
        try:
            stack.enter_context(locked(folder / ".lazygguf-release.lock"))
        except filelock.Timeout:
            raise GGUFError(path, "another run is writing here", "Wait until it ends.") from None
        except NotImplementedError:  # This file system has no locks.
            pass
        yield folder
