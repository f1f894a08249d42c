"""Shares out the bytes of `--size`, tensor by tensor, to where they take away the most error.

A tensor's cost in a type is its squared relative error, as measured on some of its rows, times its
sensitivity. The named mix that fits is the start. What that leaves is spent, and tensors trade bits
only where that gains even on a cautious count.
"""

from __future__ import annotations

import functools
import heapq
import statistics
from collections.abc import Callable, Mapping, Sequence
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


def _total(costs: Costs, types: Types) -> float:
    return sum(costs[name][types[name]] for name in costs)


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
    sensitivity: Mapping[str, Sequence[float]]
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

    def _all_errors(self, progress: Progress) -> Costs:
        rules = self.rules
        names = [n for n in rules.weights if rules.role(n) in QUANTIZED_ROLES]
        names = [n for n in names if n not in self.fixed and not rules.weights[n].holds_integers]
        advance, errors = counting(progress, len(names)), {}
        for name in names:
            errors[name] = self._errors(name)
            advance(1)
        return errors

    def _shares(self, name: str) -> Sequence[float]:
        """Return a tensor's sensitivity in each reading. One not measured gets the mean."""
        return self.sensitivity.get(name, [1 / max(len(self.sensitivity), 1)])

    def _cautious(self, name: str, errors: dict[Type, float], named: Type) -> dict[Type, float]:
        """Count a gain over the named mix at its least, and a loss at its most and with a margin.

        A tensor of whose inputs nothing is known has no type with a loss.
        """
        is_known = name in self.sensitivity or name in self.importance
        may_lose = is_known and self.rules.role(name) == Role.BLOCK
        margin = _MARGIN if name in self.sensitivity else _MARGIN_WITHOUT_SENSITIVITY
        shares, costs = self._shares(name), {}
        for qtype, error in errors.items():
            if (change := error - errors[named]) <= 0:
                costs[qtype] = change * min(shares)
            elif may_lose:
                costs[qtype] = change * max(shares) * margin
        return costs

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
        errors = self._all_errors(progress)
        costs = {
            name: {
                qtype: error * statistics.fmean(self._shares(name)) for qtype, error in each.items()
            }
            for name, each in errors.items()
        }
        mix = next(iter(named))
        if self.sensitivity:
            mix = min(named, key=lambda each: _total(costs, named[each]))
        cautious = {name: self._cautious(name, errors[name], named[mix][name]) for name in errors}
        smallest = {n: min(cautious[n], key=functools.partial(self.nbytes, n)) for n in errors}
        traded = self._spend(named[mix] | smallest, cautious, limit)
        raised = self._spend(named[mix], costs, limit)
        gains = all(_total(each, traded) < _total(each, raised) for each in (cautious, costs))
        return mix, traded if gains else raised
