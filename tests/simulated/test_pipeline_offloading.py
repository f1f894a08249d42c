"""`from_gguf`'s model on a second device, in diffusers' ways of moving a pipeline."""

import diffusers.hooks
import pytest
import torch

from lazygguf.hf import from_gguf
from lazygguf.quant.mapped import is_mapped
from lazygguf.quant.tensor import is_quantized, packed_bytes
from support.files import Model, error
from support.pipelines import flux_pipeline, picture
from support.simulated.device import DEVICE


def in_groups(pipeline):
    for part in (pipeline.text_encoder, pipeline.transformer, pipeline.vae):
        part.to(DEVICE)
    diffusers.hooks.apply_group_offloading(
        pipeline.text_encoder_2, DEVICE, offload_type="leaf_level"
    )


MOVES = {
    "to": lambda pipeline: pipeline.to(DEVICE),
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(device=DEVICE),
    "sequential": lambda pipeline: pipeline.enable_sequential_cpu_offload(device=DEVICE),
    "groups": in_groups,
}


@pytest.mark.parametrize("move", MOVES)
def test_the_picture_is_the_same_and_the_weights_stay_packed(
    move, tmp_path, rank, warm_gpu, monkeypatch
):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)  # The device has no cache.
    model, tokenizer = from_gguf(Model.fixture("t5").quantized().write(tmp_path / "t5.gguf"))
    pipeline, layer = flux_pipeline(model, tokenizer), model.encoder.block[0].layer[0]
    expected, seen = picture(pipeline), []
    rank(warm_gpu).launches.clear()
    MOVES[move](pipeline)
    layer.SelfAttention.q.register_forward_hook(lambda _, x, out: seen.append(out.device))
    for _ in range(2):
        assert error(picture(pipeline), expected) < 1e-5
    weight = layer.SelfAttention.q.weight
    assert seen == [DEVICE] * 2 and is_quantized(weight) and warm_gpu.launches
    if move == "model":  # An offloaded weight is back in the map, and takes no RAM.
        assert is_mapped(packed_bytes(weight))


def test_loading_onto_the_device(tmp_path, rank, warm_gpu):
    path = Model.fixture("llama").quantized().write(tmp_path / "llama.gguf")
    rank(warm_gpu)
    (model, tokenizer), (on_the_cpu, _) = from_gguf(path, DEVICE), from_gguf(path)
    ids = tokenizer("a red fox", return_tensors="pt")["input_ids"]
    with torch.no_grad():
        assert error(model(ids.to(DEVICE))[0].cpu(), on_the_cpu(ids)[0]) < 1e-5
