"""From a model and the options to the header of its file, before any weight is quantized."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION
from gguf import GGMLQuantizationType as Type

from ..container import ORIGINAL_SHAPE_KEY, GGUFFile, split
from ..container.types import BLOCK_SIZES
from ..container.writer import key_bytes, padded, plan_file, planned_size, stored_bytes
from ..errors import GGUFError
from ..families.detect import FileKind
from ..storage.sizes import size_text
from .conditioning import can_measure
from .devices import working_device
from .importance import Importance
from .llama_cpp_weights import stored_weights
from .model import CPU, Model, Weight
from .progress import Progress, no_progress
from .types import mixes
from .types.allotment import Allotter, Types
from .types.llama_cpp_names import LlamaCppRules
from .types.original_names import DiffusionRules, OriginalNameRules, VaeRules
from .types.rules import Role, Rules, TensorType, has_whole_rows
from .types.sensitivity import sensitivities

CALIBRATION_KEY = "quantize.calibration"
# A VAE is dequantized at load, so fewer bits would cost its pictures and save no memory.
VAE_TYPE = "Q8_0"


@dataclass(frozen=True)
class Options:
    """How to quantize.

    type: a key of `mixes.MIXES`.
    size: in its place, the most bytes that the file may have.
    prompts: to calibrate an encoder with.
    importance: in their place, that of the weights, by their names in the file.
    force: whether a file that exists may be replaced.
    split_max_size: the most bytes of tensors in one part of the file.
    """

    type: str = "Q4_K_M"
    size: int | None = None
    prompts: Sequence[str] = ()
    importance: Mapping[str, Importance] = field(default_factory=dict)
    device: torch.device = CPU
    force: bool = False
    tensor_types: Sequence[TensorType] = ()
    split_max_size: int | None = None

    @property
    def is_calibrated(self) -> bool:
        return bool(self.prompts or self.importance)


@dataclass(frozen=True)
class Plan:
    """A file that is yet to be written.

    mix: the named mix that it has, or that `--size` started from.
    changed: the tensors that `--size` or `--tensor-type` gave another type than that mix's.
    """

    mix: str
    file: GGUFFile
    rules: Rules
    changed: frozenset[str] = frozenset()

    @property
    def types(self) -> Types:
        return {name: Type(info.qtype) for name, info in self.file.tensors.items()}

    @property
    def bits(self) -> float:
        """The mean number of bits that a weight takes."""
        count = sum(weight.size for weight in self.rules.weights.values())
        return 8 * sum(info.nbytes for info in self.file.tensors.values()) / max(count, 1)

    @property
    def why_larger(self) -> str | None:
        """What keeps the file more than a bit a weight above its mix's own type, if anything."""
        promised = mixes.bits_of(mixes.MIXES[self.mix].base)
        if self.bits <= promised + 1 or self.changed or mixes.MIXES[self.mix].is_float:
            return None
        excess: Counter[Role] = Counter()
        counts: Counter[Role] = Counter()
        for name, weight in self.rules.weights.items():
            if (more := round(8 * self.file.tensors[name].nbytes - promised * weight.size)) > 0:
                excess[self.rules.role(name)] += more
                counts[self.rules.role(name)] += weight.size
        ((role, _),) = excess.most_common(1)
        share = counts[role] / sum(weight.size for weight in self.rules.weights.values())
        return f"{share:.0%} of its weights are in {role.value}"


def rules_for(model: Model) -> Rules:
    weights = stored_weights(model)
    if model.kind == FileKind.PROJECTOR or "token_embd.weight" in weights:
        return LlamaCppRules(weights)
    if model.kind == FileKind.VAE:
        return VaeRules(weights)
    return OriginalNameRules(weights) if model.kind == FileKind.ENCODER else DiffusionRules(weights)


def _shape_keys(name: str, weight: Weight, qtype: Type) -> dict[str, Any]:
    """Return the key that keeps the shape of a tensor which is stored as rows of one block."""
    if has_whole_rows(qtype, weight):
        return {}
    return {ORIGINAL_SHAPE_KEY + name: np.array(weight.shape, np.int32)}


def _tensor_bytes(weights: Mapping[str, Weight], name: str, qtype: Type) -> int:
    keys = _shape_keys(name, weights[name], qtype).items()
    return padded(stored_bytes(weights[name].shape, qtype)) + sum(key_bytes(*each) for each in keys)


def _calibration_keys(options: Options) -> dict[str, Any]:
    """Return the keys that record a calibration. Its prompts and its file's name are private."""
    if options.prompts:
        return {CALIBRATION_KEY: "prompts"}
    count = {"quantize.imatrix.entries_count": len(options.importance)}
    return {CALIBRATION_KEY: "imatrix", **count} if options.importance else {}


def plan_with_types(model: Model, rules: Rules, mix: str, types: Types, options: Options) -> Plan:
    metadata = dict(model.metadata)
    metadata["general.file_type"] = mixes.file_type(mix)
    metadata["general.quantization_version"] = GGML_QUANT_VERSION
    if any(mixes.bits_of(qtype) < 16 for qtype in types.values()):
        metadata |= _calibration_keys(options)
    tensors = {}
    for name, weight in rules.weights.items():
        keys = _shape_keys(name, weight, types[name])
        metadata |= keys
        block = BLOCK_SIZES[types[name]][0]
        # ggml has no tensor without axes.
        shape = (weight.size // block, block) if keys else weight.shape or (1,)
        tensors[name] = shape, types[name]
    return Plan(mix, plan_file(model.path, metadata, tensors), rules)


def _for_size(
    model: Model, rules: Rules, chosen: Types, options: Options, progress: Progress
) -> tuple[str, Types]:
    assert options.size is not None
    limit = options.size - (split.MOST_PARTS * split.PART_BYTES if options.split_max_size else 0)
    named = {mix: rules.types(mix, options.is_calibrated) | chosen for mix in mixes.BY_QUALITY}
    sizes = {
        mix: planned_size(plan_with_types(model, rules, mix, types, options).file)
        for mix, types in named.items()
    }
    if not (fitting := {mix: types for mix, types in named.items() if sizes[mix] <= limit}):
        smallest = min(sizes, key=sizes.__getitem__)
        remedy = f"The smallest is {smallest}, at {size_text(sizes[smallest])}."
        raise GGUFError(model.path, f"no type fits in {size_text(options.size)}", remedy)
    first = next(iter(fitting))
    if first == mixes.BY_QUALITY[0]:
        return first, fitting[first]
    nbytes = functools.partial(_tensor_bytes, rules.weights)
    header = sizes[first] - sum(nbytes(name, qtype) for name, qtype in fitting[first].items())
    device = working_device(options.device, {t for each in named.values() for t in each.values()})
    sensitivity = sensitivities(model, device) if can_measure(model) else {}
    allotter = Allotter(model, rules, nbytes, chosen, options.importance, sensitivity, device)
    # The header's padding and its entries' lengths change with the tensors that are reshaped.
    slack = 0 if model.family else 32 + 16 * sum(len(w.shape) > 2 for w in rules.weights.values())
    with torch.inference_mode():
        return allotter.allot(fitting, limit - header - slack, progress)


def plan(model: Model, options: Options, progress: Progress = no_progress) -> Plan:
    """Choose each tensor's type. With a `size`, that measures the weights."""
    rules = rules_for(model)
    chosen = rules.chosen_types(options.tensor_types)
    if options.size is None:
        mix, types = options.type, rules.types(options.type, options.is_calibrated) | chosen
    else:
        mix, types = _for_size(model, rules, chosen, options, progress)
    named = rules.types(mix, options.is_calibrated) if chosen or options.size else types
    changed = frozenset(name for name in types if types[name] != named[name])
    return dataclasses.replace(plan_with_types(model, rules, mix, types, options), changed=changed)
