"""ComfyUI's Train LoRA node on a GGUF model, against the same on its dense twin."""

import inspect

import comfy.sd
import pytest
import torch
from comfy_extras.nodes_train import TrainLoraNode
from safetensors.torch import save_file

from lazygguf.nodes import UnetLoaderGGUF
from lazygguf.quant.tensor import is_quantized
from support import marks
from support.diffusion import LATENTS, prompt, run, weights_of
from support.files import Model, error
from support.originals import seeded
from support.twins import patched
from support.versions import comfyui_lacks

SETTINGS = dict(batch_size=1, steps=4, grad_accumulation_steps=1, learning_rate=0.1, rank=4, seed=0)
SETTINGS |= dict(optimizer="SGD", loss_function="MSE", training_dtype="fp32", lora_dtype="fp32")
SETTINGS |= dict(algorithm="LoRA", gradient_checkpointing=True, existing_lora="[None]")
SETTINGS |= dict(bucket_mode=False, bypass_mode=False, offloading=False)
SETTINGS |= dict(quantized_backward=False, checkpoint_depth=1)

# Each with the error that its dtype allows.
CASES = {
    "float32": ({}, 1e-4),
    "bypass": ({"bypass_mode": True}, 1e-4),
    "offloading": ({"bypass_mode": True, "offloading": True}, 1e-4),
    "bfloat16": ({"training_dtype": "bf16", "lora_dtype": "bf16"}, 0.1),
}


def trained(model, name, options):
    """The LoRA, and the loss of each step."""
    known = inspect.signature(TrainLoraNode.execute).parameters
    if absent := options.keys() - known.keys():
        comfyui_lacks(absent)
    inputs = {key: [value] for key, value in (SETTINGS | options).items() if key in known}
    latents = [{"samples": seeded("picture", LATENTS[name]) * 20}]
    torch.manual_seed(0)
    *_, lora, losses, _ = TrainLoraNode.execute([model], latents, [[prompt(name)]], **inputs).result
    return lora, torch.tensor(losses["loss"])


@pytest.mark.parametrize("name", marks.everyday(["flux", "sdxl"], ["sdxl"]))
@pytest.mark.parametrize("case", marks.everyday(CASES, ["float32", "bypass"]))
def test_it_trains_the_lora_of_the_dense_twin(name, case, unets):
    model, (options, limit) = Model.of(weights_of(name), name).quantized(), CASES[case]
    model.write(unets / "m.gguf")
    save_file(model.dense(), unets / "m.safetensors")
    (ours,) = UnetLoaderGGUF().load_unet("m.gguf", matmul="int8")  # Training is exact all the same.
    twin = comfy.sd.load_diffusion_model(str(unets / "m.safetensors"))
    (lora, losses), (expected, its_losses) = (trained(each, name, options) for each in (ours, twin))
    assert lora.keys() == expected.keys() and error(losses, its_losses) < limit
    for part in ("lora_up", "lora_down", "diff"):
        found, wanted = (
            torch.cat([each[key].flatten() for key in lora if part in key])
            for each in (lora, expected)
        )
        assert error(found, wanted) < limit
    (fresh,) = UnetLoaderGGUF().load_unet("m.gguf")
    assert error(run(patched(fresh, lora), name), run(fresh, name)) > 1e-3
    assert any(map(is_quantized, ours.model.parameters()))
