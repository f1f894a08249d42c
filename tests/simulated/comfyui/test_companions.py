"""A ControlNet and a VAE on a second device, in each memory mode, against stock on the CPU."""

import pytest

from lazygguf.nodes import LoadControlNetGGUF, LoadVAEGGUF
from lazygguf.quant.tensor import is_quantized
from support import marks
from support.architectures import as_ggml_writes
from support.controlnets import Controlled, controlnet_weights, stock_controlnet
from support.files import Model, error
from support.simulated.device import DEVICE
from support.vaes import round_trip, stock_vae, vae_weights

KINDS = ["unet", "flux-instantx", "sd3.5"]
_references = {}


@pytest.mark.parametrize("kind", marks.everyday(KINDS, ["flux-instantx"]))
def test_a_controlnet(kind, start, controlnets, monkeypatch, warm_gpu):
    model = Model.of(controlnet_weights(kind)).quantized()
    model.write(controlnets / "c.gguf")
    controlled = Controlled(kind, monkeypatch)
    if kind not in _references:
        _references[kind] = controlled.sample(stock_controlnet(model.dense()))
    machine = start()
    controlled.load()
    (control,) = LoadControlNetGGUF().load("c.gguf")
    patcher = machine.fit(control.control_model_wrapped)
    assert patcher.load_device == DEVICE
    assert getattr(patcher, "is_dynamic", bool)() == machine.is_dynamic
    for _ in range(2):  # The second run finds the weights resident, if they stay.
        assert error(controlled.sample(control).cpu(), _references[kind]) < 1e-5
    assert any(map(is_quantized, patcher.model.parameters())) and warm_gpu.launches


def test_a_vae(start, vaes):
    model, dense = as_ggml_writes(vae_weights("wan"))
    model.tensors["decoder.middle.1.proj.weight"] = dense["decoder.middle.1.proj.weight"][
        ..., 0, 0
    ].numpy()
    model.quantized().write(vaes / "v.gguf")
    dense["decoder.middle.1.proj.weight"] = model.dense()["decoder.middle.1.proj.weight"][
        ..., None, None
    ]
    expected = round_trip(stock_vae(dense))
    start()
    (vae,) = LoadVAEGGUF().load("v.gguf")
    assert vae.device == DEVICE and not any(map(is_quantized, vae.first_stage_model.parameters()))
    assert error(round_trip(vae).cpu(), expected) < 1e-5
