"""Which part of a source `quantize` takes for a diffusion model, and the type of each tensor."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fixtures.llama_cpp import types_in
from lazygguf.container import read_gguf
from lazygguf.loader import gguf_sd_loader
from support.files import densified, error
from support.originals import seeded
from support.sources import as_wan, read_back


@pytest.fixture
def source(tmp_path):
    def save(shapes, dtype=torch.bfloat16, name="model.safetensors", **metadata):
        weights = {key: seeded(key, shape).to(dtype) for key, shape in shapes.items()}
        save_file(weights, tmp_path / name, metadata)
        return tmp_path / name

    return save


def shapes_of(weights):
    return {key: tuple(weight.shape) for key, weight in weights.items()}


WAN = shapes_of(as_wan({"blocks.0.ffn.0.weight": torch.empty(64, 256)}))
ROLES = {
    "blocks.0.attn.q.weight": ((256, 256), "Q4_K"),
    "blocks.0.attn.v.weight": ((256, 256), "Q6_K"),
    "blocks.0.attn.gate.weight": ((256, 256), "Q4_K"),
    "blocks.0.mlp.gate.weight": ((1024, 256), "Q4_K"),
    "blocks.0.odd.weight": ((64, 96), "IQ4_NL"),
    "blocks.0.odder.weight": ((64, 100), "Q4_K"),
    "blocks.0.still_odder.weight": ((40, 100), "IQ4_NL"),
    "blocks.0.oddest.weight": ((63, 100), "BF16"),
    "blocks.0.small.weight": ((4, 256), "F16"),
    "blocks.0.attn.q.bias": ((2048,), "BF16"),
    "blocks.0.modulation": ((1, 6, 256), "F16"),
    "blocks.0.ff.gate.weight": ((8, 256), "F16"),
    "blocks.0.conv.weight": ((32, 32, 3, 3), "BF16"),
    "head.modulation": ((1, 2, 256), "F16"),
    "patch_embedding.weight": ((256, 16, 1, 2, 2), "F16"),
    "time_embedding.0.weight": ((256, 256), "BF16"),
    "final_layer.adaLN_modulation.1.weight": ((256, 256), "BF16"),
}


def test_each_tensor_gets_the_type_of_its_role(source, quantized, caplog):
    shapes = {f"model.diffusion_model.{key}": shape for key, (shape, _) in ROLES.items()}
    shapes |= {"vae.decoder.conv_in.weight": (3,), "v_pred": (0,)}
    config = json.dumps({"transformer": {"heads": 2}})
    path = source(shapes, config=config, **{"modelspec.hash_sha256": "0"})
    for each in (path, quantized(path, name="wide.gguf")):
        written = quantized(each, "Q4_K_M")
        file, weights = read_gguf(written), densified(gguf_sd_loader(written)[0])
        found = {
            name: (weights[name].shape, info.qtype.name) for name, info in file.tensors.items()
        }
        assert found == ROLES | {"v_pred": ((0,), "BF16")}
        for name, (shape, qtype) in ROLES.items():
            original = seeded(f"model.diffusion_model.{name}", shape)
            assert error(weights[name], original) <= (0.1 if "Q" in qtype else 0), name
        keys = [key for key in file.metadata if not key.startswith(("general.", "comfy.gguf."))]
        assert keys == ["config"] and file.metadata["config"] == config
    assert "without vae" in caplog.text


@pytest.mark.parametrize(
    ("value", "mix", "expected"),
    [(1e-9, "Q8_0", "F16"), (1e-9, "BF16", "F32"), (1e6, "Q8_0", "F32"), (0.5, "BF16", "F16")],
)
def test_bf16_becomes_f16_only_where_that_holds_it(value, mix, expected, quantized, tmp_path):
    table = torch.ones(1, 2, 1024).index_fill(2, torch.tensor([0]), value).bfloat16()
    save_file({"head.modulation": table}, tmp_path / "m.safetensors")
    qtype, values = read_back(quantized(tmp_path / "m.safetensors", mix))[1]["head.modulation"]
    assert qtype == expected and error(values, table.float()) < 1e-9


@pytest.mark.parametrize("mix", ["Q8_0", "Q6_K", "Q4_K_M", "Q2_K_S"])
def test_many_convolutions_are_quantized_as_rows_of_blocks(mix, source, quantized):
    """The large one is read in several chunks, whose rows are three wide."""
    convolutions = {"input_blocks.1.0.in_layers.2.weight": (384, 320, 3, 3)}
    spared = {"input_blocks.0.0.weight": (320, 4, 3, 3), "output_blocks.0.0.bias": (8,)}
    path = quantized(source(convolutions | spared), mix)
    keys, tensors = read_back(path)
    ((name, shape),) = convolutions.items()
    assert tuple(keys[f"comfy.gguf.orig_shape.{name}"][0]) == shape
    assert [tensors[key][0] for key in (name, *spared)] == [mix[:4], "BF16", "BF16"]
    limit = {"8": 0.006, "6": 0.02, "4": 0.08, "2": 0.32}[mix[1]]
    assert error(tensors[name][1].view(shape), seeded(name, shape)) < limit


def test_a_large_layer_outside_the_blocks_gets_q6_k(source, quantized):
    outside = {"time_projection.1.weight": (4352, 1024), "head.head.weight": (64, 256)}
    types = types_in(quantized(source(WAN | outside), "Q3_K_M"))
    assert [types[name].name for name in outside] == ["Q6_K", "BF16"]


def test_the_closing_line_says_what_keeps_a_file_large(source, command, tmp_path):
    def line(shapes):
        arguments = source(WAN | shapes), "-o", tmp_path / "m-Q4_K_M.gguf", "--force"
        return command("quantize", *arguments)[1].strip()

    assert line({}).endswith("4.51 bits a weight")
    text = line({"blocks.0.conv.weight": (64, 256, 1)})
    assert "10.25 bits a weight, because 50% of its weights are in layers such as Conv1d" in text


@pytest.mark.parametrize("prefix", ["", "model.", "net.", "transformer.", "pipe.dit.module."])
def test_of_a_checkpoint_only_the_model_is_taken(prefix, source, quantized, caplog):
    others = {"text_encoders.t5.encoder.block.0.layer.0.q.weight": (8, 8), "vae.decoder.bias": (8,)}
    beside = {"conditioner.conditioners.seconds_total.weight": (8,), "cc_projection.bias": (8,)}
    shapes = {prefix + key: shape for key, shape in WAN.items()} | others | beside
    assert read_gguf(quantized(source(shapes))).tensors.keys() == (WAN | beside).keys()
    assert "without text_encoders, vae" in caplog.text


def test_of_two_models_comfyuis_choice_is_taken_or_neither(source, quantized, refusal):
    def under(*prefixes):
        return source({prefix + key: shape for prefix in prefixes for key, shape in WAN.items()})

    name = "blocks.0.ffn.0.weight"
    values = read_back(quantized(under("net_ema.", "net.")))[1][name][1]
    assert torch.equal(values, seeded(f"net.{name}", WAN[name]))
    assert "several diffusion models, under high., low." in refusal(under("high.", "low."))


def test_a_diffusion_model_with_a_language_models_layers(source, quantized):
    """As ACE-Step 1.5 has. Its names stay whole."""
    layers = ("decoder.layers.0.self_attn.q_proj", "encoder.lyric_encoder.embed_tokens")
    shapes = {f"{name}.weight": (64, 64) for name in layers}
    shapes["encoder.lyric_encoder.layers.0.self_attn.q_proj.weight"] = (64, 64)
    shapes["encoder.lyric_encoder.layers.0.input_layernorm.weight"] = (64,)
    wide = quantized(source(shapes), name="wide.gguf")
    for path in (wide, quantized(wide, "Q8_0")):
        assert read_gguf(path).tensors.keys() == shapes.keys()


FLUX_BLOCKS = ["img_in.weight", "double_blocks.0.img_attn.norm.key_norm.scale"]


@pytest.mark.parametrize(
    ("names", "config", "message"),
    [
        (["controlnet_blocks.0.y_rms.weight", "img_in.weight"], None, "ModelPatchLoader"),
        (FLUX_BLOCKS, None, "not named like a text encoder's or a diffusion model's"),
        (["token_embedding.weight", "blocks.0.attn.q.weight"], None, "not named like a text"),
        (
            ["encoder.layer.0.output.dense.weight"],
            {"architectures": ["BertModel"]},
            "convert_hf_to",
        ),
        (["transformer_blocks.0.attn1.to_q.weight"], {"_class_name": "LTX"}, "diffusers' format"),
    ],
)
def test_names_that_comfyui_would_not_detect(names, config, message, source, refusal, tmp_path):
    path = source(dict.fromkeys(names, (8, 8)))
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert message in refusal(path)


def test_prompts_for_a_diffusion_model_point_to_the_node(source, refusal):
    assert "Calibrate Model (GGUF)" in refusal(source(WAN), "--calibrate", "builtin")
