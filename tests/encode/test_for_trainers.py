"""`encode --pad-to`, `--no-mask` and `--per-caption`, and what the command says that it gave."""

import json

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support import marks
from support.files import error
from support.originals import FIXTURES, body_of, original_model
from support.pipelines import PROMPTS, flux_pipeline
from support.sources import hugging_face_folder, t5_base

T5 = FIXTURES / "t5.gguf"
LONG = "a red fox, " * 200


def as_flux_has_them(folder, prompts):
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder, model_max_length=512)
    pipeline = flux_pipeline(transformers.T5EncoderModel.from_pretrained(folder), tokenizer)
    with torch.no_grad():
        return pipeline.encode_prompt(prompts, prompts, max_sequence_length=256)[0]


@pytest.mark.parametrize("size", ["tiny", pytest.param("real", marks=marks.full_size)])
def test_without_a_mask_it_is_what_diffusers_flux_gets(size, command, encoded, tmp_path):
    folder = t5_base() if size == "real" else hugging_face_folder("t5", tmp_path / "t5")
    assert command("quantize", folder, "-o", tmp_path / "t5.gguf", "--type", "F32")[0] == 0
    prompts = [*PROMPTS, LONG]
    found = encoded(tmp_path / "t5.gguf", *prompts, "--pad-to", 256, "--no-mask")
    for number, expected in enumerate(as_flux_has_them(folder, prompts)):
        assert error(found[f"hidden_states.{number}"], expected) < 1e-5


@pytest.mark.parametrize("name", ["t5", "gemma2"])
def test_with_a_mask_the_padding_changes_no_token(name, encoded, tmp_path):
    bare = encoded(FIXTURES / f"{name}.gguf", "a cat")
    padded = encoded(FIXTURES / f"{name}.gguf", "a cat", "--pad-to", 16)
    ids, mask, count = padded["input_ids.0"], padded["attention_mask.0"], len(bare["input_ids.0"])
    assert mask.tolist() == [1] * count + [0] * (16 - count)
    assert error(padded["hidden_states.0"][:count], bare["hidden_states.0"]) < 1e-5
    original = original_model(name, tmp_path)
    body = body_of(original)
    with torch.no_grad():
        expected = body(input_ids=ids[None], attention_mask=mask[None]).last_hidden_state[0]
    assert error(padded["hidden_states.0"], expected) < 1e-5


def test_it_says_what_it_gave_and_what_it_cut(command, tmp_path):
    _, output, _ = command("encode", T5, "a cat", "-o", tmp_path / "a.safetensors")
    assert "not a diffusion model's conditioning: --type" in output.splitlines()[-1]
    padded = ("--pad-to", 16, "--no-mask", "-o", tmp_path / "a.safetensors")
    _, output, errors = command("encode", T5, "a cat", LONG, *padded)
    assert "16 tokens, without a mask" in output and "cuts off the end of argument 2." in errors
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert (file.metadata()["pad_to"], file.metadata()["mask"]) == ("16", "false")
        assert file.get_tensor("input_ids.1")[-1] == 1  # A prompt that is cut keeps its EOS.


def test_a_folder_keeps_to_its_padding(command, tmp_path):
    def run(*options):
        return command("encode", T5, "a cat", "--output-dir", tmp_path / "out", *options)

    assert run("--pad-to", 16)[0] == 0
    assert "pad_to 16, not null" in run()[2]
    assert "mask true, not false" in run("--pad-to", 16, "--no-mask")[2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--no-mask"], "needs --pad-to"),
        (["--pad-to", 1], "no room for a prompt"),
        (["--pad-to", 9000], "at most 8192"),
        (["--pad-to", 8, "--type", "flux"], "ComfyUI pads"),
        (["--per-caption"], "a folder of captions"),
    ],
)
def test_options_that_cannot_work(options, words, command, tmp_path):
    status, _, errors = command("encode", T5, "a cat", "--output-dir", tmp_path / "out", *options)
    assert status == 1 and words in errors


CAPTIONS = {"fox.txt": "a red fox", "more/cat.png.txt": "a cat", "more/twin.caption": "a red fox"}
FILES = ["fox.safetensors", "more/cat.png.safetensors", "more/twin.safetensors"]


@pytest.fixture
def captions(tmp_path):
    (tmp_path / "set/more").mkdir(parents=True)
    for name, text in CAPTIONS.items():
        (tmp_path / "set" / name).write_text(text)
    return tmp_path / "set"


@pytest.fixture
def per_caption(command, captions):
    """Encode the captions into their own folder."""
    arguments = ("encode", T5, "-f", captions, "--output-dir", captions, "--per-caption")
    return lambda *options: command(*arguments, *options)


def test_a_file_for_each_caption_and_nothing_else(per_caption, captions, encoded):
    assert per_caption("--dtype", "bfloat16")[0] == 0
    files = {
        path.relative_to(captions).as_posix() for path in captions.rglob("*") if path.is_file()
    }
    assert files == {*CAPTIONS, *FILES}
    for name, text in zip(FILES, CAPTIONS.values(), strict=True):
        found, expected = load_file(captions / name), encoded(T5, text)
        assert found["hidden_states"].dtype == torch.bfloat16
        assert error(found["hidden_states"], expected["hidden_states.0"]) < 4e-3
        assert torch.equal(found["input_ids"], expected["input_ids.0"])
        with safe_open(captions / name, "pt") as file:
            assert json.loads(file.metadata()["lazygguf.caption"])["prompt"] == text


def test_a_rerun_encodes_only_what_is_new_or_edited(per_caption, captions, encoded):
    assert "2 encoded, 0 already there" in per_caption()[1]
    assert "0 encoded, 2 already there" in per_caption()[1]
    (captions / "fox.txt").write_text("a blue stone")
    assert "1 encoded, 2 already there" in per_caption()[1]
    found = load_file(captions / "fox.safetensors")["input_ids"]
    assert torch.equal(found, encoded(T5, "a blue stone")["input_ids.0"])
    (captions / "fox.txt").write_text("a" * 200_001)
    assert per_caption()[0] == 1 and not (captions / "fox.safetensors").exists()


def test_a_caption_that_can_no_longer_be_read_loses_only_its_own_encoding(per_caption, captions):
    assert per_caption()[0] == 0
    save_file({"latent": torch.ones(1)}, captions / "other.safetensors")
    for name in ("fox.txt", "other.txt"):
        (captions / name).write_text("a blue stone", "utf-16")
    status, _, errors = per_caption()
    assert status == 1 and "not UTF-8" in errors and not (captions / "fox.safetensors").exists()
    assert all((captions / name).exists() for name in ("other.safetensors", *FILES[1:]))


def test_other_files_and_other_settings_are_replaced_only_by_force(per_caption, captions):
    save_file({"latent": torch.ones(1)}, captions / "fox.safetensors")
    status, _, errors = per_caption()
    assert status == 1 and "fox.safetensors" in errors and "--force" in errors
    assert list(load_file(captions / "fox.safetensors")) == ["latent"]
    assert per_caption("--force")[0] == 0
    assert "other settings (pad_to null, not 8)" in per_caption("--pad-to", 8)[2]
    assert per_caption("--pad-to", 8, "--force")[0] == 0
    assert all(len(load_file(captions / name)["input_ids"]) == 8 for name in FILES)


def test_two_captions_of_one_name_are_refused(per_caption, captions):
    (captions / "Fox.caption").write_text("another fox")
    status, _, errors = per_caption()
    assert status == 1 and "both Fox.caption and fox.txt" in errors
