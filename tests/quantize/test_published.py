"""A file that is made to be published: its metadata, its name, and that it loads."""

import json

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lazygguf.container import limits
from support.files import Model
from support.logs import warnings_in
from support.metadata import CONFIG, OWN, PRIVATE
from support.originals import FIXTURES, seeded
from support.sources import as_wan, comfyui_file, edit_json, read_back

UP = "blocks.0.ffn.0.weight"


@pytest.fixture
def wan(tmp_path):
    def save(metadata=None, **weights):
        path = tmp_path / "wan.safetensors"
        save_file(as_wan({UP: seeded(UP, (64, 256))} | weights), path, metadata)
        return path

    return save


def texts_of(path):
    if path.suffix == ".gguf":
        return {key: value for key, (value, *_) in read_back(path)[0].items()}
    with safe_open(path, "np") as file:
        return file.metadata()


def assert_published(path, expected=OWN):
    assert b"PRIVATE" not in path.read_bytes() and texts_of(path).items() >= expected.items()


@pytest.mark.parametrize(
    "source", ["safetensors model", "gguf model", "safetensors encoder", "llama", "qwen3.5"]
)
def test_only_the_models_own_metadata_is_written(source, wan, quantized, command, tmp_path, caplog):
    expected = OWN | (CONFIG if "model" in source else {})
    if source == "safetensors model":
        path = wan(PRIVATE | expected)
    elif source == "safetensors encoder":
        path = comfyui_file("umt5", tmp_path / "t5.safetensors", "unigram.model")
        save_file({k: w.clone() for k, w in load_file(path).items()}, path, PRIVATE | expected)
    else:
        model = (
            Model.of(as_wan({UP: seeded(UP, (64, 256))}))
            if "model" in source
            else Model.fixture(source)
        )
        model.metadata |= PRIVATE | expected
        path = model.write(tmp_path / "source.gguf")
    written = quantized(path, "Q8_0")
    assert_published(written, expected)
    assert any("own metadata is written, without " in text for text in warnings_in(caplog))
    exported = tmp_path / "exported.safetensors"
    assert command("export", path if path.suffix == ".gguf" else written, "-o", exported)[0] == 0
    assert_published(exported, expected)


def test_a_config_keeps_only_the_models_settings(wan, quantized):
    config = {"transformer": {"heads": 2, "_name_or_path": "D:/PRIVATE"}, "datasets": ["PRIVATE"]}
    path = quantized(wan({"config": json.dumps(config), "is_512": "1"}))
    assert_published(path, {"config": '{"transformer": {"heads": 2}}', "is_512": "1"})
    for text in ('{"process": [{"folder": "PRIVATE"}]}', "folder: PRIVATE"):
        assert "config" not in texts_of(quantized(wan({"config": text})))


def test_like_lends_no_name_and_no_private_key(llama, quantized, tmp_path):
    other = Model.fixture("llama")
    other.metadata |= PRIVATE | OWN
    path = quantized(llama, "Q8_0", "--like", other.write(tmp_path / "other.gguf"))
    assert_published(path, {})
    assert not texts_of(path).keys() & OWN.keys()


def file_type(path):
    return gguf.LlamaFileType(texts_of(path)["general.file_type"]).name.partition("_")[2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model-Q8_0", "Q8_0"),
        ("model.q5_k_s", "Q5_K_S"),
        ("model_Q3_K_L_v2", "Q3_K_L"),
        ("model-q5km (1)", "Q5_K_M"),
        ("model-Q5_K", "Q5_K_M"),
        ("model-IQ4_XS", "IQ4_XS"),
        ("flux-fp8-bf16-Q6_K", "Q6_K"),
        ("t5xxl_fp16", "F16"),
        ("model-BF16", "BF16"),
        ("iraq8_0-seq2seq-f1600", "Q4_K_M"),
    ],
)
def test_the_name_decides_the_type(name, expected, wan, command, tmp_path, caplog):
    (folder := tmp_path / "Q2_K").mkdir()
    assert command("quantize", wan(), "-o", folder / f"{name}.gguf")[0] == 0
    assert file_type(folder / f"{name}.gguf") == expected and warnings_in(caplog) == []


@pytest.mark.parametrize("options", [("--type", "Q8_0"), ("--size", "1GB")])
def test_another_type_than_the_names_is_pointed_out(options, wan, command, tmp_path, caplog):
    assert command("quantize", wan(), "-o", path := tmp_path / "m-Q4_0.gguf", *options)[0] == 0
    assert file_type(path) == "Q8_0" and "named for Q4_0, but has the type Q8_0" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m-UD-Q4_K_XL", "a type that is not written (Q4_K_XL)"),
        ("m-q8", "a type that is not written (Q8)"),
        ("m-Q8_0-to-Q4_0", "several types (Q8_0, Q4_0)"),
        ("m-00002-of-00003", "one part of a split model"),
    ],
)
def test_a_name_that_would_mislead_is_refused(name, message, wan, command, tmp_path):
    status, _, errors = command("quantize", wan(), "-o", tmp_path / f"{name}.gguf")
    assert status == 1 and message in errors and list(tmp_path.glob("*.gguf")) == []


def test_the_name_decides_what_export_writes(command, tmp_path, caplog):
    def dtype_of(name, *options):
        path = tmp_path / f"{name}.safetensors"
        assert (
            command("export", FIXTURES / "released/llama-Q8_0.gguf", "-o", path, *options)[0] == 0
        )
        return load_file(path)["model.layers.0.mlp.up_proj.weight"].dtype

    assert (dtype_of("a-Q8_0"), dtype_of("a_bf16")) == (torch.float16, torch.bfloat16)
    assert dtype_of("a_fp32") == torch.float32 and warnings_in(caplog) == []
    assert dtype_of("a_fp16", "--dtype", "float32") == torch.float32
    assert "named for FP16, but has the type float32" in caplog.text


def test_what_the_reader_would_refuse_is_not_written(wan, refusal, tmp_path):
    unfinished = seeded("large", (1024, 1024))
    unfinished.view(-1)[300_500:800_500] = 0
    assert "as damaged" in refusal(wan(**{UP: unfinished}), "--type", "F32")
    long_name = {"double_blocks." + "x" * limits.NAME_BYTES: torch.ones(2)}
    assert "a tensor name's length" in refusal(wan(**long_name))
    assert "number of dimensions" in refusal(wan(**{"img_in.bias": torch.ones([1] * 9)}))
    incomplete = Model.fixture("qwen3.5").without(r"blk\.1\.ffn_up").write(tmp_path / "m.gguf")
    assert "missing the weights blk.1.ffn_up" in refusal(incomplete)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_file_says_that_it_lacks_an_untied_head(is_tied, llama, quantized, caplog):
    weights = {key: w.clone() for key, w in load_file(llama / "model.safetensors").items()}
    del weights["lm_head.weight"]
    save_file(weights, llama / "model.safetensors")
    edit_json(llama / "config.json", lambda config: config.update(tie_word_embeddings=is_tied))
    for path in (first := quantized(llama, name="first.gguf"), quantized(first, "Q8_0")):
        assert texts_of(path).get("llama.tie_word_embeddings", True) is is_tied
    assert ("cannot generate text" in caplog.text) != is_tied
