"""Several files in one loader, safetensors among them, and the files that must be refused."""

import enum
import inspect
import json
import os
import re
import shutil

import comfy.sd
import pytest
import torch
from safetensors.torch import save_file

from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import (
    CLIPLoaderGGUF,
    DualCLIPLoaderGGUF,
    QuadrupleCLIPLoaderGGUF,
    TripleCLIPLoaderGGUF,
    UnetLoaderGGUF,
)
from support import marks
from support.damage import DAMAGED
from support.files import Model, densified, error, sizes
from support.originals import FIXTURES, comfy_weights, projector_of
from support.shrunk import (
    CASES,
    PROMPT,
    T5,
    comfy_encoder,
    conditioning,
    deeper,
    fitted,
    override,
    small_clip,
    stand_in_for_llamas_tokenizer,
    stock_clip,
    wide,
)
from support.versions import comfyui_lacks


def everything(clip):
    encoded = clip.encode_from_tokens(fitted(clip.tokenize(PROMPT)), return_dict=True)
    return torch.cat(
        [
            value.flatten()
            for value in encoded.values()
            if torch.is_tensor(value) and value.is_floating_point()
        ]
    )


def in_fp8(weights, style):
    """With the scales of the old and the new convention. Only the new one has them for tables."""
    out = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)} if style == "scaled_fp8" else {}
    tables = "Embedding" in vars(comfy.ops.mixed_precision_ops())
    for key, weight in weights.items():
        layer, is_table = key.removesuffix("weight"), re.search("embed|shared|attention_bias", key)
        if weight.ndim != 2 or (
            is_table and not (tables and style == "comfy_quant" and "embed_tokens" in key)
        ):
            out[key] = weight
            continue
        out[key] = (weight * 16).to(torch.float8_e4m3fn)
        out[layer + ("scale_weight" if style == "scaled_fp8" else "weight_scale")] = torch.tensor(
            1 / 16
        )
        if style == "comfy_quant":
            out[layer + "comfy_quant"] = torch.tensor(
                list(json.dumps({"format": "float8_e4m3fn"}).encode()), dtype=torch.uint8
            )
    return out


@pytest.mark.parametrize("style", ["scaled_fp8", "comfy_quant"])
@pytest.mark.parametrize("name", ["t5-base", "gemma2"])
def test_scaled_fp8_alone_is_what_the_stock_loader_gives(name, style, encoders, monkeypatch):
    case = CASES[name]
    case.shrink_comfyui(monkeypatch)
    weights = densified(gguf_clip_loader(FIXTURES / f"{case.fixture}.gguf"))
    save_file(in_fp8(weights, style), encoders / "m.safetensors")
    rounded = {
        k: v.float() / 16 if v.dtype == torch.float8_e4m3fn else v
        for k, v in in_fp8(weights, style).items()
        if k in weights
    }
    found = conditioning(CLIPLoaderGGUF().load_clip("m.safetensors", case.type)[0])
    assert error(found, conditioning(stock_clip([rounded], case.type))) < 1e-5


@pytest.mark.parametrize("style", ["scaled_fp8", "comfy_quant"])
@marks.matrix
def test_scaled_fp8_beside_a_gguf(style, encoders, monkeypatch):
    case, clip_l = CASES["t5-xxl"], Model.of(small_clip(monkeypatch, 3)).quantized()
    case.shrink_comfyui(monkeypatch)
    t5 = densified(gguf_clip_loader(case.model().write(encoders / "t5.gguf")))
    save_file(in_fp8(t5, style), encoders / "t5.safetensors")
    clip_l.write(encoders / "l.gguf")
    rounded = {
        k: v.float() / 16 if v.dtype == torch.float8_e4m3fn else v
        for k, v in in_fp8(t5, style).items()
        if k in t5
    }
    (ours,) = DualCLIPLoaderGGUF().load_clip("t5.safetensors", "l.gguf", "flux")
    assert error(everything(ours), everything(stock_clip([rounded, clip_l.dense()], "flux"))) < 1e-4


def test_three_and_four_files(encoders, monkeypatch):
    clip_l, clip_g = (
        small_clip(monkeypatch, 3),
        Model.of(small_clip(monkeypatch, 31), "pig").quantized(),
    )
    save_file(
        {key: value.half() for key, value in clip_l.items() if "text_projection" not in key},
        encoders / "l.safetensors",
    )
    clip_g.write(encoders / "g.gguf")
    override(monkeypatch, comfy_encoder("t5.T5"), T5 | dict(num_layers=24, d_model=4096, d_ff=32))
    wide(4096, mlp=32)(Model.fixture("t5")).with_blocks(24).quantized().write(encoders / "t5.gguf")
    CASES["llama"].install(encoders, monkeypatch)
    names = ["l.safetensors", "g.gguf", "t5.gguf", "model.gguf"]
    dense = [
        clip_l,
        clip_g.dense(),
        *(densified(gguf_clip_loader(encoders / name)) for name in names[2:]),
    ]
    for node, count in ((TripleCLIPLoaderGGUF, 3), (QuadrupleCLIPLoaderGGUF, 4)):
        (ours,) = node().load_clip(*names[:count])
        stock = stock_clip(dense[:count], "sd3")
        assert error(conditioning(ours), conditioning(stock)) < 1e-4
        assert ours.patcher.model_size() < stock.patcher.model_size() / 2


def test_sdxl_from_two_ggufs(encoders, monkeypatch):
    models = [Model.of(small_clip(monkeypatch, layers)).quantized() for layers in (3, 31)]
    names = [model.write(encoders / f"{n}.gguf").name for n, model in enumerate(models)]
    (ours,) = DualCLIPLoaderGGUF().load_clip(*names, "sdxl")
    stock = stock_clip([model.dense() for model in models], "stable_diffusion")
    assert error(everything(ours), everything(stock)) < 1e-4
    with pytest.raises(GGUFError, match=r"the type flux does not fit.*needs T5-XXL"):
        DualCLIPLoaderGGUF().load_clip(*names, "flux")


def test_byt5_with_its_original_names_beside_qwen(encoders, monkeypatch):
    case = CASES["qwen2.5-vl"]
    case.install(encoders, monkeypatch)
    override(monkeypatch, comfy_encoder("llama.Qwen25_7BVLI_Config"), {"num_hidden_layers": 4})
    case.model().with_blocks(4).quantized().write(encoders / "model.gguf")
    override(monkeypatch, comfy_encoder("t5.T5"), T5 | dict(num_heads=6, d_kv=64))
    glyph = Model.fixture("t5").resized(
        sizes(queries=384, keys=384) | {"attn_rel_b": lambda s: (32, 6)}
    )
    byt5 = Model.of(
        densified(gguf_clip_loader(glyph.write(encoders / "llama-named.gguf")))
    ).quantized()
    byt5.write(encoders / "byt5.gguf")
    (ours,) = DualCLIPLoaderGGUF().load_clip("model.gguf", "byt5.gguf", "hunyuan_image")
    stock = stock_clip(
        [densified(gguf_clip_loader(encoders / "model.gguf")), byt5.dense()], "hunyuan_image"
    )
    tokens = fitted(ours.tokenize('a sign that says "open"'))
    found, expected = (
        clip.encode_from_tokens(tokens, return_dict=True)["conditioning_byt5small"]
        for clip in (ours, stock)
    )
    assert error(found, expected) < 1e-4


def test_llava_llama3s_larger_vocabulary(encoders, monkeypatch):
    stand_in_for_llamas_tokenizer(monkeypatch)
    clip_l = small_clip(monkeypatch, 3)
    save_file(clip_l, encoders / "l.safetensors")
    fields = {
        key: value
        for key, value in CASES["llama"].configs["llama.Llama2Config"].items()
        if key != "vocab_size"
    }
    override(monkeypatch, comfy_encoder("llama.Llama2Config"), fields | {"num_hidden_layers": 4})
    for rows in (128256, 128320):
        Model.fixture("llama").with_blocks(4).without(r"^output\.").resized(
            {"token_embd": lambda s, n=rows: (n, 32)}
        ).write(encoders / f"{rows}.gguf")
    for clip in (
        DualCLIPLoaderGGUF().load_clip("l.safetensors", "128320.gguf", "hunyuan_video")[0],
        CLIPLoaderGGUF().load_clip("128320.gguf", "hidream")[0],
    ):
        assert len(clip.cond_stage_model.llama.transformer.model.embed_tokens.weight) == 128320
    with pytest.raises(GGUFError, match="needs llava-llama3"):
        DualCLIPLoaderGGUF().load_clip("l.safetensors", "128256.gguf", "hunyuan_video")


def test_ltx_with_its_projection_first(encoders, monkeypatch):
    CASES["gemma3-12b"].install(encoders, monkeypatch, projector=False)
    if not hasattr(comfy_encoder("lt.LTXAVTEModel"), "enable_compat_mode"):
        comfyui_lacks("enable_compat_mode for LTX")
    # Its input is every layer's output. Newer releases take the width from the shrunken config.
    by_config = "projection_in_dim" in inspect.getsource(comfy_encoder("lt.LTXAVTEModel"))
    shape = (3840, (32 if by_config else 3840) * 49)
    weight = torch.zeros(shape, dtype=torch.float8_e4m3fn)
    projection = {"text_embedding_projection.aggregate_embed.weight": weight}
    save_file(projection, encoders / "projection.safetensors")
    (clip,) = DualCLIPLoaderGGUF().load_clip("projection.safetensors", "model.gguf", "ltxv")
    assert clip.cond_stage_model.text_embedding_projection.weight.shape == shape


@pytest.mark.parametrize(
    "name",
    ["MODEL.GGUF", "a model (1) [new].Gguf", "模型/é ü/модель.gguf", "link.gguf", "part.gguf"],
)
def test_names_and_places(name, encoders, monkeypatch, tmp_path):
    case = CASES["gemma2"]
    case.install(encoders, monkeypatch)
    expected = conditioning(CLIPLoaderGGUF().load_clip("model.gguf", case.type)[0])
    (encoders / "model.gguf").unlink()
    model = case.model().quantized()
    if name == "link.gguf":
        (encoders / name).symlink_to(model.write(tmp_path / "blobs/sha256-0123"))
    else:
        model.write(encoders / name, split_max_tensors=12 * (name == "part.gguf"))
    (encoders / "broken.gguf").write_text("<html>")
    (encoders / "dangling.gguf").symlink_to(tmp_path / "nothing")
    encoders.chmod(0o555)
    name = os.path.normpath(name.replace("part", "part-00001-of-00003"))
    assert set(CLIPLoaderGGUF.INPUT_TYPES()["required"]["clip_name"][0]) == {
        name,
        "broken.gguf",
        "dangling.gguf",
    }
    assert CLIPLoaderGGUF.IS_CHANGED(clip_name=name, type=case.type)
    assert torch.equal(conditioning(CLIPLoaderGGUF().load_clip(name, case.type)[0]), expected)
    encoders.chmod(0o755)


@pytest.mark.parametrize("case", DAMAGED)
def test_damage_is_refused_by_both_loaders(case, encoders, unets):
    data, message = DAMAGED[case]
    for folder, load in (
        (encoders, CLIPLoaderGGUF().load_clip),
        (unets, UnetLoaderGGUF().load_unet),
    ):
        (folder / "bad.gguf").write_bytes(data)
        with pytest.raises(GGUFError, match=rf"bad\.gguf: .*{message}"):
            load("bad.gguf")


def original_names(weights):
    return Model.of(weights, "pig")


@pytest.mark.parametrize(
    ("case", "make", "type_name", "message"),
    [
        (
            "gemma2",
            lambda m: m.without(r"1\.attn_q"),
            "lumina2",
            r"missing the weights blk\.1\.attn_q",
        ),
        (
            "gemma2",
            lambda m: m.with_blocks(2),
            "lumina2",
            r"missing the weights model\.layers\.2\..*Gemma2_2B",
        ),
        (
            "gemma2",
            lambda m: m.with_blocks(4),
            "lumina2",
            r"no Gemma 2 model of this size.*no place for model\.layers\.3\.",
        ),
        ("gemma2", wide(64), "lumina2", r"no Gemma 2 model of this size.*\(64,\).*needs \(32,\)"),
        ("gemma2", lambda m: m, "tomorrow", "no type 'tomorrow'"),
        (
            "gemma2",
            lambda m: original_names(comfy_weights("gemma2")),
            "lumina2",
            "holds no tokenizer",
        ),
        (
            "t5-base",
            lambda m: original_names(comfy_weights("t5-v1.0")).without("final_layer"),
            "stable_audio",
            "missing the weights encoder.final_layer_norm",
        ),
        (
            "t5-base",
            lambda m: original_names({"what.weight": torch.ones(2)}),
            "stable_diffusion",
            "uses none of this file's weights",
        ),
        ("t5-xxl", lambda m: m, "wan", "wan needs UMT5"),
        (
            "llama",
            lambda m: Model.fixture("gemma"),
            "hidream",
            "no Gemma model.*would take it for LLAMA3_8",
        ),
        (
            "llama",
            lambda m: wide(5120)(Model.fixture("qwen3")),
            "flux2",
            r"no Qwen3 model of this size \(5120 wide\).*MISTRAL3",
        ),
        (
            "llama",
            lambda m: Model.fixture("mmproj/qwen2.5-vl"),
            "qwen_image",
            "this is a vision projector",
        ),
    ],
)
def test_one_unfitting_file(case, make, type_name, message, encoders, monkeypatch):
    CASES[case].shrink_comfyui(monkeypatch)
    make(CASES[case].model()).write(encoders / "m.gguf")
    with pytest.raises(GGUFError, match=rf"m\.gguf: .*{message}"):
        CLIPLoaderGGUF().load_clip("m.gguf", type_name)


def test_a_comfyui_from_before_a_family_says_so(encoders, monkeypatch):
    older = enum.Enum(
        "TEModel", [name for name in comfy.sd.TEModel.__members__ if not name.startswith("QWEN35")]
    )
    monkeypatch.setattr(comfy.sd, "TEModel", older)
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda weights: None)
    shutil.copy(FIXTURES / "qwen3.5.gguf", encoders)
    with pytest.raises(GGUFError, match=r"too old for Qwen3\.5\. Update ComfyUI"):
        CLIPLoaderGGUF().load_clip("qwen3.5.gguf")


@pytest.mark.parametrize(
    ("second", "type_name", "message"),
    [
        ("vae.safetensors", "ltxv", r"vae\.safetensors: this is a VAE"),
        ("page.safetensors", "flux", r"page\.safetensors: ComfyUI cannot read"),
        ("model.gguf", "sdxl", "the type sdxl does not fit.*Qwen2-VL"),
        ("model.gguf", "kandinsky5", "does not fit.*two files fill the same encoder"),
        ("eyes.gguf", "sdxl", r"eyes\.gguf: this Gemma 3 vision projector does not fit a Qwen2-VL"),
        ("absent.gguf", "sdxl", r"absent\.gguf: there is no such file"),
    ],
)
def test_an_unfitting_pair(second, type_name, message, encoders, monkeypatch):
    CASES["qwen2.5-vl"].shrink_comfyui(monkeypatch)
    deeper(CASES["qwen2.5-vl"].model()).write(encoders / "model.gguf")
    override(monkeypatch, comfy_encoder("llama.Qwen25_7BVLI_Config"), {"num_hidden_layers": 3})
    save_file({"decoder.conv_in.weight": torch.ones(2)}, encoders / "vae.safetensors")
    (encoders / "page.safetensors").write_text("<html>Sign in</html>")
    shutil.copy(projector_of("gemma3"), encoders / "eyes.gguf")
    with pytest.raises(GGUFError, match=message):
        DualCLIPLoaderGGUF().load_clip("model.gguf", second, type_name)
