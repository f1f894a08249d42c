"""What `quantize` does with sizes, prompts, faulty sources and its output."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures.llama_cpp import types_in
from fixtures.vocabularies import WORDS
from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from lazygguf.quantize import importance, write
from lazygguf.quantize.conditioning import conditioning_error
from lazygguf.quantize.planning import Options
from lazygguf.quantize.running import built_in_prompts
from lazygguf.quantize.sources import open_model
from support.ollama import as_ollama
from support.originals import FIXTURES, seeded
from support.sources import as_wan, hugging_face_folder, read_back

UP = "model.layers.1.mlp.up_proj.weight"


def change_weights(folder, changes):
    path = folder / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(path).items()} | changes
    save_file({key: weight for key, weight in weights.items() if weight is not None}, path)


@pytest.mark.parametrize("name", ["t5", "umt5", "llama", "qwen2.5-vl", "qwen3", "gemma2", "gemma3"])
def test_calibration_helps_each_family_at_the_same_size(name, quantized, tmp_path):
    folder = hugging_face_folder(name, tmp_path / name)
    queries = {k: w / 4 for k, w in load_file(folder / "model.safetensors").items() if ".q." in k}
    change_weights(folder, queries)  # T5 leaves scaling them to the weights.
    words = WORDS.split()[:17]
    prompts = [" ".join(words[(n * m + m * m) % 17] for m in range(5 + n % 9)) for n in range(150)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts[:120]))
    plain = quantized(folder, "Q4_K_M", name="plain.gguf")
    calibrated = quantized(folder, "Q4_K_M", "--calibrate", tmp_path / "prompts.txt")
    assert types_in(calibrated) == types_in(plain)
    assert read_back(calibrated)[0].keys() - read_back(plain)[0].keys() == {"quantize.calibration"}
    original = open_model(folder)
    errors = [
        conditioning_error(original, open_model(p), prompts[120:]).error
        for p in (calibrated, plain)
    ]
    assert errors[0] < 0.95 * errors[1]


def test_the_built_in_prompts_are_apart():
    assert not set(built_in_prompts("calibration")) & set(built_in_prompts("comparison"))


def test_few_prompts_and_none(llama, quantized, refusal, tmp_path, caplog):
    path = tmp_path / "prompts.txt"
    path.write_text("\ufeffa fox\r\n", "utf-8")
    quantized(llama, "Q4_0", "--calibrate", path)
    assert "few to calibrate with" in caplog.text
    assert "cannot run" in refusal(FIXTURES / "gpt-oss.gguf", "--calibrate", path)
    path.write_text("\n")
    assert "no prompt" in refusal(llama, "--calibrate", path)


@pytest.mark.parametrize("options", [[], ["--type", "F32"], ["--calibrate", "builtin"]])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_in_the_source(value, options, llama, refusal):
    change_weights(llama, {UP: seeded(UP, (96, 32)).index_fill(0, torch.tensor([95]), value)})
    assert "up" in (message := refusal(llama, *options)) and "holds NaN or infinity" in message


def test_a_type_that_cannot_hold_a_tensor(llama, quantized, refusal):
    change_weights(llama, {UP: seeded(UP, (96, 32)) * 1e9})
    assert "blk.1.ffn_up.weight has values too large for F16" in refusal(llama, "--type", "f16")
    assert "too large for Q8_0" in refusal(llama, "--type", "Q8_0")
    assert read_back(quantized(llama, "BF16"))[1]["blk.1.ffn_up.weight"][1].max() > 1e8


@pytest.mark.parametrize(
    "changes, message",
    [
        ({UP: None}, "missing the weights blk.1.ffn_up.weight"),
        ({"score.weight": torch.ones(2, 32)}, "score.weight have no place"),
        ({UP + "_scale_inv": torch.ones(1, 1)}, "a quantization that cannot be undone"),
        ({UP: torch.ones(96, 16, dtype=torch.uint8)}, "bf16, fp16 or fp8"),
    ],
)
def test_weights_that_cannot_be_written(changes, message, llama, refusal):
    change_weights(llama, changes)
    assert message in refusal(llama)


def test_sources_that_are_no_model(llama, refusal, tmp_path):
    path = tmp_path / "model.ckpt"
    torch.save({"a": torch.ones(3)}, path)
    assert "pickles" in refusal(path)
    save_file({"diffusion_model.blocks.0.q.lora_A.weight": torch.ones(2, 2)}, path)
    assert "this is a LoRA" in refusal(path)
    assert "No such file" in refusal(tmp_path / "absent.safetensors")
    assert "It has F32, F16" in refusal(llama, "--type", "Q4_K_XL")
    os.truncate(llama / "model.safetensors", 5000)
    assert "not a whole safetensors file" in refusal(llama)


def test_a_header_that_leaves_the_weights_unaligned(llama, quantized):
    expected, path = quantized(llama, "Q5_0").read_bytes(), llama / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    assert quantized(llama, "Q5_0").read_bytes() == expected


def test_quantizing_twice_is_warned_of(quantized, caplog):
    quantized(FIXTURES / "llama_cpp_output/llama-Q4_K_M.gguf", "Q8_0")
    assert "quantized already" in caplog.text


def test_nothing_is_replaced_unasked(llama, quantized, command, tmp_path):
    path = quantized(llama)
    before = path.read_bytes()
    assert "--force" in command("quantize", llama, "-o", path)[2]
    assert "a file that is read" in command("quantize", path, "-o", path, "--force")[2]
    assert (
        "a file that is read"
        in command("quantize", llama, "-o", path, "--like", path, "--force")[2]
    )
    assert (
        "end in .gguf"
        in command("quantize", llama, "-o", llama / "model.safetensors", "--force")[2]
    )
    assert path.read_bytes() == before
    late = tmp_path / "late.gguf"
    with pytest.raises(GGUFError, match="exists"):
        write.quantize(open_model(llama), str(late), Options(), lambda _: late.write_text("mine"))
    assert late.read_text() == "mine"


def test_the_free_space_is_checked_first(llama, refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2000))
    assert "the disk has 2.00 kB free" in refusal(llama)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_file(number, llama, command, tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(importance, "quantize_rows", lambda *_, **__: signal.raise_signal(number))
    assert command("quantize", llama, "-o", tmp_path / "out.gguf")[0] == 130
    assert list(tmp_path.iterdir()) == [llama]


def test_progress_rises_to_one(llama, tmp_path):
    for name, prompts in (("a.gguf", ()), ("b.gguf", ["a red fox"])):
        shares = []
        write.quantize(
            open_model(llama), str(tmp_path / name), Options(prompts=prompts), shares.append
        )
        assert len(shares) > 15 and shares == sorted(shares) and shares[-1] == 1


def test_clip_from_a_folder_keeps_its_names(quantized, tmp_path):
    import transformers

    config = transformers.CLIPTextConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    transformers.CLIPTextModelWithProjection(config).save_pretrained(tmp_path / "clip")
    original = load_file(tmp_path / "clip/model.safetensors")
    found = gguf_clip_loader(quantized(tmp_path / "clip", "Q8_0"))
    assert found.keys() == original.keys() and sum(map(is_quantized, found.values())) == 6


def test_int8_weights_are_multiplied_out_unless_they_are_rotated(quantized, refusal, tmp_path):
    layer, source = "double_blocks.0.img_attn.proj", tmp_path / "int8.safetensors"
    integers, scales = (seeded("q", (64, 64)) * 200).to(torch.int8), seeded("scales", (64, 1))

    def write_source(**options):
        listed = json.dumps({"layers": {layer: {"format": "int8_tensorwise", **options}}})
        weights = {f"{layer}.weight": integers, f"{layer}.weight_scale": scales}
        save_file(as_wan(weights), source, {"_quantization_metadata": listed})
        return source

    found = read_back(quantized(write_source(), "F32"))[1]
    assert found.keys() == as_wan({f"{layer}.weight": None}).keys()
    assert torch.equal(found[f"{layer}.weight"][1], integers * scales)
    assert "cannot be undone" in refusal(write_source(convrot=True))


@pytest.mark.parametrize("name", ["gemma3", "qwen2.5-vl", "qwen3.5"])
def test_from_ollamas_file(name, quantized, tmp_path):
    source = as_ollama(name).write(tmp_path / "ollama.gguf")
    found, expected = (gguf_clip_loader(path, None) for path in (quantized(source, "F32"), source))
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key].float(), expected[key].float()) for key in expected)
