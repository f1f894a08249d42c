"""Files from llama.cpp's converter give back the models that went into it."""

import re

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from fixtures.llama_cpp import QUANTIZED, quantizable_llama
from fixtures.models import MODELS
from lazygguf.container import read_gguf
from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.families import FAMILIES, names, validate
from lazygguf.families.detect import identify
from lazygguf.loader import gguf_clip_loader, gguf_sd_loader
from support import marks
from support.files import Model, assert_same, densified, error, sizes
from support.originals import FIXTURES, comfy_weights, projector_of


def load(model, tmp_path, **options):
    return gguf_clip_loader(
        model.write(tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"), **options
    )


@pytest.mark.parametrize("name", MODELS)
def test_comes_back_weight_for_weight(name):
    found = densified(gguf_clip_loader(FIXTURES / f"{name}.gguf", projector_of(name)))
    tokenizer = identify(read_gguf(FIXTURES / f"{name}.gguf")).family.tokenizer
    if tokenizer:
        del found[tokenizer.key]
    expected = comfy_weights(name)
    # These two went through exp and log, so they come back only nearly.
    for key in [key for key in expected if key.endswith(("A_log", "per_dim_scale"))]:
        torch.testing.assert_close(found.pop(key), expected.pop(key), rtol=1e-6, atol=3e-7)
    assert_same(found, expected)


def test_every_family_and_projector_has_a_fixture():
    files = [identify(read_gguf(path)) for path in FIXTURES.glob("*.gguf")]
    assert {file.family for file in files} == set(FAMILIES)
    projectors = {identify(read_gguf(path)).projector for path in FIXTURES.glob("mmproj/*")}
    assert projectors == {projector for family in FAMILIES for projector in family.projectors}


def test_a_mix_of_types_from_llama_quantize(tmp_path):
    types = {tensor.qtype for tensor in read_gguf(QUANTIZED).tensors.values()}
    assert types >= {Type.Q4_K, Type.Q6_K, Type.Q8_0}
    found = gguf_clip_loader(QUANTIZED)
    assert all(is_quantized(weight) for weight in found.values() if weight.ndim == 2)
    assert_same(found, load(Model.read(QUANTIZED), tmp_path))
    # A weight whose rows were misplaced would be off by more than 100%.
    before = load(quantizable_llama(), tmp_path)
    assert max(error(densified(found)[key], before[key]) for key in before) < 0.08


@pytest.mark.parametrize(
    ("name", "expected"), [("t5", False), ("t5-v1.0", False), ("pile-t5", False), ("umt5", True)]
)
def test_only_umt5_of_the_t5s_brings_a_tokenizer(name, expected):
    assert ("spiece_model" in gguf_clip_loader(FIXTURES / f"{name}.gguf")) == expected


@pytest.mark.parametrize(
    "qtype", marks.everyday([Type.Q8_0, Type.MXFP4], [Type.MXFP4], ids=lambda qtype: qtype.name)
)
@pytest.mark.parametrize("name", MODELS)
def test_packed_weights_stay_packed_and_move_as_dense_ones_do(name, qtype, tmp_path):
    packed = Model.fixture(name).quantized(qtype)
    dense = Model(
        packed.architecture, packed.metadata, {n: t.numpy() for n, t in packed.dense().items()}
    )
    found = load(packed, tmp_path)
    assert_same(found, load(dense, tmp_path))
    matrices = [
        w
        for k, w in found.items()
        if w.ndim > 1 and w.shape[-1] % 32 == 0 and not re.search("visual|bias$", k)
    ]
    assert matrices and all(map(is_quantized, matrices))


def test_qwen35_with_heads_of_half_a_block(tmp_path):
    model = (
        Model.fixture("qwen3.5")
        .resized(
            {
                "attn_qkv": lambda s: (32 + 768, 32),
                "attn_gate": lambda s: (768, 32),
                "ssm_conv1d": lambda s: (32 + 768, 4),
                "ssm_out": lambda s: (32, 768),
            }
        )
        .quantized(Type.Q4_K)
    )
    found = load(model, tmp_path)["model.language_model.layers.0.linear_attn.out_proj.weight"]
    stored = model.dense()["blk.0.ssm_out.weight"].view(32, 3, 2, 128)
    assert is_quantized(found) and torch.equal(
        found.dequantize(), stored.transpose(1, 2).flatten(1)
    )


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3.5", "gemma2", "gpt-oss"])
def test_fused_qkv(name, tmp_path):
    model = Model.fixture(name)
    for key in [key for key in model.tensors if ".attn_q." in key]:
        parts = [model.tensors.pop(key.replace("_q.", f"_{x}.")) for x in "qkv"]
        model.tensors[key.replace("_q.", "_qkv.")] = np.concatenate(parts)
    assert_same(load(model.quantized(), tmp_path), load(Model.fixture(name).quantized(), tmp_path))


def test_nvfp4s_own_scale_is_multiplied_in(tmp_path):
    model = Model.fixture("llama").resized(sizes(64)).set(embedding_length=64).quantized(Type.NVFP4)
    key = "model.layers.0.self_attn.q_proj.weight"
    plain = load(model, tmp_path)[key].dequantize()
    model.tensors |= {
        "blk.0.attn_q.scale": np.float32([0.25]),
        "blk.0.attn_q.input_scale": np.float32([7]),
    }
    scaled = load(model, tmp_path)[key]
    assert is_quantized(scaled) and torch.equal(scaled.dequantize(), plain / 4)


def test_gemmas_norms_lose_their_one_in_float32(tmp_path):
    model = Model.fixture("gemma2")
    model.tensors["output_norm.weight"][:] = 1 + 2**-20
    assert load(model, tmp_path)["model.norm.weight"].tolist() == [2**-20] * 32


def test_gemma3s_table_gets_its_unreachable_rows_back(tmp_path):
    model = Model.fixture("gemma3")
    model.tensors["token_embd.weight"] = np.ones((262_144, 32), np.float32)
    table = load(model.quantized(), tmp_path)["model.embed_tokens.weight"]
    assert is_quantized(table) and table.shape == (262_208, 32)
    assert table.dequantize().round().sum(0).tolist() == [262_144] * 32


def test_mistral_under_either_tag(tmp_path):
    assert {read_gguf(FIXTURES / f"{n}.gguf").architecture for n in ("mistral", "ministral")} == {
        "llama",
        "mistral3",
    }
    cut = Model.fixture("mistral").with_blocks(30).without("output_norm")
    assert "tekken_model" in load(cut, tmp_path)


@pytest.mark.parametrize(
    "name", [*MODELS, *(f"mmproj/{path.stem}" for path in sorted(FIXTURES.glob("mmproj/*")))]
)
def test_no_weight_of_a_block_can_go_unnoticed(name):
    file = read_gguf(FIXTURES / f"{name}.gguf")
    identified, unnoticed = identify(file), set()
    schema = identified.projector or identified.family
    assert validate.missing(schema, file) == []
    for lost in [
        n for n in names.used_tensors(schema, file) if "blk.0." in n and "attn_rel_b" not in n
    ]:
        rest = type(file)(
            file.path, file.metadata, {n: t for n, t in file.tensors.items() if n != lost}
        )
        unnoticed |= set() if validate.missing(schema, rest) else {lost}
    assert unnoticed == set()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (
            "llama",
            lambda m: m.without(r"blk\.1\.attn_q"),
            r"missing the weights blk\.1\.attn_q\.weight",
        ),
        ("llama", lambda m: m.without(r"^blk\.1\."), r"missing the weights blk\.1\."),
        ("llama", lambda m: m.without("token_embd"), "missing the weights token_embd"),
        (
            "qwen2",
            lambda m: m.without(r"attn_k\.bias"),
            r"missing the weights blk\.0\.attn_k\.bias",
        ),
        ("t5", lambda m: m.without("attn_rel_b"), "missing the weights enc.blk.0.attn_rel_b"),
        ("t5", lambda m: m.without(r"blk\.0\.ffn_gate"), "missing the weights enc.blk.0.ffn_gate"),
        ("llama", lambda m: m.without("head_count$"), "head_count is missing"),
        ("llama", lambda m: m.set(attention__head_count=5), "not 5 heads"),
        ("llama", lambda m: m.set(block_count=2**31), "past the limit"),
        (
            "gemma2",
            lambda m: m.resized({"1.ffn_up": lambda s: (64, 32)}),
            r"misshapen: blk\.1\.ffn_up",
        ),
        (
            "gemma2",
            lambda m: m.resized({"0.attn_norm": lambda s: (31,)}),
            r"misshapen: blk\.0\.attn_norm",
        ),
        ("gemma2", lambda m: m.without("tokenizer"), "holds no tokenizer"),
        ("umt5", lambda m: m.without("tokenizer"), "holds no tokenizer"),
        (
            "gemma3",
            lambda m: Model("gemma3", m.metadata | {"tokenizer.ggml.model": "gpt2"}, m.tensors),
            "cannot give a spiece_model",
        ),
        ("llama", lambda m: Model("mamba", {}, m.tensors), "'mamba' is of an unknown family"),
        ("llama", lambda m: Model("llama", m.metadata, {}), "vocabulary without weights"),
        (
            "llama",
            lambda m: Model(
                "llama", m.metadata, m.tensors | {"blk.0.ffn_up_exps.weight": np.ones(2, "f")}
            ),
            "no place in a Llama",
        ),
        ("mmproj/gemma3", lambda m: m, "this is a vision projector"),
    ],
)
def test_refusals(name, edit, message, tmp_path):
    with pytest.raises(GGUFError, match=re.escape("0.gguf: ") + ".*" + message):
        load(edit(Model.fixture(name)), tmp_path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("decoder.conv_in.weight", "is a VAE.*models/vae"),
        ("blk.0.attn_q.weight.lora_a", "is a LoRA.*models/loras"),
        (
            "double_blocks.0.img_attn.qkv.weight",
            r"diffusion model.*models/diffusion_models.*Unet Loader \(GGUF\)",
        ),
    ],
)
def test_other_models_are_sent_to_their_own_nodes(tensor, message, tmp_path):
    with pytest.raises(GGUFError, match=message):
        load(Model.of({tensor: torch.ones(2)}, "pig"), tmp_path)


@pytest.mark.parametrize("tag", [None, "pig", "cow", "llama"])
@pytest.mark.parametrize("prefix", ["model.", "", "text_encoders.llm.model."])
def test_original_names_get_no_inverse_transform(tag, prefix, tmp_path):
    weights = comfy_weights("gemma2") | {"spiece_model": torch.arange(256).to(torch.uint8)}
    stored = {key.replace("model.", prefix): weight.float() for key, weight in weights.items()}
    found = load(Model.of(stored, tag), tmp_path)
    assert_same(found, weights)
    assert found["spiece_model"].dtype == torch.uint8


@pytest.mark.parametrize("key", ["tokenizer_json", "yue2_tokenizer_json"])
def test_a_tokenizer_stored_as_signed_bytes(key, tmp_path):
    data = torch.tensor(list("{é}".encode()), dtype=torch.uint8)
    model = Model.of(comfy_weights("gpt-oss") | {key: data.view(torch.int8)}, "cow")
    assert_same(load(model, tmp_path), comfy_weights("gpt-oss") | {key: data})


def test_ming_images_connector_is_not_taken_for_its_encoder(tmp_path):
    blocks = ("connector.layers.0.self_attn.q_proj", "thinker.layers.0.attention.query_key_value")
    weights = {f"{block}.weight": torch.ones(2, 2) for block in blocks}
    assert_same(load(Model.of(weights, "pig"), tmp_path), weights)


def test_sd_loader_keeps_names_and_gives_all_metadata(tmp_path):
    metadata = {
        "config": "{}",
        "int": 3,
        "float": 0.5,
        "bool": True,
        "list": [1, 2],
        "words": ["a", "é"],
    }
    model = Model(
        "wan",
        dict(metadata),
        {"a.weight": np.ones((2, 1, 3, 2, 32), "f"), "b": np.ones((3, 256), "f")},
    )
    model.metadata["comfy.gguf.orig_shape.b"] = [8, 96]
    weights, extra = gguf_sd_loader(model.quantized().write(tmp_path / "m.gguf"))
    assert {key: extra["metadata"][key] for key in metadata} == metadata
    assert_same(
        weights, {"a.weight": model.dense()["a.weight"], "b": model.dense()["b"].view(8, 96)}
    )
