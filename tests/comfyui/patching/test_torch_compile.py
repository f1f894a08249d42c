"""torch.compile on packed layers, with dense weights as the control."""

import comfy.hooks
import comfy.sd
import pytest
import torch
from comfy.ldm.wan.model import WanModel
from gguf import GGMLQuantizationType as Type
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from lazygguf.nodes import UnetLoaderGGUF
from support import marks
from support.diffusion import BUILD, forward, lora_for, run, stock_model, weights_of
from support.files import Model, error
from support.originals import seeded
from support.twins import Subject

each_backend = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=marks.compilers)]
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    # torch 2.5's Inductor links with -ffast-math, which has the thread flush subnormals.
    torch.set_flush_denormal(False)


@each_backend
def test_one_graph_serves_with_and_without_a_lora(backend, unets):
    flux, x = Subject.of_model("flux", unets, Type.Q4_K), seeded("x", (2, 3, 256))
    ours, stock = (model.model.diffusion_model.double_blocks[0].img_mlp for model in flux.both)
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    flux.check()
    assert error(compiled(x), stock(x)) < 1e-5
    flux.patched(lora_for(weights_of("flux"), 1), 1.0).check()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert error(compiled(x * 2), stock(x * 2)) < 1e-5


@each_backend
def test_a_compiled_model_keeps_its_matmul(backend, unets):
    x, found = seeded("x", (2, 3, 256)), {}
    for matmul in ("exact", "int8"):
        flux = Subject.of_model("flux", unets, Type.Q4_K, "default", "default", False, matmul)
        layer = flux.both[0].model.diffusion_model.double_blocks[0].img_mlp[0]
        found[matmul] = layer(x)
        for function in (
            layer,
            lambda x, layer=layer: functional.linear(x, layer.weight, layer.bias),
        ):
            compiled = torch.compile(function, backend=backend, fullgraph=True)
            assert error(compiled(x), found[matmul]) < 1e-6
    assert 1e-4 < error(found["int8"], found["exact"]) < 0.02


@each_backend
def test_f_linear_on_a_packed_weight_compiles(backend, flux):
    ours, stock = (model.model.diffusion_model.img_in.weight for model in flux.both)
    x = seeded("x", (2, 3, 64))
    compiled = torch.compile(lambda x, w: functional.linear(x, w), backend=backend, fullgraph=True)
    assert error(compiled(x, ours), x @ stock.T) < 1e-5


@each_backend
@pytest.mark.parametrize("product", [functional.linear, lambda x, w: x @ w.T], ids=["linear", "@"])
def test_compiled_code_that_reads_a_weight_follows_its_patches(product, backend, flux):
    ours, stock = (model.model.diffusion_model.img_in for model in flux.both)
    x, lora = seeded("x", (2, 3, 64)), lora_for(weights_of("flux"), 1)
    compiled = torch.compile(lambda x, layer: product(x, layer.weight), backend=backend)
    for subject in (flux, flux.patched(lora, 1.0), flux.patched(lora, -1.0), flux):
        subject.check()
        assert error(compiled(x, ours), x @ stock.weight.T) < 1e-5


def graphs_and_results(patcher, weights):
    """The count of graphs so far and the output, after each change that a user might make."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for block in patcher.model.diffusion_model.blocks:
        block.forward = torch.compile(block.forward, backend=counter)
    everywhere = lora_for(weights, 1)
    one_block = lora_for({k: w for k, w in weights.items() if "blocks.2." in k}, 2, rank=8)
    q = "diffusion_model.blocks.1.self_attn.q"
    lokr = {f"{q}.lokr_w1": seeded("1", (8, 8)), f"{q}.lokr_w2": seeded("2", (16, 16))}
    for lora, strength in [({}, 1), (everywhere, 1), (everywhere, 0.5), (one_block, 1), (lokr, 1)]:
        patched = comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]
        result = run(patched, "wan")
        yield counter.frame_count, result
    hooks = comfy.hooks.create_hook_lora(everywhere, -1, 0)
    target = comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model)
    patched.register_all_hook_patches(hooks, target, {}, comfy.hooks.HookGroup())
    patched.patch_hooks(hooks)
    result = forward(patched, "wan")
    yield counter.frame_count, result


@marks.compilers
def test_block_by_block_no_patch_makes_more_graphs_than_with_dense_weights(unets):
    shapes = WanModel(dim=128, ffn_dim=256, num_heads=1, num_layers=4, **BUILD).state_dict()
    weights = {key: seeded(key, tuple(value.shape)) for key, value in shapes.items()}
    model = Model.of(weights, "wan").quantized()
    model.write(unets / "m.gguf")
    dense = list(graphs_and_results(stock_model(model.dense()), weights))
    packed = list(graphs_and_results(UnetLoaderGGUF().load_unet("m.gguf")[0], weights))
    print("\ngraphs, packed and dense:", [[count for count, _ in each] for each in (packed, dense)])
    for (count, result), (dense_count, expected) in zip(packed, dense, strict=True):
        assert 0 < count == packed[0][0] <= dense_count and error(result, expected) < 1e-5
