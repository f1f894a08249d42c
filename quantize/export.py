"""Streams a GGUF file's weights into a safetensors file that stock ComfyUI loads."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from ..errors import GGUFError, brief
from ..families.detect import FileKind
from ..families.mmproj import AUTO, NONE
from ..storage.inputs import InputFiles
from ..storage.new_file import new_file
from ..storage.safetensors_stream import DTYPES, bytes_of, plan_safetensors
from .blocks.rows import is_finite
from .diffusion.companions import COMPANIONS
from .model import CPU, Model
from .progress import Progress, counting, no_progress
from .sources import identify_watched, read_companion, read_diffusion_model, read_whole_encoder


def _open(path: str, mmproj: str) -> Model:
    identified, files = identify_watched(path)
    # A projector that was named is an input even if ComfyUI has no use for it.
    files |= InputFiles.named([] if mmproj in (AUTO, NONE) else [mmproj])
    if identified.kind in COMPANIONS:
        return read_companion(identified).also_from(files)
    if identified.kind in (FileKind.DIFFUSION, FileKind.VACE, FileKind.UNKNOWN):
        return read_diffusion_model(identified).also_from(files)
    return read_whole_encoder(identified, mmproj).also_from(files)


def _pieces(model: Model, key: str, type_name: str) -> Iterator[Tensor]:
    weight = model.weights[key]
    if weight.holds_integers:
        yield weight.load()
        return
    for chunk in weight.chunks(CPU):
        values = model.require_finite(key, chunk).to(DTYPES[type_name])
        if not is_finite(values):
            found = f"the tensor {brief(key)} has values too large for {type_name}"
            raise GGUFError(model.path, found, "Give --dtype bfloat16.")
        yield values


def export(
    source: str,
    path: str,
    type_name: str = "F16",
    mmproj: str = AUTO,
    force: bool = False,
    progress: Progress = no_progress,
) -> None:
    """Write a GGUF file's weights as a safetensors file.

    Quantized weights get `type_name`, a key of DTYPES. The others keep their own.
    """
    if not path.lower().endswith(".safetensors"):
        raise GGUFError(path, "the output is a safetensors file", "End its name in .safetensors.")
    model = _open(source, mmproj)
    types = {
        k: w.type_name if w.type_name in DTYPES and w.scale is None else type_name
        for k, w in model.weights.items()
    }
    texts = {
        key: value
        for key, value in model.metadata.items()
        if isinstance(value, str) and key != "general.architecture"
    }
    planned = {key: (weight.shape, DTYPES[types[key]]) for key, weight in model.weights.items()}
    header, order, nbytes = plan_safetensors(planned, {"format": "pt"} | texts)
    advance = counting(progress, model.size)
    with new_file(path, nbytes, model.files, force) as partial, partial.open("wb") as output:
        output.write(header)
        for key in order:
            for values in _pieces(model, key, types[key]):
                output.write(bytes_of(values))
                advance(values.numel())
            model.files.require_unchanged()
