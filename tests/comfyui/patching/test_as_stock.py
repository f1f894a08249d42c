"""What other packs and odd LoRAs do to a model works on packed weights as on dense ones."""

import comfy.lora
import pytest
import torch

from lazygguf.dequant import is_quantized
from support.diffusion import run
from support.files import error
from support.originals import seeded
from support.twins import Subject

LAYER = "diffusion_model.double_blocks.0.img_attn.proj"
NEW = seeded("new", (256, 256))


def assign(subject, make):
    for model in subject.both:
        weight = model.model.get_submodule(LAYER).weight
        weight.data = make(weight)


@pytest.mark.parametrize(
    "make",
    [
        lambda weight: NEW.clone(),
        lambda weight: NEW.clone().T,
        lambda weight: weight.data * 2,
    ],
    ids=["new", "transposed", "doubled"],
)
def test_assigning_data(make, flux):
    before = flux.check()
    assign(flux, make)
    assert error(assigned := flux.check(), before) > 1e-3
    assert error(flux.patched(flux.lora(1), 1.0).check(), assigned) > 1e-3
    assert torch.equal(flux.check(), assigned)


def test_assigning_data_while_a_lora_is_loaded(flux):
    before, tuned = flux.check(), flux.patched(flux.lora(1), 1.0)
    unassigned = tuned.check()
    assign(tuned, lambda weight: weight.data * 2)
    assert error(tuned.check(), unassigned) > 1e-3
    assert torch.equal(flux.check(), before)


def test_assigning_another_packed_weight_keeps_it_packed(flux):
    before = flux.check()
    for model in flux.both:
        block = model.model.diffusion_model.double_blocks[0]
        block.img_attn.proj.weight.data = block.txt_attn.proj.weight.data
    assert error(flux.check(), before) > 1e-3
    weight = flux.both[0].model.get_submodule(LAYER).weight
    assert is_quantized(weight) and weight.tensor_type.name == "Q8_0"


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside another"])
def test_a_lora_of_rank_zero_adds_nothing(beside, flux):
    base = flux.patched(flux.lora(1), 1.0) if beside else flux
    empty = {
        f"{LAYER}.lora_up.weight": torch.zeros(256, 0),
        f"{LAYER}.lora_down.weight": torch.zeros(0, 256),
    }
    expected = base.check()
    assert torch.equal(base.patched(empty, 1.0).check(), expected)
    assert torch.equal(
        base.patched(empty | {f"{LAYER}.alpha": torch.tensor(1.0)}, 1.0).run(), expected
    )


def test_an_embeddings_lora_of_rank_zero(encoders, monkeypatch):
    t5 = Subject.of_t5(encoders, monkeypatch)
    lora = {k: w[:, :0] if "_up" in k else w[:0] for k, w in t5.lora(1).items() if w.ndim}
    assert torch.equal(t5.patched(lora, 1.0).check(), t5.check())


def test_another_packs_calculate_weight_with_four_parameters(flux, monkeypatch):
    stock = comfy.lora.calculate_weight

    def theirs(patches, weight, key, intermediate_dtype=torch.float32):
        return stock(patches, weight, key, intermediate_dtype)

    monkeypatch.setattr(comfy.lora, "calculate_weight", theirs)
    lokr = {f"{LAYER}.lokr_w1": seeded("w1", (8, 8)), f"{LAYER}.lokr_w2": seeded("w2", (32, 32))}
    assert error(flux.patched(lokr, 1.0).check(), run(flux.both[0], "flux")) > 1e-4
