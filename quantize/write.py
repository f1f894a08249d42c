"""Streams a `Model` into a GGUF file."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..container import GGUFFile
from ..container.types import BLOCK_SIZES
from ..container.writer import WriteTensor, plan_file, planned_size, writing
from ..errors import GGUFError, printable
from ..quant.allocator import keep_freed_memory
from ..storage.inputs import InputFiles
from ..storage.new_file import new_file
from ..storage.safetensors_stream import DTYPES
from ..storage.sizes import size_text
from . import calibration, mixes, read_back
from .blocks.packing import QUANTIZERS
from .blocks.rows import quantize_rows
from .devices import working_device
from .imatrix import read_imatrix
from .llama_cpp_weights import stored_weights
from .model import CPU, Model, Weight
from .progress import Progress, counting, no_progress

logger = logging.getLogger("lazygguf")


@dataclass(frozen=True)
class Options:
    """How to quantize.

    type: a key of `mixes.MIXES`.
    size: in its place, the most bytes that the file may have.
    prompts: to calibrate with.
    imatrix: in their place, a file of `llama-imatrix`.
    force: whether a file that exists may be replaced.
    """

    type: str = "Q4_K_M"
    size: int | None = None
    prompts: Sequence[str] = ()
    imatrix: str | None = None
    device: torch.device = CPU
    force: bool = False

    @property
    def has_importance(self) -> bool:
        return bool(self.prompts or self.imatrix)


def plan(
    model: Model, weights: Mapping[str, Weight], mix: str, has_importance: bool = False
) -> GGUFFile:
    """Return the header of the model's file. `weights` are from `stored_weights`."""
    types = mixes.choose_types(mix, model, weights, has_importance)
    metadata = dict(model.metadata)
    metadata["general.file_type"] = mixes.file_type(mix)
    metadata["general.quantization_version"] = GGML_QUANT_VERSION
    # ggml has no tensor without axes.
    tensors = {name: (weight.shape or (1,), types[name]) for name, weight in weights.items()}
    return plan_file(model.path, metadata, tensors)


def _choose_mix(model: Model, weights: Mapping[str, Weight], options: Options) -> str:
    if options.size is None:
        return options.type
    sizes = {
        mix: planned_size(plan(model, weights, mix, options.has_importance))
        for mix in mixes.BY_QUALITY
    }
    if fitting := [mix for mix, size in sizes.items() if size <= options.size]:
        return fitting[0]
    smallest = min(sizes, key=sizes.__getitem__)
    found = f"no type fits in {size_text(options.size)}"
    raise GGUFError(
        model.path, found, f"The smallest is {smallest}, at {size_text(sizes[smallest])}."
    )


def _warnings(model: Model, file: GGUFFile, mix: str) -> Iterator[str]:
    yield from model.notes
    quantized = [w for w in model.weights.values() if w.type_name not in (*DTYPES, "Q8_0")]
    if sum(weight.size for weight in quantized) > model.size / 2:
        names = ", ".join(sorted({weight.type_name for weight in quantized}))
        yield (
            f"it is quantized already ({names}), and no type brings back what that lost. "
            "Start from the original model if you can."
        )
    packed = [info for info in file.tensors.values() if info.qtype in QUANTIZERS]
    unfit = [t for t in packed if t.shape[-1] % BLOCK_SIZES[mixes.MIXES[mix].base][0]]
    if sum(info.nbytes for info in unfit) > sum(info.nbytes for info in packed) / 10:
        yield (
            f"{len(unfit)} tensors have rows that are not whole blocks of 256, "
            "so they get a type with blocks of 32."
        )


def _pieces(
    model: Model,
    name: str,
    weight: Weight,
    qtype: Type,
    importance: Tensor | None,
    device: torch.device,
) -> Iterator[tuple[Tensor, int]]:
    """Yield a tensor's bytes, and with each piece the number of weights in it."""
    if weight.holds_integers:
        yield weight.load().to(CPU, DTYPES[qtype.name]).flatten(), weight.size
        return
    importance = None if importance is None else importance.to(device)
    for rows in weight.chunks(device):
        with model.naming_overflow(name, qtype, rows):
            yield quantize_rows(rows, qtype, importance), rows.numel()


def quantize(model: Model, path: str, options: Options, progress: Progress = no_progress) -> str:
    """Write `model` to `path`, and return the name of its mix.

    >>> quantize(open_model("t5-base"), "t5-base.gguf", Options(size=100_000_000))
    'Q6_K'
    """
    waiting = stored_weights(model)
    mix = _choose_mix(model, waiting, options)
    file = plan(model, waiting, mix, options.has_importance)
    types = {name: Type(info.qtype) for name, info in file.tensors.items()}
    importance = read_imatrix(options.imatrix, waiting) if options.imatrix else {}
    batch = calibration.calibration_batch(model, options.prompts) if options.prompts else None
    device = working_device(options.device, set(types.values()), batch is not None)
    advance = counting(progress, model.size)
    inputs = model.files | InputFiles.named([options.imatrix])
    for warning in _warnings(model, file, mix):
        logger.warning(printable(f"lazygguf: {Path(model.path).name}: {warning}"))

    keep_freed_memory()

    def counted(pieces: Iterable[tuple[Tensor, int]]) -> Iterator[np.ndarray]:
        for data, count in pieces:
            yield data.cpu().numpy()
            advance(count)
        inputs.require_unchanged()  # Reading a map whose file was cut short ends the process.

    def write_weights(write: WriteTensor) -> None:
        def write_whole(name: str, packed: Tensor) -> None:
            write(name, counted([(packed, waiting.pop(name).size)]))

        if batch is not None:
            calibration.quantize_linears(model, batch, types, device, write_whole)
        for name, weight in waiting.items():
            pieces = _pieces(model, name, weight, types[name], importance.get(name), device)
            write(name, counted(pieces))

    with new_file(path, planned_size(file), inputs, options.force) as partial:
        with writing(partial, file) as write, torch.inference_mode():
            written = read_back.check_header(model.path, partial)
            write_weights(write)
        read_back.check_weights(model.path, written)
    return mix
