"""`compare` against transformers and gguf-py, and `export` against the originals."""

import json
import xml.etree.ElementTree as ET

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lazygguf.container import read_gguf
from lazygguf.vocab import load_tokenizer
from support.files import Model, error
from support.originals import FIXTURES, comfy_weights, original_model, projector_of, seeded
from support.sources import comfyui_file, hugging_face_folder

PROMPTS = ["a red fox", "<b>the light & the night</b> of a small river stone in the café", "dog"]


@pytest.fixture
def compared(command, tmp_path):
    def run(a, b, *options):
        (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), "utf-8")
        arguments = ["--json", "--device", "cpu", "--prompts", tmp_path / "prompts.txt", *options]
        status, printed, errors = command("compare", a, b, *arguments)
        assert status == 0, errors
        return json.loads(printed)

    return run


@pytest.mark.parametrize("name", ["t5", "llama", "qwen3", "gemma2", "gemma3"])
def test_the_errors_are_those_of_transformers(name, quantized, compared, command, tmp_path):
    folder = hugging_face_folder(name, tmp_path / "folder")
    path = quantized(folder, "Q4_0")
    command("export", path, "-o", tmp_path / "dense.safetensors", "--dtype", "float32")
    rounded, exact = load_file(tmp_path / "dense.safetensors"), comfy_weights(name)
    rounded.pop("spiece_model", None)
    model = original_model(name, tmp_path)
    model = model if name == "t5" else getattr(model.model, "language_model", model.model)
    all_ids = [torch.tensor([load_tokenizer(read_gguf(path)).encode(p)]) for p in PROMPTS]
    before = [model(ids).last_hidden_state for ids in all_ids]
    model.load_state_dict({k.removeprefix("model."): w for k, w in rounded.items()}, strict=False)
    after = [model(ids).last_hidden_state for ids in all_ids]
    expected = [((y - x).norm() / x.norm()).item() for x, y in zip(before, after, strict=True)]

    found = compared(folder, path)
    assert found["conditioning"]["errors"] == pytest.approx(expected, rel=1e-3)
    assert found["nbytes"] == [(folder / "model.safetensors").stat().st_size, path.stat().st_size]
    errors = {key: e for layer in found["layers"] for key, e in layer["tensors"].items()}
    for key, weight in rounded.items():
        assert errors[key] == pytest.approx(
            float((weight - exact[key]).norm() / exact[key].norm()), abs=1e-6
        )
    assert found["notes"] == []


@pytest.mark.parametrize("name", ["t5", "llama", "gemma3", "qwen3.5"])
def test_a_file_of_only_weights_equals_the_converters(name, compared, tmp_path):
    bare = comfyui_file(name, tmp_path / "encoder.safetensors")
    for pair in ((bare, FIXTURES / f"{name}.gguf"), (FIXTURES / f"{name}.gguf", bare)):
        found = compared(*pair)
        assert found["weight_error"] < 1e-6 and len(found["layers"]) > 3
        if name == "qwen3.5":
            assert "Conditioning was not compared" in found["notes"][-1]
        else:
            assert found["conditioning"]["error"] < 1e-6


def test_diffusion_models(compared, tmp_path):
    weights = {key: seeded(key, (64, 64)) for key in ("img_in.weight", "double_blocks.0.a.weight")}
    save_file(
        {f"model.diffusion_model.{k}": w for k, w in weights.items()}, tmp_path / "a.safetensors"
    )
    model = Model.of(weights, "flux").quantized(gguf.GGMLQuantizationType.Q4_0, "blocks")
    found = compared(tmp_path / "a.safetensors", model.write(tmp_path / "b.gguf"))
    key = "double_blocks.0.a.weight"
    expected = (model.dense()[key] - weights[key]).norm() / weights[key].norm()
    block, outside = found["layers"]
    assert (block["name"], block["types"], block["nbytes"]) == (
        "double_blocks.0",
        [["F32"], ["Q4_0"]],
        [16384, 2304],
    )
    assert block["error"] == pytest.approx(expected) and outside["error"] == 0
    assert found["weight_error"] == pytest.approx(expected / 2)
    assert found["conditioning"] is None and found["notes"] == []


def test_the_text_and_the_chart(llama, quantized, compared, command, tmp_path):
    path, chart = quantized(llama, "Q5_0"), tmp_path / "chart.svg"
    found = compared(llama, path, "--plot", chart)
    texts = [element.text for element in ET.parse(chart).iter() if element.text]
    assert any(text.startswith("<b>the light & the") for text in texts)
    assert f"{found['layers'][2]['error']:.2%} Q5_0" in texts
    assert "--force" in command("compare", llama, path, "--plot", chart)[2]
    printed = command("compare", llama, path)[1]
    assert f"{found['weight_error']:.2%} error" in printed and "the mean of 32 prompts" in printed


def test_different_models_are_refused(command):
    for other in ("t5", "qwen2"):
        status, _, errors = command("compare", FIXTURES / "llama.gguf", FIXTURES / f"{other}.gguf")
        assert status == 1 and "not a version of llama.gguf" in errors


def test_another_tokenizer_is_noted(compared, tmp_path):
    model = Model.fixture("gemma2")
    model.metadata["tokenizer.ggml.add_bos_token"] = False
    found = compared(FIXTURES / "gemma2.gguf", model.write(tmp_path / "b.gguf"))
    assert "other tokens" in found["notes"][0]


@pytest.mark.parametrize("name", ["umt5", "llama", "qwen2.5-vl", "gemma3", "qwen3.5", "gpt-oss"])
def test_export_gives_the_original_back(name, command, tmp_path):
    path = tmp_path / "out.safetensors"
    status, _, errors = command(
        "export", FIXTURES / f"{name}.gguf", "-o", path, "--mmproj", projector_of(name) or "none"
    )
    assert status == 0, errors
    found, expected = load_file(path), comfy_weights(name)
    assert ("spiece_model" in found) == (name in ("umt5", "gemma3"))
    assert found.keys() - {"spiece_model", "tokenizer_json"} == expected.keys() - {
        "encoder.embed_tokens.weight"
    }
    for key in found.keys() & expected.keys():
        torch.testing.assert_close(found[key].float(), expected[key], atol=1e-6, rtol=0, msg=key)


def test_export_of_a_quantized_diffusion_model(command, tmp_path):
    weights = {"img_in.weight": seeded("a", (64, 64)) * 1e6, "img_in.bias": seeded("b", (64,))}
    model = Model.of(weights, "flux").quantized()
    model.metadata["config"] = "{}"
    source, path = model.write(tmp_path / "m.gguf"), tmp_path / "out.safetensors"
    assert "--dtype bfloat16" in command("export", source, "-o", path)[2] and not path.exists()
    assert command("export", source, "-o", path, "--dtype", "bfloat16")[0] == 0
    found = load_file(path)
    assert torch.equal(found["img_in.weight"], model.dense()["img_in.weight"].bfloat16())
    assert torch.equal(found["img_in.bias"], weights["img_in.bias"])
    assert safe_open(path, "pt").metadata() == {"format": "pt", "config": "{}"}
    assert "--force" in command("export", source, "-o", path)[2]


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_int8s_error_is_that_of_what_encode_gives(name, quantized, compared, command, tmp_path):
    path, states = quantized(hugging_face_folder(name, tmp_path / "folder"), "Q8_0"), {}
    for matmul in ("exact", "int8"):
        output = tmp_path / f"{matmul}.safetensors"
        assert command("encode", path, *PROMPTS, "-o", output, "--matmul", matmul)[0] == 0
        with safe_open(output, "pt") as file:
            assert file.metadata().get("matmul", "exact") == matmul
            states[matmul] = [file.get_tensor(f"hidden_states.{n}") for n in range(len(PROMPTS))]
    expected = list(map(error, states["int8"], states["exact"]))
    found = compared(path, path, "--matmul", "int8")
    assert found["weight_error"] == 0 and min(expected) > 1e-4
    assert found["conditioning"]["errors"] == pytest.approx(expected, rel=0.2)
    assert found["notes"] == ["B ran with --matmul int8, and A exactly."]
