"""ComfyUI wants each `cast_bias_weight` ended by an `uncast_bias_weight`.

On a GPU, the second unpins dynamic VRAM and makes the offload stream wait for the product.
"""

import comfy.ops
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.ops import GGMLOps, GGMLTensor
from lazygguf.quant.samples import random_rows


def loaded(layer):
    *rows, width = shape = layer.weight_shape
    data = torch.from_numpy(random_rows(Type.Q8_0, torch.Size(rows).numel(), width))
    layer.load_state_dict({"weight": GGMLTensor.pack(data, Type.Q8_0, shape)})
    return layer


def linear():
    layer = loaded(GGMLOps.Linear(32, 4, bias=False))
    layer.weight_function = [torch.neg]  # Without one, a packed weight on the CPU is not cast.
    layer(torch.ones(1, 32))


def embedding():
    layer = loaded(GGMLOps.Embedding(4, 32))
    layer.weight_function = [torch.neg]  # Without one, the table is not cast at all.
    layer(torch.tensor([1]))


def experts():
    loaded(GGMLOps.MoEExperts(2, 32, 4, bias=False)).expert_linear(torch.ones(1, 32), 1)


@pytest.mark.parametrize("run_layer", [linear, embedding, experts])
def test_each_cast_is_ended_once_with_what_it_gave(run_layer, monkeypatch):
    casts, uncasts, cast = [], [], comfy.ops.cast_bias_weight

    def cast_on_a_stream(layer, *args, **kwargs):
        weight, bias, _ = cast(layer, *args, **kwargs)
        casts.append((layer, weight, bias, (object(), None, None)))
        return casts[-1][1:]

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_on_a_stream)
    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", lambda *args: uncasts.append(args))
    run_layer()
    assert len(casts) == len(uncasts) == 1
    assert all(given is returned for given, returned in zip(casts[0], uncasts[0], strict=True))
