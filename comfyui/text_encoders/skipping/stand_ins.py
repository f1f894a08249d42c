"""Makes an encode cheap enough for a proof, at its full depth and length.

A cheap function stands in for each Linear. So no matrix is read or sent, and neither the file's
quant types nor int8 can blur a comparison.

Layers differ in little but their weights. So of the layers with the same settings and arguments,
only one runs. Each of them adds its result to channels of its own, so that every layer shows in the
output. All run on the first layer's input, because in a chain they would amplify rounding.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from ...attributes import temporary_attributes
from .known_transformers import Transformer

_TORCHS_ATTRIBUTES = frozenset(vars(Module()))

# Gemma 4 has four kinds of layer. A run of T5's holds a bias as large as its attention.
_RUNS_KEPT = 4


def _mixed(out_features: int, number: int, x: Tensor) -> Tensor:
    """Stand in for a Linear: pick each token's channels, in an order that differs with `number`."""
    channels = (torch.arange(out_features, device=x.device) * 7 + 13 * number) % x.shape[-1]
    return x.gather(-1, channels.expand(*x.shape[:-1], -1)).div_(4)


def _idle(out_features: int, x: Tensor) -> Tensor:
    """Stand in for a Linear with zeros, so that its layer passes its input on."""
    return x.new_zeros(*x.shape[:-1], out_features)


@contextlib.contextmanager
def cheap_linears(model: Module, idle: Module | None = None) -> Iterator[None]:
    """Replace each Linear of the model. ComfyUI's quantized ones are not of torch's class."""
    idle_modules = set(idle.modules() if idle else ())
    linears = (each for each in model.modules() if "out_features" in vars(each))
    with contextlib.ExitStack() as stack:
        for number, linear in enumerate(linears):
            forward = functools.partial(_mixed, vars(linear)["out_features"], number)
            if linear in idle_modules:
                forward = functools.partial(_idle, vars(linear)["out_features"])
            stack.enter_context(temporary_attributes(linear, forward=forward))
        yield


def _described(value: Any) -> Any:
    """Return what is equal only for values that a layer treats alike. A tensor counts by its id."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if value is None or isinstance(value, int | float | str | torch.dtype | torch.device):
        return value
    return id(getattr(value, "__code__", value))


def _settings(layer: Module) -> list[Any]:
    """Describe a layer's submodules. On one with a weight, the attributes are the patchers'."""
    settings = []
    for name, module in layer.named_modules():
        own = {} if hasattr(module, "weight") else vars(module)
        attributes = {key: value for key, value in own.items() if key not in _TORCHS_ATTRIBUTES}
        settings.append((name, type(module), _described(attributes)))
    return settings


class _Run(NamedTuple):
    """One real run of a layer. It holds its arguments, so that their ids stay theirs."""

    call: Any
    arguments: inspect.BoundArguments
    states: Tensor
    # What it returned besides the states, if it returned a tuple.
    others: tuple[Any, ...] | None
    is_in_place: bool


class _Layers:
    """What the stand-ins of a transformer's layers share."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.first_input = torch.empty(0)
        self.runs: collections.deque[_Run] = collections.deque(maxlen=_RUNS_KEPT)
        self.sizes: dict[object, Tensor] = {}

    def _size(self, what: object, states: Tensor) -> Tensor:
        """Return the size that these states first had, so that a change of scale still shows."""
        if what not in self.sizes:
            self.sizes[what] = states.norm(dim=-1).mean()
        return self.sizes[what]

    def _run(self, forward: Callable[..., Any], arguments: inspect.BoundArguments) -> _Run:
        (name, _), *others = arguments.arguments.items()
        # What layers hand on, such as T5's bias, is a new tensor each time.
        handed_on = {id(x) for run in self.runs for x in run.others or () if x is not None}
        call = forward, _described({key: ... if id(x) in handed_on else x for key, x in others})
        for run in self.runs:
            if run.call == call:
                return run
        # Sizes are evened out, so that neither the input nor any layer drowns the others.
        size = self._size("input", self.first_input)
        small = self.first_input / size
        given = arguments.arguments[name] = small.clone()
        output = forward(*arguments.args, **arguments.kwargs)
        states, rest = (output[0], output[1:]) if isinstance(output, tuple) else (output, None)
        states = states * (size / self._size(forward, states))
        self.runs.append(_Run(call, arguments, states, rest, not torch.equal(given, small)))
        return self.runs[-1]

    def stand_in(self, number: int, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        arguments = inspect.signature(forward).bind(*args, **options)
        x = next(iter(arguments.arguments.values()))
        if number == 0:
            self.first_input = x.clone()
            self.runs.clear()
        run = self._run(forward, arguments)
        x = x if run.is_in_place else x.clone()
        channels = slice(number % x.shape[-1], None, self.count)
        x[..., channels].add_(run.states[..., channels])
        return x if run.others is None else (x, *run.others)


@contextlib.contextmanager
def cheap_layers(transformer: Transformer) -> Iterator[None]:
    """Replace each layer by a stand-in, which runs the first layer that has its settings."""
    lists = (each for each in transformer.module.children() if isinstance(each, ModuleList))
    layers = transformer.layers or max(lists, key=len)
    settings, forwards = list(map(_settings, layers)), [layer.forward for layer in layers]
    stand_ins = _Layers(len(layers))
    with contextlib.ExitStack() as stack:
        for number, layer in enumerate(layers):
            first_alike = forwards[settings.index(settings[number])]
            forward = functools.partial(stand_ins.stand_in, number, first_alike)
            stack.enter_context(temporary_attributes(layer, forward=forward))
        yield
