"""`lazygguf encode` against transformers on the original weights."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import safetensors.torch
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lazygguf.container import read_gguf
from lazygguf.dequant import is_quantized
from lazygguf.encode import one_file
from lazygguf.families.detect import identify
from lazygguf.hf import model
from lazygguf.loader import gguf_clip_loader
from lazygguf.vocab import load_tokenizer
from support.files import Model, densified, error, sizes
from support.originals import FIXTURES, manifest, original_model
from support.places import from_hub
from support.sources import hugging_face_folder

PROMPT = "a photo of the small red fox on a blue stone in the river, at night"
RUNS = [
    "t5",
    "t5-v1.0",
    "umt5",
    "pile-t5",
    "llama",
    "mistral",
    "qwen2",
    "qwen2-vl",
    "qwen2.5-vl",
    "qwen3",
    "qwen3-vl",
    "gemma",
    "gemma2",
    "gemma3",
]
GEMMA = FIXTURES / "gemma2.gguf"


@pytest.fixture
def encoded(command, tmp_path):
    def run(*arguments):
        assert command("encode", *arguments, "-o", tmp_path / "out.safetensors")[0] == 0
        return {
            key: value.clone() for key, value in load_file(tmp_path / "out.safetensors").items()
        }

    return run


@torch.no_grad()
def reference(original, ids):
    body = getattr(original, "encoder", None) or original.base_model
    return body(input_ids=ids[None], output_hidden_states=True)


@pytest.mark.parametrize("name", RUNS)
def test_hidden_states_match_transformers(name, encoded, tmp_path):
    found = encoded(FIXTURES / f"{name}.gguf", PROMPT)
    expected = reference(original_model(name, tmp_path), found["input_ids.0"])
    assert len(found["input_ids.0"]) > 8  # Past the fixture's sliding window.
    assert error(found["hidden_states.0"], expected.last_hidden_state[0]) < 1e-5


def test_gemma3s_two_kinds_of_attention_from_its_published_config(command, encoded, tmp_path):
    """Google's config leaves out all that has its default, and scales only the global layers."""
    text = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=7, vocab_size=416)
    text |= dict(sliding_window=4, rope_scaling={"rope_type": "linear", "factor": 8.0})
    torch.manual_seed(0)
    original = transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**text)).eval()
    folder = hugging_face_folder("gemma3", tmp_path / "gemma3")
    (folder / "config.json").write_text(
        json.dumps({"text_config": text | {"model_type": "gemma3_text"}})
    )
    weights = {f"language_model.model.{key}": w for key, w in original.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    assert command("quantize", folder, "-o", tmp_path / "m.gguf", "--type", "F32")[0] == 0
    found = encoded(tmp_path / "m.gguf", PROMPT)
    expected = reference(original, found["input_ids.0"])
    assert error(found["hidden_states.0"], expected.last_hidden_state[0]) < 1e-5


@pytest.mark.parametrize("layer", [0, 1, -2])
def test_a_chosen_layer(layer, encoded, tmp_path):
    found = encoded(GEMMA, "--layer", layer, PROMPT)
    expected = reference(original_model("gemma2", tmp_path), found["input_ids.0"])
    assert error(found["hidden_states.0"], expected.hidden_states[layer][0]) < 1e-5


@pytest.mark.parametrize(
    ("blocks", "scalar"), [(26, 16), (42, 16), (46, 32 // 4)], ids=["2B", "9B", "27B"]
)
def test_gemma2s_query_scale(blocks, scalar, encoded, tmp_path):
    path = Model.fixture("gemma2").with_blocks(blocks).quantized().write(tmp_path / "m.gguf")
    config = manifest("gemma2")["config"] | {
        "num_hidden_layers": blocks,
        "layer_types": None,
        "query_pre_attn_scalar": scalar,
    }
    original = transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**config, attn_implementation="eager")
    )
    original.load_state_dict(densified(gguf_clip_loader(path)), strict=False)
    found = encoded(path, PROMPT, "--layer", 2)
    assert (
        error(
            found["hidden_states.0"], reference(original, found["input_ids.0"]).hidden_states[2][0]
        )
        < 1e-5
    )


def test_weights_stay_packed_and_no_layer_is_dequantized_whole(tmp_path, monkeypatch):
    grown = Model.fixture("llama").resized(sizes(256, mlp=512)).set(embedding_length=256)
    path = grown.quantized(gguf.GGMLQuantizationType.Q4_K).quantized().write(tmp_path / "m.gguf")
    loaded = model.load_model(identify(read_gguf(path)), torch.device("cpu"))
    assert all(is_quantized(p) for p in loaded.parameters() if p.ndim == 2)
    monkeypatch.setattr("lazygguf.dequant.GGMLLayout.dequantize", None)
    assert model.hidden_states(loaded, [5, 6, 7]).isfinite().all()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma2", "<bos><start_of_turn>user\na cat<end_of_turn>\n<start_of_turn>model\n"),
        ("qwen2", "<|im_start|>user\na cat<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_chat_wraps_the_prompt(name, text, encoded):
    ids = encoded(FIXTURES / f"{name}.gguf", "--chat", "a cat")["input_ids.0"].tolist()
    tokenizer = load_tokenizer(read_gguf(FIXTURES / f"{name}.gguf"))
    assert tokenizer.decode(ids, special=True) == text
    assert {"<start_of_turn>", "<|im_start|>"} & set(tokenizer.pieces(ids))


@pytest.mark.parametrize(
    "saved",
    [
        "a cat\ncafé 猫\n",
        "a cat\r\ncafé 猫\r\n",
        "\ufeffa cat\ncafé 猫",
        "\n\na cat\n \t\n\r\ncafé 猫\n\n",
        "a cat\rcafé 猫\r",
        "a cat \n café 猫\t\n",
    ],
)
def test_a_prompt_file_as_people_save_it(saved, encoded, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(saved.encode())
    found, expected = (
        encoded(GEMMA, "-f", tmp_path / "prompts.txt"),
        encoded(GEMMA, "a cat", "café 猫"),
    )
    assert found.keys() == expected.keys() and all(
        torch.equal(found[key], expected[key]) for key in found
    )


def test_the_saved_format(encoded, tmp_path):
    assert sorted(encoded(GEMMA, "a", "b")) == [
        "hidden_states.0",
        "hidden_states.1",
        "input_ids.0",
        "input_ids.1",
    ]
    with safe_open(tmp_path / "out.safetensors", "pt") as saved:
        assert saved.metadata() == {
            "lazygguf.encoding": "1",
            "model": "gemma2.gguf",
            "layer": "-1",
            "chat": "false",
            "prompts": json.dumps(["a", "b"]),
        }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([GEMMA], "no prompt"),
        ([GEMMA, "a", "--layer", 4], "no layer 4"),
        ([GEMMA, "a " * 9000], "encode takes 1 to 8192"),
        ([GEMMA, "a", "--device", "nowhere"], "cannot use this device"),
        ([GEMMA, "-f", "utf-16.txt"], "Save it as UTF-8"),
        ([GEMMA, "-f", "absent.txt"], "absent.txt"),
        ([GEMMA, "a", "-o", "model.GGUF"], "would replace"),
        ([GEMMA, "a", "-o", "no/out.safetensors"], "existing folder"),
        ([FIXTURES / "t5.gguf", "a", "--chat"], "no turn markers"),
        ([FIXTURES / "gpt-oss.gguf", "a"], "does not run GPT-OSS"),
        ([FIXTURES / "ministral.gguf", "a"], "'yarn' position scaling"),
    ],
)
def test_refusals(arguments, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "utf-16.txt").write_text("a cat", "utf-16")
    status, _, errors = command("encode", "-o", "out.safetensors", *arguments)
    assert status == 1 and message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["utf-16.txt"]


def test_a_cancel_while_writing_leaves_the_old_file(command, tmp_path, monkeypatch):
    def cancelled(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(one_file, "save_file", cancelled)
    (tmp_path / "out.safetensors").write_bytes(b"old")
    assert command("encode", GEMMA, "a", "-o", tmp_path / "out.safetensors")[0] == 130
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(os.name == "nt", reason="needs links and FIFOs")
def test_a_link_or_a_fifo_is_written_through(command, tmp_path):
    plain, link, fifo = (tmp_path / name for name in ("plain", "link", "fifo"))
    plain.write_bytes(b"old")
    plain.chmod(0o604)
    link.symlink_to("plain")
    assert command("encode", GEMMA, "a", "-o", link)[0] == 0
    assert link.is_symlink() and plain.stat().st_mode & 0o777 == 0o604
    os.mkfifo(fifo)
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(fifo.read_bytes)
        assert command("encode", GEMMA, "a", "-o", fifo)[:2] == (0, "")
    found = safetensors.torch.load(received.result())["hidden_states.0"]
    assert fifo.is_fifo() and torch.equal(found, load_file(plain)["hidden_states.0"])


def test_a_link_to_a_model_is_not_written_through(command, tmp_path):
    (tmp_path / "other.gguf").write_bytes(b"model")
    (tmp_path / "link").symlink_to("other.gguf")
    assert "would replace" in command("encode", GEMMA, "a", "-o", tmp_path / "link")[2]
    assert (tmp_path / "other.gguf").read_bytes() == b"model"


def test_building_a_model_leaves_other_threads_their_weights():
    with model._parameters_on_meta(), ThreadPoolExecutor(1) as other_thread:
        ours, theirs = torch.nn.Linear(2, 2), other_thread.submit(torch.nn.Linear, 2, 2).result()
    assert ours.weight.is_meta and not theirs.weight.is_meta


def test_the_demo(command):
    from_hub("google-t5/t5-base", "config.json", "tokenizer.json", "model.safetensors")
    status, printed, _ = command("demo")
    assert status == 0 and 0.999 < float(printed.split("Similarity:")[1].split()[0]) < 1
