"""Hook LoRAs through ComfyUI's sampler and encoder. The simulated device has the memory modes."""

import comfy.hooks
import comfy.sd
import pytest
import torch

from lazygguf.loader import gguf_sd_loader
from lazygguf.ops import GGMLOps
from support.diffusion import prompt, sample, stock_model, weights_of
from support.files import error
from support.twins import Subject

SCHEDULE = (1.0, 0.0, -0.5)


@pytest.mark.parametrize("over_a_lora", [False, True], ids=["alone", "over a lora"])
def test_scheduled_and_masked_hooks_equal_stock(over_a_lora, subject):
    subject = subject.patched(subject.lora(1), 0.8) if over_a_lora else subject
    before, expected = subject.run(), subject.with_hooks(1, SCHEDULE)
    assert error(subject.with_hooks(0, SCHEDULE), expected) < 1e-5
    assert error(subject.with_hooks(1, (1.0, 0.5, 1.0)), expected) > 1e-3
    assert torch.equal(subject.run(), before)


def test_a_model_hooked_as_a_lora_over_a_lora(flux):
    other = stock_model({key: w.flip(0) for key, w in weights_of("flux").items()})
    weights = comfy.hooks.get_patch_weights_from_model(other)
    results = []
    for model in flux.patched(flux.lora(1), 1.0).both:
        hooks = comfy.hooks.create_hook_model_as_lora(weights, None, 0.5, 0)
        results.append(sample(model, "flux", [prompt("flux", hooks=hooks)]))
    assert error(*results) < 1e-5 and error(sample(model, "flux"), results[0]) > 1e-2


def test_without_our_patcher_hooks_are_refused_and_the_model_stays_usable(flux, unets):
    weights = gguf_sd_loader(unets / "m.gguf")[0]
    plain = comfy.sd.load_diffusion_model_state_dict(weights, {"custom_operations": GGMLOps})
    subject = Subject("flux", (plain, flux.both[1]))
    base = subject.run()
    with pytest.raises(RuntimeError, match="Hook LoRAs need lazygguf's patcher"):
        subject.with_hooks(0, SCHEDULE)
    assert torch.equal(subject.run(), base)
