"""Streams a `Model` into a GGUF file."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..container import GGUFFile
from ..container.split import split_file
from ..container.types import BLOCK_SIZES
from ..container.writer import WriteTensor, planned_size, writing
from ..errors import printable, some
from ..quant.allocator import keep_freed_memory
from ..storage.new_file import MayReplace, new_file
from ..storage.safetensors_stream import DTYPES
from ..storage.sizes import size_text
from . import calibration, projector, read_back
from .blocks.packing import QUANTIZERS
from .devices import working_device
from .importance import Importance, rounding
from .metadata import description
from .model import CPU, Model, Weight
from .planning import Options, Plan, plan, plan_with_types, rules_for
from .progress import Progress, Tick, counting, no_progress, part_of
from .types.mixes import MIXES
from .types.original_names import DiffusionRules
from .types.rules import Role

logger = logging.getLogger("lazygguf")

# Gives the calibrated tensors' names, types and bytes to its first argument.
Calibrated = Callable[[Callable[[str, Type, Tensor], None], Tick], None]


@dataclass(frozen=True)
class Written:
    """A file that was written, with the path of each of its parts."""

    plan: Plan
    paths: list[str]
    nbytes: int

    @property
    def summary(self) -> str:
        """Its type and size, and what keeps it larger than its type promises."""
        changed, reason = len(self.plan.changed), self.plan.why_larger
        text = f"{self.plan.mix}, {size_text(self.nbytes)}, {self.plan.bits:.2f} bits a weight"
        text += f", {changed} tensors in other types" if changed else ""
        text += f", {len(self.paths)} parts" if len(self.paths) > 1 else ""
        return f"{text}, because {reason}" if reason else text

    @property
    def line(self) -> str:
        return f"Wrote {self.paths[0]}: {self.summary}"


def warnings_for(model: Model, planned: Plan, options: Options) -> Iterator[str]:
    yield from model.notes
    quantized = [w for w in model.weights.values() if w.type_name not in (*DTYPES, "Q8_0")]
    if sum(weight.size for weight in quantized) > model.size / 2:
        names = ", ".join(sorted({weight.type_name for weight in quantized}))
        yield (
            f"it is quantized already ({names}), and no type brings back what that lost. "
            "Start from the original model if you can."
        )
    packed = [info for info in planned.file.tensors.values() if info.qtype in QUANTIZERS]
    unfit = [t for t in packed if t.shape[-1] % BLOCK_SIZES[MIXES[planned.mix].base][0]]
    is_much = sum(info.nbytes for info in unfit) > sum(info.nbytes for info in packed) / 10
    if is_much and not isinstance(planned.rules, DiffusionRules):  # There, it is no larger.
        yield (
            f"{len(unfit)} tensors have rows that are not whole blocks of 256, "
            "so they get a type with blocks of 32."
        )
    rules = planned.rules
    in_blocks = [info.name for info in packed if rules.role(info.name) == Role.BLOCK]
    linears = [n for n in in_blocks if len(rules.weights[n].shape) < 4 and "token_embd" not in n]
    if options.importance and (absent := [n for n in linears if n not in options.importance]):
        yield f"the importance has no values for {some(absent)}, which are rounded without it."


def warn(model: Model, warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        logger.warning(printable(f"lazygguf: {Path(model.path).name}: {warning}"))


def _pieces(
    model: Model,
    name: str,
    weight: Weight,
    qtype: Type,
    importance: Importance | None,
    device: torch.device,
) -> Iterator[tuple[Tensor, int]]:
    """Yield a tensor's bytes, and with each piece the number of weights in it."""
    if weight.holds_integers:
        yield weight.load().to(CPU, DTYPES[qtype.name]).flatten(), weight.size
        return
    quantize_rows = rounding(qtype, importance, device)
    for rows in weight.chunks(device):
        with model.naming_overflow(name, qtype, rows):
            yield quantize_rows(rows), rows.numel()


def _write_weights(
    model: Model,
    planned: Plan,
    options: Options,
    write: WriteTensor,
    progress: Progress,
    calibrated: Calibrated | None,
) -> None:
    waiting, types = dict(planned.rules.weights), planned.types
    advance = counting(progress, model.size)

    def counted(pieces: Iterable[tuple[Tensor, int]]) -> Iterator[np.ndarray]:
        for data, count in pieces:
            yield data.cpu().numpy()
            advance(count)
        model.files.require_unchanged()  # Reading a map whose file was cut short ends the process.

    def write_whole(name: str, qtype: Type, packed: Tensor) -> None:
        write(name, counted([(packed, waiting.pop(name).size)]))

    if calibrated:
        calibrated(write_whole, lambda: advance(0))
    for name, weight in waiting.items():
        importance = options.importance.get(name)
        write(name, counted(_pieces(model, name, weight, types[name], importance, options.device)))


@contextlib.contextmanager
def _writing_parts(partials: Sequence[Path], parts: Sequence[GGUFFile]) -> Iterator[WriteTensor]:
    with contextlib.ExitStack() as stack:
        writers: dict[str, WriteTensor] = {}
        for partial, part in zip(partials, parts, strict=True):
            writers |= dict.fromkeys(part.tensors, stack.enter_context(writing(partial, part)))
        yield lambda name, pieces: writers[name](name, pieces)


def write_plan(
    model: Model,
    planned: Plan,
    path: str,
    options: Options,
    progress: Progress = no_progress,
    calibrated: Calibrated | None = None,
    may_replace: MayReplace | None = None,
    before_naming: Callable[[dict[str, Path]], None] | None = None,
) -> Written:
    """Write a planned file on a device that is known to work. It appears whole or not at all.

    `before_naming` is given each part's path with its finished and checked temporary file.
    """
    parts = split_file(planned.file, path, options.split_max_size)
    paths, nbytes = [part.path for part in parts], sum(map(planned_size, parts))
    keep_freed_memory()
    with contextlib.ExitStack() as stack:
        partials = [
            stack.enter_context(new_file(each, nbytes, model.files, options.force, may_replace))
            for each in paths
        ]
        with _writing_parts(partials, parts) as write, torch.inference_mode():
            written = read_back.check_header(model.path, partials)
            _write_weights(model, planned, options, write, progress, calibrated)
        read_back.check_weights(model.path, written)
        nbytes = sum(partial.stat().st_size for partial in partials)
        if before_naming:
            before_naming(dict(zip(paths, partials, strict=True)))
    return Written(planned, paths, nbytes)


def plan_projector(model: Model) -> tuple[Model, Plan]:
    """Return an encoder's vision tower as a model, and the plan of its mmproj file."""
    assert model.projector
    tower = model.projector.described_as(description(model.metadata)).also_from(model.files)
    mix = projector.float_mix_of(tower)
    types = projector.converters_types(tower, mix)
    return tower, plan_with_types(tower, rules_for(tower), mix, types, Options())


def quantize(
    model: Model, path: str, options: Options, progress: Progress = no_progress
) -> Written:
    """Write `model` to `path`.

    >>> quantize(open_model("t5-base"), "t5-base.gguf", Options("Q6_K")).paths
    ['t5-base.gguf']
    """
    batch = calibration.calibration_batch(model, options.prompts) if options.prompts else None
    measuring = 0.0 if options.size is None else 0.1
    planned = plan(model, options, part_of(progress, 0, measuring))
    types = planned.types
    device = working_device(options.device, set(types.values()), options.is_calibrated)
    warn(model, warnings_for(model, planned, options))

    def calibrated(write: Callable[[str, Type, Tensor], None], tick: Tick) -> None:
        if batch is not None:
            wanted = {name: [types[name]] for name in calibration.calibrated_names(model, types)}
            calibration.quantize_linears(model, batch, wanted, device, write, tick)

    writing_progress = part_of(progress, measuring, 1 - measuring)
    options = replace(options, device=device)
    return write_plan(model, planned, path, options, writing_progress, calibrated)
