"""The error of an encoder's conditioning, as each of ComfyUI's diffusion models reads it."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import GGUFError
from ..families.readings import BARE, LAST, Reading
from ..hf.batches import Batch, by_length
from ..quant.matmuls import EXACT, INT8
from . import running
from .model import CPU, Model

# With padding. Each batch reads all the weights once.
_BATCH_TOKENS = 4096
# A reading that pads takes only so many of the prompts, since each is ten times the work.
PADDED_PROMPTS = 8


@dataclass
class Conditioning:
    """The relative error of an encoder's states: its mean, and that of each prompt.

    model: the diffusion model that reads them so. It is empty for the bare last hidden states.
    """

    error: float
    prompts: list[str]
    errors: list[float]
    model: str = ""


class ReadBatch(NamedTuple):
    """Some prompts as one `Reading` gives them to the encoder.

    attended: the tokens that others attend to.
    read: those whose states the diffusion model gets.
    """

    numbers: list[int]
    batch: Batch
    attended: Tensor
    read: Tensor


def _block_count(model: Model) -> int:
    return sum(key.endswith(("q_proj.weight", "SelfAttention.q.weight")) for key in model.weights)


def can_measure(model: Model) -> bool:
    """Tell whether the model runs here, which also takes a tokenizer and a RoPE that is applied."""
    if not model.family or not running.can_run(model):
        return False
    try:
        running.tokenize(model, running.built_in_prompts("comparison"))
        model.family.hf_config.from_gguf(
            model.hparams, {k: w.shape for k, w in model.weights.items()}
        )
    except GGUFError:
        return False
    return True


def readings_of(model: Model) -> list[Reading]:
    """Return the bare reading, and that of each diffusion model that takes this encoder."""
    assert model.family
    rows, width = model.weights[running.embedding_key_of(model)].shape
    return [
        reading
        for reading in (BARE, *model.family.readings)
        if reading.width in (None, width)
        and reading.pad_token < rows
        and max(reading.layers or [0]) <= _block_count(model)
    ]


def read_batches(
    model: Model, prompts: Sequence[str], reading: Reading, tokens: int
) -> Iterator[ReadBatch]:
    """Yield the prompts in batches of at most `tokens`, or of one prompt."""
    before, _, after = reading.template.partition("{}")
    all_ids = running.tokenize(model, [before + prompt + after for prompt in prompts])
    dropped = len(running.tokenize(model, [before])[0]) if reading.drops_the_start else 0
    padded = [ids + [reading.pad_token] * (reading.padded_to - len(ids)) for ids in all_ids]
    for numbers in by_length(list(map(len, padded)), tokens):
        batch = Batch.of([padded[number] for number in numbers])
        places = torch.arange(batch.ids.shape[1])
        unpadded = places < torch.tensor([[len(all_ids[number])] for number in numbers])
        attended = unpadded if reading.masks_padding else batch.mask
        yield ReadBatch(numbers, batch, attended, batch.mask & (places >= dropped))


def scales_of(states: Tensor, reading: Reading) -> Tensor | float:
    """Return what the original's states are divided by before they are compared.

    Before the final norm a prompt's first token is so large that it would hide the others' errors.
    """
    if reading.layers == (LAST,):
        return 1.0
    return states.detach().norm(dim=-1, keepdim=True).clamp(min=1e-20)


@torch.inference_mode()
def conditioning_error(
    a: Model,
    b: Model,
    prompts: Sequence[str],
    device: torch.device = CPU,
    matmul: str = EXACT,
    reading: Reading = BARE,
) -> Conditioning:
    """Measure B's states against A's. Both get the tokens of A's tokenizer.

    `matmul` is B's. A always runs exactly.
    """
    linears = (None, running.int8_linear(b, device) if matmul == INT8 else None)
    prompts = list(prompts[:PADDED_PROMPTS] if reading.padded_to else prompts)
    errors = [0.0] * len(prompts)
    layer_count = len(reading.layers) if reading.layers else _block_count(a)
    tokens = _BATCH_TOKENS // max(1, layer_count // 3)  # Each layer's states are kept.
    for numbers, batch, attended, read in read_batches(a, prompts, reading, tokens):
        states = (
            running.states_of(
                *running.network_for(m, batch, device, linear), attended, reading.layers
            )
            for m, linear in zip((a, b), linears, strict=True)
        )
        sums, read = torch.zeros(2, len(numbers), device=device), read.to(device)
        for x, y in zip(*states, strict=True):
            x, y = x.masked_fill(~read[..., None], 0), y.masked_fill(~read[..., None], 0)
            a.require_finite("that the encoder gives", x)
            b.require_finite("that the encoder gives", y)
            scales = scales_of(x, reading)
            sums += torch.stack([(each / scales).square().sum((1, 2)) for each in (y - x, x)])
        for number, error in zip(numbers, (sums[0] / sums[1]).sqrt().tolist(), strict=True):
            errors[number] = error
    return Conditioning(statistics.fmean(errors), prompts, errors, reading.model)
