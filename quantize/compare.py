"""Measures how far one version of a model is from another."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from gguf import GGMLQuantizationType as Type

from ..container.types import NewerType
from ..container.writer import stored_bytes
from ..errors import GGUFError, some
from ..families.detect import FileKind
from ..quant.matmuls import EXACT, INT8
from ..storage.safetensors_stream import DTYPES
from ..weights.text_encoder import ROPE_FREQS
from . import running
from .conditioning import Conditioning, conditioning_error, readings_of
from .model import CPU, Model, Weight
from .progress import Progress, counting, no_progress
from .text_encoder import with_comfyui_names

_BLOCK = re.compile(r".*?(blocks?|layers|refiner|blk)\.[0-9]+(?=\.)")


@dataclass
class Layer:
    """A block, or a layer outside the blocks. Each pair is of A and of B.

    error: the norm of B - A over the norm of A, for all its weights together.
    tensors: the same for each of them.
    """

    name: str
    types: tuple[list[str], list[str]]
    nbytes: tuple[int, int]
    error: float
    tensors: dict[str, float]


@dataclass
class Comparison:
    """How far B is from A. `compare --json` prints these fields.

    weight_error: the mean of the tensors' errors, each counted by its number of weights.
    notes: what was not compared.
    in_models: the conditioning as each diffusion model reads it, where that is another way.
    """

    paths: tuple[str, str]
    nbytes: tuple[int, int]
    weight_error: float
    layers: list[Layer]
    conditioning: Conditioning | None = None
    notes: list[str] = field(default_factory=list)
    in_models: list[Conditioning] = field(default_factory=list)


def _nbytes(weight: Weight) -> int:
    if weight.type_name in DTYPES:
        return weight.size * DTYPES[weight.type_name].itemsize
    qtype = Type.__members__.get(weight.type_name) or NewerType[weight.type_name]
    return stored_bytes(weight.shape, qtype)


def _squares(
    a: Model, b: Model, key: str, device: torch.device, advance: Callable[[int], None]
) -> tuple[float, float]:
    """Return the sums of the squares of B - A, and of A."""
    first, second = a.weights[key], b.weights[key]
    pairs = zip(first.chunks(device), second.chunks(device), strict=True)
    if first.shape != second.shape:  # Writers merge axes and drop those of size 1.
        pairs = zip(
            [first.values(device).flatten()], [second.values(device).flatten()], strict=True
        )
    difference = total = 0.0
    for x, y in pairs:
        difference += (b.require_finite(key, y) - a.require_finite(key, x)).norm().item() ** 2
        total += x.norm().item() ** 2
        advance(x.numel())
    return difference, total


def _relative(squares: Sequence[tuple[float, float]]) -> float:
    """Return the relative error for these sums. Against all zeros, any difference gives 1."""
    difference, total = map(sum, zip(*squares, strict=True))
    return math.sqrt(difference / total) if total else float(difference > 0)


def _layer_of(key: str) -> str:
    block = _BLOCK.match(key)
    return block[0] if block else key.removesuffix(".weight").removesuffix(".bias")


def _in_number_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(9), name)


def _layer(name: str, a: Model, b: Model, squares: dict[str, tuple[float, float]]) -> Layer:
    def types(model: Model) -> list[str]:
        """List the types of the layer's matrices, or of all its tensors if it has none."""
        weights = [model.weights[key] for key in squares]
        return sorted({w.type_name for w in [w for w in weights if len(w.shape) > 1] or weights})

    def nbytes(model: Model) -> int:
        return sum(_nbytes(model.weights[key]) for key in squares)

    errors = {key: _relative([each]) for key, each in squares.items()}
    error = _relative(list(squares.values()))
    return Layer(name, (types(a), types(b)), (nbytes(a), nbytes(b)), error, errors)


def _completed(model: Model, other: Model) -> Model:
    """Give a model that has only weights the config and the tokenizer of the other."""
    if model.kind != FileKind.ENCODER or running.can_run(model):
        return model
    weights = with_comfyui_names(model.weights)
    needed = other.weights.keys() - {ROPE_FREQS, "lm_head.weight"}
    if model.family or not running.can_run(other) or not needed <= weights.keys():
        return replace(model, weights=weights)
    weights = {
        key: weights.get(key, theirs)
        for key, theirs in other.weights.items()
        if key in weights or key == ROPE_FREQS
    }
    return replace(model, metadata=other.metadata, family=other.family, weights=weights)


def _common_keys(a: Model, b: Model) -> list[str]:
    common = a.weights.keys() & b.weights.keys()
    unlike = [key for key in common if a.weights[key].size != b.weights[key].size]
    # An embedding may have more rows in one of them, for tokens that were added or are never used.
    unlike = sorted(key for key in unlike if key not in (*running.EMBEDDING_KEYS, "lm_head.weight"))
    if unlike or len(common) < min(len(a.weights), len(b.weights)) / 2:
        why = f"the shapes of {some(unlike)} differ" if unlike else "few tensors have the same name"
        found = f"it is not a version of {os.path.basename(a.path)}: {why}"
        raise GGUFError(b.path, found, "Compare two files of one model, both with ComfyUI's names.")
    return sorted((k for k in common if not a.weights[k].holds_integers), key=_in_number_order)


def _with_equal_embeddings(a: Model, b: Model) -> Model:
    keys = _common_keys(a, b)
    rows = {k: b.weights[k].shape[0] for k in keys if a.weights[k].size > b.weights[k].size}
    return replace(a, weights=a.weights | {k: a.weights[k].first_rows(n) for k, n in rows.items()})


def compare_weights(a: Model, b: Model, device: torch.device, progress: Progress) -> Comparison:
    """Measure the errors of B's weights, taking A as the original."""
    keys = _common_keys(a, b)
    a, b = _with_equal_embeddings(a, b), _with_equal_embeddings(b, a)
    total = sum(a.weights[key].size for key in keys)
    advance = counting(progress, total)
    by_layer: dict[str, dict[str, tuple[float, float]]] = {}
    for key in keys:
        by_layer.setdefault(_layer_of(key), {})[key] = _squares(a, b, key, device, advance)
    layers = [_layer(name, a, b, squares) for name, squares in by_layer.items()]
    errors = {key: error for layer in layers for key, error in layer.tensors.items()}
    result = Comparison(
        (a.path, b.path),
        (a.files.nbytes, b.files.nbytes),
        sum(errors[key] * a.weights[key].size for key in keys) / max(total, 1),
        layers,
    )
    for label, one, other in (("A", a, b), ("B", b, a)):
        if only := sorted(one.weights.keys() - other.weights.keys()):
            result.notes.append(f"Only {label} has {some(only)}.")
    return result


def compare(
    a: Model,
    b: Model,
    prompts: Sequence[str],
    device: torch.device = CPU,
    progress: Progress = no_progress,
    matmul: str = EXACT,
) -> Comparison:
    """Measure the errors of B's weights and conditioning, taking A as the original."""
    a, b = _completed(a, b), _completed(b, a)
    result = compare_weights(a, b, device, progress)
    a, b = _with_equal_embeddings(a, b), _with_equal_embeddings(b, a)
    if running.can_run(a) and running.can_run(b):
        result.conditioning, *result.in_models = (
            conditioning_error(a, b, prompts, device, matmul, reading) for reading in readings_of(a)
        )
        if matmul == INT8:
            result.notes.append("B ran with --matmul int8, and A exactly.")
        if running.tokenize(a, prompts) != running.tokenize(b, prompts):
            result.notes.append("B's tokenizer gives other tokens than A's. Both were given A's.")
    elif a.kind == FileKind.ENCODER:
        result.notes.append(
            "Conditioning was not compared. That needs a family that `encode` runs, and its config "
            "and tokenizer: a llama.cpp file or a Hugging Face folder as A, B or --like."
        )
    if matmul == INT8 and result.conditioning is None:
        result.notes.append("--matmul changes only conditioning, and so nothing here.")
    return result
