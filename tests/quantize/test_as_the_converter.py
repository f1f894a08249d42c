"""Text encoders come out as llama.cpp's converter wrote the fixtures, from every kind of source."""

import json
import shutil

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from fixtures.llama_cpp import QUANTIZED, quantizable_llama
from lazygguf.container import GGUFFile, read_gguf
from lazygguf.families import FAMILIES, names
from lazygguf.loader import gguf_clip_loader, gguf_sd_loader
from lazygguf.quantize.config_sources import ConfigSources
from lazygguf.quantize.sources import open_model
from lazygguf.vocab import load_tokenizer
from support import marks
from support.files import Model, assert_same
from support.originals import (
    FIXTURES,
    comfy_weights,
    for_transformers_4,
    manifest,
    seeded,
    write_original,
)
from support.places import COMFYUI
from support.records import WRITTEN
from support.sources import comfyui_file, edit_json, hugging_face_folder, read_back

NAMING = ("general.name", "general.basename", "general.version", "general.size_label")
TEXT = "Hello, world! A red fox in the café, 2024 猫\n\n<start_of_turn>a  dog"
needs_comfyui = pytest.mark.skipif(COMFYUI is None, reason="needs ComfyUI's folder")


def converters(name):
    """The fixture's keys and tensors, without its name and T5's decoder."""
    keys, tensors = read_back(FIXTURES / f"{name}.gguf")
    unread = (*NAMING, "t5.decoder_")
    keys = {k.replace("t5.", "t5encoder."): v for k, v in keys.items() if not k.startswith(unread)}
    if "t5" in name:
        keys["general.architecture"] = ("t5encoder", *keys["general.architecture"][1:])
        tensors = {k: t for k, t in tensors.items() if not k.startswith(("dec.", "output."))}
    return keys, tensors


def assert_tensors(path, name):
    found, expected = read_back(path)[1], converters(name)[1]
    assert {k: t[0] for k, t in found.items()} == {k: t[0] for k, t in expected.items()}
    for key, (_, values) in expected.items():
        assert torch.equal(found[key][1], values), key


def assert_as_the_converter(path, name):
    assert_tensors(path, name)
    assert read_back(path)[0] == converters(name)[0]


@pytest.mark.parametrize("name", WRITTEN)
def test_from_a_hugging_face_folder(name, quantized, tmp_path):
    assert_as_the_converter(quantized(hugging_face_folder(name, tmp_path / name)), name)


@pytest.mark.parametrize("name", ["llama", "qwen2.5-vl", "qwen3"])
def test_from_a_config_of_transformers_4(name, quantized, tmp_path):
    folder = hugging_face_folder(name, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(for_transformers_4(manifest(name)["config"])))
    assert_as_the_converter(quantized(folder), name)


@pytest.mark.parametrize(
    "name",
    marks.everyday([*WRITTEN, "qwen3-vl", "ministral"], ["t5-v1.0", "llama", "gemma3", "qwen3-vl"]),
)
@pytest.mark.parametrize("like", ["gguf", "folder"])
def test_from_comfyuis_file_with_like(name, like, quantized, refusal, tmp_path):
    source = comfyui_file(name, tmp_path / "encoder.safetensors")
    if like == "gguf":
        assert_as_the_converter(
            quantized(source, "BF16", "--like", FIXTURES / f"{name}.gguf"), name
        )
    elif name in WRITTEN:
        folder = hugging_face_folder(name, tmp_path / name)
        (folder / "model.safetensors").unlink()
        assert_as_the_converter(quantized(source, "BF16", "--like", folder), name)
    else:
        folder = hugging_face_folder(name, tmp_path / name)
        assert "convert_hf_to_gguf.py" in refusal(source, "--like", folder)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.gguf")), ids=lambda path: path.stem)
def test_from_a_gguf_of_any_family(path, quantized):
    found, expected = read_back(quantized(path, "F32")), converters(path.stem)
    for keys in (found[0], expected[0]):
        for key in (*NAMING, "general.file_type"):
            keys.pop(key, None)
    assert found[0] == expected[0] and found[1].keys() == expected[1].keys()
    assert all(torch.equal(found[1][key][1], values) for key, (_, values) in expected[1].items())
    original, narrow = gguf_clip_loader(path, None), gguf_clip_loader(quantized(path, "Q8_0"), None)
    assert original.keys() == narrow.keys()


def test_from_shards_of_a_bare_model_in_a_diffusers_pipeline(quantized, refusal, tmp_path):
    folder = hugging_face_folder("qwen3", tmp_path / "pipeline/text_encoder_2")
    weights = {
        k.removeprefix("model."): w for k, w in load_file(folder / "model.safetensors").items()
    }
    for number in (0, 1):
        shard = dict(list(weights.items())[number::2])
        save_file(shard, folder / f"model-0000{number + 1}-of-00002.safetensors")
    (folder / "model.safetensors").unlink()
    (folder.parent / "tokenizer_2").mkdir()
    for path in folder.glob("tokenizer*"):
        shutil.move(path, folder.parent / "tokenizer_2")
    assert_as_the_converter(quantized(folder), "qwen3")
    assert_as_the_converter(quantized(folder / "model-00002-of-00002.safetensors"), "qwen3")
    assert "text_encoder_2" in refusal(folder.parent)
    (folder / "model-00001-of-00002.safetensors").unlink()
    assert "model-00001-of-00002.safetensors are missing" in refusal(folder)


@pytest.mark.parametrize("name, vocabulary", [("umt5", "unigram.model"), ("gemma3", "gemma.model")])
def test_the_tokenizer_inside_comfyuis_file(name, vocabulary, quantized, tmp_path, caplog):
    folder = tmp_path / "only config"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(manifest(name)["config"]))
    source = comfyui_file(name, tmp_path / "encoder.safetensors", vocabulary)
    path = quantized(source, "BF16", *(["--like", folder] if name == "gemma3" else []))
    assert_tensors(path, name)
    original = sentencepiece.SentencePieceProcessor(str(FIXTURES / "vocabularies" / vocabulary))
    proto = gguf_clip_loader(path, None)["spiece_model"].numpy().tobytes()
    rebuilt = sentencepiece.SentencePieceProcessor(model_proto=proto)
    assert rebuilt.encode(TEXT, add_eos=True) == original.encode(TEXT, add_eos=True)
    assert ("vision tower is left out" in caplog.text) == (name == "gemma3")


def with_embedding(name, key, rows):
    weights = comfy_weights(name)
    return weights | {key: seeded(key, (rows, weights[key].shape[1]))}


@needs_comfyui
def test_t5s_tokenizer_is_taken_from_comfyui(quantized, refusal, tmp_path):
    from tokenizers import Tokenizer

    source = tmp_path / "t5xxl_fp16.safetensors"
    save_file(with_embedding("t5", "shared.weight", 32128), source)
    assert "no tokenizer" in (message := refusal(source)) and "--comfyui" in message
    ours = load_tokenizer(read_gguf(quantized(source, "Q8_0", "--comfyui", COMFYUI)))
    theirs = Tokenizer.from_file(str(COMFYUI / "comfy/text_encoders/t5_tokenizer/tokenizer.json"))
    assert ours.encode(TEXT) == theirs.encode(TEXT).ids


@needs_comfyui
@pytest.mark.parametrize("how", marks.everyday(["opened", "written"], ["opened"], marks.full_size))
def test_a_language_models_config_is_taken_from_comfyui(how, quantized, refusal, tmp_path):
    """Qwen3 0.6B's sizes, in a file whose weights are a hole."""
    import transformers

    if "Qwen3_06BConfig" not in (COMFYUI / "comfy/text_encoders/llama.py").read_text("utf-8"):
        pytest.skip("this ComfyUI has no Qwen3 0.6B")
    config = transformers.Qwen3Config(
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        shapes = {
            f"model.{k}": w.shape for k, w in transformers.Qwen3Model(config).state_dict().items()
        }
    header, end = {}, 0
    for key, shape in shapes.items():
        start, end = end, end + shape.numel()
        header[key] = {"dtype": "F8_E4M3", "shape": list(shape), "data_offsets": [start, end]}
    source, text = tmp_path / "qwen_3_06b.safetensors", json.dumps(header).encode()
    with source.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    assert "no config" in refusal(source)
    if how == "written":
        file = read_gguf(quantized(source, "Q4_0", "--comfyui", COMFYUI))
    else:
        file = GGUFFile("m.gguf", open_model(source, ConfigSources(comfyui=COMFYUI)).metadata, {})
    keys = (
        "attention.head_count",
        "attention.head_count_kv",
        "attention.key_length",
        "rope.freq_base",
    )
    assert [file.metadata[f"qwen3.{key}"] for key in keys] == [16, 8, 128, 1e6]
    folder = COMFYUI / "comfy/text_encoders/qwen25_tokenizer"
    theirs, text = transformers.Qwen2Tokenizer.from_pretrained(folder), f"<|im_start|>{TEXT}<think>"
    assert load_tokenizer(file).encode(text) == theirs.encode(text)
    assert file.metadata["tokenizer.ggml.eos_token_id"] == theirs.eos_token_id
    assert "neither it nor ComfyUI has its config" in refusal(
        comfyui_file("qwen3", tmp_path / "small.safetensors"), "--comfyui", COMFYUI
    )


@pytest.mark.parametrize("marks", ["scaled_fp8", "comfy_quant", "metadata"])
def test_scaled_fp8(marks, quantized, tmp_path):
    weights, expected, note = comfy_weights("llama"), {}, {"format": "float8_e4m3fn"}
    layers = [key.removesuffix(".weight") for key in weights if "proj" in key]
    for layer in layers:
        weight = weights[f"{layer}.weight"]
        scale = weight.abs().max() / 448
        weights[f"{layer}.weight"] = (weight / scale).to(torch.float8_e4m3fn)
        weights[f"{layer}.{'scale_weight' if marks == 'scaled_fp8' else 'weight_scale'}"] = scale
        expected[f"{layer}.weight"] = weights[f"{layer}.weight"].float() * scale
        if marks == "comfy_quant":
            weights[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(note).encode())).byte()
    if marks == "scaled_fp8":
        weights["scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)
    listed = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, note)})}
    save_file(weights, tmp_path / "fp8.safetensors", listed if marks == "metadata" else None)
    path = quantized(tmp_path / "fp8.safetensors", "F32", "--like", FIXTURES / "llama.gguf")
    found = gguf_clip_loader(path)
    assert all(torch.equal(found[key], weight) for key, weight in expected.items())


def test_gemma3s_unused_rows_are_left_as_the_source_has_them(quantized, tmp_path):
    """The loader pads the table for ComfyUI, and llama.cpp wants a row for each token."""
    model = Model.fixture("gemma3").resized({"token_embd": lambda shape: (262_144, shape[1])})
    model.without("scores|token_type").metadata["tokenizer.ggml.tokens"] = ["a"] * 262_144
    path = quantized(model.quantized().write(tmp_path / "wide.gguf"), "F32")
    assert read_gguf(path).tensors["token_embd.weight"].shape == (262_144, 32)
    stored = gguf_sd_loader(path)[0]["token_embd.weight"]
    assert torch.equal(stored, model.dense()["token_embd.weight"])


@pytest.mark.parametrize(
    ("name", "extra"),
    [("llama", None), ("qwen3", "model.layers.1.self_attn.sinks"), ("qwen2", "model.head.weight")],
)
def test_weights_that_no_family_matches_keep_their_names(name, extra, quantized, tmp_path, caplog):
    """The tiny Llama has Llama's keys, but not Llama 3's vocabulary."""
    weights = comfy_weights(name) | ({extra: torch.ones(4)} if extra else {})
    save_file(weights, tmp_path / "encoder.safetensors")
    path = quantized(tmp_path / "encoder.safetensors", "F32")
    assert read_gguf(path).architecture == "comfyui" and "keeps ComfyUI's" in caplog.text
    assert_same(gguf_clip_loader(path), weights)


@needs_comfyui
def test_mt5_is_not_given_t5s_tokenizer(refusal, tmp_path):
    folder = write_original("t5", tmp_path / "mt5")
    edit_json(folder / "config.json", lambda config: config.update(model_type="mt5"))
    assert "nor ComfyUI has its tokenizer" in refusal(folder, "--comfyui", COMFYUI)


def test_q4_k_m_has_the_types_of_llama_quantizes_file(quantized, tmp_path):
    ours = quantized(quantizable_llama().write(tmp_path / "source.gguf"), "Q4_K_M")
    found, expected = (
        {n: t.qtype for n, t in read_gguf(p).tensors.items()} for p in (ours, QUANTIZED)
    )
    assert found == expected


def test_stored_name_inverts_every_table():
    for family in FAMILIES:
        for entry in (*family.names, *family.optional_names):
            name = entry.format(12)
            name = name if names.comfyui_name(family, name) else f"{name}.weight"
            assert names.stored_name(family, names.comfyui_name(family, name)) == name


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda c: c.update(model_type="granite"), "convert_hf_to_gguf.py"),
        (lambda c: c.update(num_hidden_layers=3), "missing the weights blk.2."),
        (lambda c: c.update(hidden_size=64), "misshapen"),
        (lambda c: c.pop("max_position_embeddings"), "'max_position_embeddings' is missing"),
        (lambda c: c["rope_parameters"].update(rope_type="longrope"), "RoPE scaling is 'longrope'"),
    ],
)
def test_a_config_that_does_not_fit(change, message, llama, refusal):
    edit_json(llama / "config.json", change)
    assert message in refusal(llama)


def test_tokenizers_that_cannot_be_written(llama, refusal):
    shutil.copy(FIXTURES / "vocabularies/llama-bpe.json", llama / "tokenizer.json")
    assert "no rules that llama.cpp names" in refusal(llama)
    (llama / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    assert "the tokenizer cannot be used" in refusal(llama)


def test_like_another_model(refusal, tmp_path):
    source = comfyui_file("qwen2", tmp_path / "encoder.safetensors")
    assert "not the model of qwen3.gguf" in refusal(source, "--like", FIXTURES / "qwen3.gguf")
