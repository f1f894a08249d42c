"""Shares out the bytes of `--size`, tensor by tensor, to where they take away the most error.

A tensor's cost in a type is its squared relative error, as measured on some of its rows, times its
sensitivity. The named mix that fits is the start, and the result never costs more.
"""

from __future__ import annotations

import functools
import heapq
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as Type

from ...quant import dispatch
from ..blocks.packing import QUANTIZERS
from ..blocks.rows import rows_in_whole_blocks
from ..importance import Importance, rounding
from ..model import Model, Weight
from ..progress import Progress, counting
from .rules import QUANTIZED_ROLES, Role, Rules

Types = dict[str, Type]
Costs = dict[str, dict[Type, float]]

_CANDIDATES = (Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0)
_SAMPLE_WEIGHTS, _SAMPLE_ROWS = 1 << 16, 32

# The costs are estimates. So a tensor gives up bits that its named mix has only for a gain this
# many times its loss. Without a sensitivity, each layer's output is taken to matter alike.
_MARGIN, _MARGIN_WITHOUT_SENSITIVITY = 2, 8


def _sample_of(weight: Weight, device: torch.device) -> torch.Tensor:
    """Return rows from all over a weight, in runs that are whole blocks."""
    width = weight.shape[-1]
    run, rows = rows_in_whole_blocks(width), weight.size // width
    run = min(run, rows)
    count = min(-(-max(_SAMPLE_WEIGHTS // width, _SAMPLE_ROWS) // run), rows // run)
    starts = torch.arange(count) * (rows // run) // count * run
    return weight.rows((starts[:, None] + torch.arange(run)).flatten(), device)


@dataclass
class Allotter:
    """What the sharing out knows of one model.

    nbytes: what a tensor of a type adds to the file.
    fixed: the tensors whose type the user has chosen.
    """

    model: Model
    rules: Rules
    nbytes: Callable[[str, Type], int]
    fixed: Mapping[str, Type]
    importance: Mapping[str, Importance]
    sensitivity: Mapping[str, float]
    device: torch.device

    def _errors(self, name: str) -> dict[Type, float]:
        """Measure a tensor's squared relative error in each type that it may get."""
        rows, importance = (
            _sample_of(self.rules.weights[name], self.device),
            self.importance.get(name),
        )
        alike = Importance(torch.ones(rows.shape[1]))
        inputs = importance or alike
        # A sensitivity has already accounted for how the weight lines up with its inputs.
        whole = (alike if name in self.sensitivity else inputs).output_squares(rows) or 1.0
        errors = {}
        for qtype in dict.fromkeys(self.rules.fitted(each, name) for each in _CANDIDATES):
            errors[qtype] = 0.0
            if qtype in QUANTIZERS:
                with self.model.naming_overflow(name, qtype, rows):
                    packed = rounding(qtype, importance, self.device)(rows)
                rounded = dispatch.dequantize(packed, qtype, torch.float32).view(rows.shape)
                errors[qtype] = inputs.output_squares(rounded - rows) / whole
        return errors

    def _costs(self, progress: Progress) -> Costs:
        weights = self.rules.weights
        names = [
            n for n in weights if self.rules.role(n) in QUANTIZED_ROLES and n not in self.fixed
        ]
        names = [name for name in names if not weights[name].holds_integers]
        usual = statistics.fmean(self.sensitivity.values()) if self.sensitivity else 1.0
        advance, costs = counting(progress, len(names)), {}
        for name in names:
            weighing = self.sensitivity.get(name, usual)
            costs[name] = {qtype: weighing * error for qtype, error in self._errors(name).items()}
            advance(1)
        return costs

    def _with_margin(self, name: str, costs: dict[Type, float], named: Type) -> dict[Type, float]:
        """Raise the costs of a tensor's types with fewer bits, or drop them if they are guesses."""
        is_measured = name in self.sensitivity or name in self.importance
        if not is_measured or self.rules.role(name) == Role.EMBEDDING:
            return {qtype: cost for qtype, cost in costs.items() if cost <= costs[named]}
        margin = _MARGIN if name in self.sensitivity else _MARGIN_WITHOUT_SENSITIVITY
        return {
            qtype: cost + (margin - 1) * max(cost - costs[named], 0)
            for qtype, cost in costs.items()
        }

    def _spend(self, start: Types, costs: Costs, limit: int) -> Types:
        """Take one step after another, each the one that fits and gains the most for a byte."""
        types = dict(start)
        left = limit - sum(self.nbytes(name, qtype) for name, qtype in types.items())
        steps: list[tuple[float, str, Type, int]] = []

        def offer(name: str) -> None:
            now, found = types[name], []
            for qtype, cost in costs[name].items():
                more = self.nbytes(name, qtype) - self.nbytes(name, now)
                if cost < costs[name][now] and more <= left:
                    found.append(((cost - costs[name][now]) / max(more, 1), name, qtype, more))
            if found:
                heapq.heappush(steps, min(found))

        for name in costs:
            offer(name)
        while steps:
            _, name, qtype, more = heapq.heappop(steps)
            if more <= left:
                types[name], left = qtype, left - more
            offer(name)
        return types

    def allot(
        self, named: Mapping[str, Types], limit: int, progress: Progress
    ) -> tuple[str, Types]:
        """Return the mix to start from and the types, whose tensors take at most `limit` bytes.

        `named` has the types of the mixes that fit, with the usually best first.
        """
        measured = self._costs(progress)

        def total(costs: Costs, types: Types) -> float:
            return sum(costs[name][types[name]] for name in costs)

        mix = next(iter(named))
        if self.sensitivity:
            mix = min(named, key=lambda each: total(measured, named[each]))
        costs = {n: self._with_margin(n, each, named[mix][n]) for n, each in measured.items()}
        smallest = {
            n: min(each, key=functools.partial(self.nbytes, n)) for n, each in costs.items()
        }
        results = (
            self._spend(start, costs, limit) for start in (named[mix], named[mix] | smallest)
        )
        return mix, min(results, key=functools.partial(total, costs))
