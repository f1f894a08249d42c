"""`encode --type`: batches equal stock ComfyUI's single encodes, and fill the node's cache."""

import copy
import functools
import json
import os
import shutil
import subprocess
import sys

import comfy.sd
import folder_paths
import nodes
import pytest
import torch
from safetensors.torch import load_file

from lazygguf.comfyui.bulk.batches import run_together
from lazygguf.comfyui.bulk.literal import without_prompt_syntax
from lazygguf.nodes import CLIPCacheGGUF
from lazygguf.ops import GGMLOps
from support import marks
from support.encoders import IMAGE, load, load_for_flux
from support.files import error, random_t5_base
from support.folders import captions, contents, encodings_in
from support.logs import warnings_in
from support.pack import copy_pack
from support.places import COMFYUI
from support.shrunk import CASES, comfy_encoder, deeper, fitted, override
from support.skipping import (
    SKIPPING_CASES,
    assert_same_conditioning,
    encoder_use,
    with_last_layer,
    with_stock_twin,
)
from support.sources import edit_json

PROMPTS = [*captions(5), "a (red:1.4) fox", ""]

# Padded on the left, with linear attention, or given token ids beside the embeddings.
ONE_BY_ONE = {"ltx-2", "ltx-2.5", "qwen3.5"}

ENCODE_ALONE = [name for name in CASES if name != "gemma3-12b"]


@pytest.fixture
def most_rows(monkeypatch):
    """A list of the rows that each run of a Linear had."""
    rows, run = [], GGMLOps.Linear.run
    monkeypatch.setattr(GGMLOps.Linear, "run", lambda self, x: rows.append(len(x)) or run(self, x))
    return rows


@pytest.fixture
def encode(command, encoders, tmp_path, monkeypatch):
    """Into tmp_path/out, with the cache in tmp_path/cache. Token ids are folded, as elsewhere."""
    tokenize = comfy.sd.CLIP.tokenize
    monkeypatch.setattr(comfy.sd.CLIP, "tokenize", lambda *arguments: fitted(tokenize(*arguments)))
    place = ([str(tmp_path / "cache")], set())
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "lazygguf_cache", place)

    def run(type_name, *options, first="model.gguf", prompts=PROMPTS):
        where = ["--comfyui", COMFYUI, "--output-dir", tmp_path / "out", "--device", "cpu"]
        return command("encode", encoders / first, *prompts, "--type", type_name, *where, *options)

    return run


def text_encode(clip, text):
    (((cond, extra),),) = nodes.CLIPTextEncode().encode(clip, text)
    return {"cond": cond, **extra}


def assert_hits_that_equal_the_nodes(clip, tmp_path, prompts=PROMPTS):
    (cached,), in_shards = CLIPCacheGGUF().cache(clip), encodings_in(tmp_path / "out")
    assert list(in_shards) == prompts
    for text in prompts:
        with encoder_use() as used:
            found = text_encode(cached, text)
        assert not used
        assert_same_conditioning(found, text_encode(clip, text), text)
        tensors = {key: value for key, value in found.items() if torch.is_tensor(value)}
        assert tensors.keys() == in_shards[text].keys()
        assert all(torch.equal(value, in_shards[text][key]) for key, value in tensors.items())


@marks.oldest
@pytest.mark.parametrize("name", marks.everyday(SKIPPING_CASES, ["t5-base", "gemma2", "qwen3.5"]))
def test_a_batch_equals_stock(name, encoders, monkeypatch, most_rows):
    ours, stock = with_stock_twin(name, encoders, monkeypatch)
    all_tokens = [fitted(ours.tokenize(p, **SKIPPING_CASES[name].tokenize)) for p in PROMPTS[-4:]]
    if name == "qwen2.5-vl":
        all_tokens.append(fitted(ours.tokenize("a fox", images=[IMAGE])))

    def encoded(clip, tokens):
        return clip.encode_from_tokens(copy.deepcopy(tokens), return_dict=True)

    # ComfyUI 0.8 gives NaN for some weighted prompts.
    pairs = [(tokens, encoded(stock, tokens)) for tokens in all_tokens]
    pairs = [(tokens, result) for tokens, result in pairs if result["cond"].isfinite().all()]
    together = run_together([functools.partial(encoded, ours, tokens) for tokens, _ in pairs])
    for number, (found, (_, expected)) in enumerate(zip(together, pairs, strict=True)):
        assert_same_conditioning(found, expected, number)
    # A CPU's batch has room for one prompt that is padded to 512 tokens and not zeroed.
    assert max(most_rows) >= 2 or name in ONE_BY_ONE | {"klein"}


@pytest.mark.parametrize("name", marks.everyday(ENCODE_ALONE, ["gemma2"]))
def test_each_family_fills_the_cache(name, encode, encoders, monkeypatch, tmp_path):
    case, prompts = CASES[name], PROMPTS[:3]
    case.install(encoders, monkeypatch)
    clip = load(case.type)
    assert encode(case.type, prompts=prompts)[0] == 0
    assert_hits_that_equal_the_nodes(clip, tmp_path, prompts)


@marks.matrix
def test_two_files_and_a_layer(encode, encoders, monkeypatch, tmp_path):
    clip = with_last_layer(load_for_flux(encoders, monkeypatch), -2)
    options = ["--with", encoders / "model.gguf", "--layer", -2]
    assert encode("flux", *options, first="l.safetensors", prompts=PROMPTS[:3])[0] == 0
    assert_hits_that_equal_the_nodes(clip, tmp_path, PROMPTS[:3])
    assert 'type "flux", not "sd3"' in encode("sd3", *options, first="l.safetensors")[2]


@marks.oldest
def test_a_rerun_refills_the_cache_from_the_shards(encode, encoders, monkeypatch, tmp_path):
    CASES["t5-base"].install(encoders, monkeypatch)
    encode("stable_audio")
    before = contents(tmp_path / "out")
    shutil.rmtree(tmp_path / "cache")
    with encoder_use() as used:
        assert "0 encoded, 7 already there" in encode("stable_audio")[1]
    assert not any(isinstance(each, torch.nn.Module) for each in used)
    assert contents(tmp_path / "out") == before
    assert_hits_that_equal_the_nodes(load("stable_audio"), tmp_path)


def test_rounded_shards_never_reach_the_cache(encode, encoders, monkeypatch, tmp_path, caplog):
    CASES["t5-base"].install(encoders, monkeypatch)
    encode("stable_audio", "--dtype", "float16")
    clip, stored = load("stable_audio"), encodings_in(tmp_path / "out")[PROMPTS[0]]
    with encoder_use() as used:
        found = text_encode(CLIPCacheGGUF().cache(clip)[0], PROMPTS[0])
    assert not used and torch.equal(stored["cond"], found["cond"].half())
    assert_same_conditioning(found, text_encode(clip, PROMPTS[0]))
    shutil.rmtree(tmp_path / "cache")
    encode("stable_audio", "--dtype", "float16")
    assert list((tmp_path / "cache").glob("*.safetensors")) == []
    assert "lacks 7 of the encodings" in warnings_in(caplog)[-1]


def test_a_cache_that_is_too_small_is_warned_of(encode, encoders, monkeypatch, tmp_path, caplog):
    CASES["t5-base"].install(encoders, monkeypatch)
    assert encode("stable_audio", "--cache-dir", tmp_path / "small", "--cache-size", "40KB")[0] == 0
    assert len(list((tmp_path / "small").glob("*.safetensors"))) == 2
    assert "lacks 5 of the encodings" in warnings_in(caplog)[-1]


def test_a_prompt_that_comfyui_fails_on_does_not_stop_the_rest(
    encode, encoders, monkeypatch, tmp_path
):
    CASES["t5-base"].install(encoders, monkeypatch)
    bad = ["(fox:nan)", "(" * 3000 + "fox" + ")" * 3000, "fox " * 9000]
    status, printed, errors = encode("stable_audio", prompts=[*bad, *PROMPTS])
    assert status == 1 and "7 encoded, 0 already there, 3 left out" in printed
    for number, problem in enumerate(["the text encoder gave", "ComfyUI failed", "it has"], 1):
        assert f"argument {number}: {problem}" in errors
    assert_hits_that_equal_the_nodes(load("stable_audio"), tmp_path)


def test_the_loaders_refusals_are_the_commands(encode, encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    status, _, errors = encode("no_such")
    assert status == 1 and "this ComfyUI has no type 'no_such'" in errors


def test_a_node_at_its_default_keeps_what_cache_size_filled(
    encode, encoders, monkeypatch, tmp_path
):
    CASES["t5-base"].install(encoders, monkeypatch)
    assert encode("stable_audio", "--cache-size", "100GB")[0] == 0
    with (tmp_path / "cache" / f"{'0' * 64}.safetensors").open("wb") as large:
        large.truncate(20 * 10**9)
    before, clip = set((tmp_path / "cache").iterdir()), load("stable_audio")
    text_encode(CLIPCacheGGUF().cache(clip)[0], "a new prompt")
    assert set((tmp_path / "cache").iterdir()) > before
    text_encode(CLIPCacheGGUF().cache(clip, 5)[0], "another")
    assert not os.path.exists(large.name)


CAPTION, ESCAPED = "ganyu (genshin impact), (red:1.4)", r"ganyu \(genshin impact\), \(red:1.4\)"


@marks.oldest
@pytest.mark.parametrize(
    ("name", "text", "options", "is_literal"),
    [
        ("set/a.txt", CAPTION, [], True),
        ("p.csv", f'text\n"{CAPTION}"', ["--column", "text"], True),
        ("p.jsonl", json.dumps({"text": CAPTION}), ["--column", "text"], True),
        ("p.txt", CAPTION, [], False),
        ("p.txt", CAPTION, ["--syntax", "literal"], True),
        ("set/a.txt", CAPTION, ["--syntax", "comfyui"], False),
    ],
)
def test_captions_are_literal_and_lists_are_not(
    name, text, options, is_literal, encode, encoders, monkeypatch, tmp_path
):
    CASES["t5-base"].install(encoders, monkeypatch)
    (tmp_path / "set").mkdir()
    (tmp_path / name).write_text(text)
    source = tmp_path / name.partition("/")[0]
    status, _, errors = encode("stable_audio", "-f", source, *options, prompts=["a plain one"])
    assert status == 0 and ("changed 1 of 2 prompts" in errors) != is_literal
    expected = text_encode(load("stable_audio"), ESCAPED if is_literal else CAPTION)["cond"]
    assert error(encodings_in(tmp_path / "out")[CAPTION]["cond"], expected) < 1e-5


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "of 0.1.0"])
def test_a_folder_keeps_its_syntax(is_old, encode, encoders, monkeypatch, tmp_path):
    CASES["t5-base"].install(encoders, monkeypatch)
    encode("stable_audio", prompts=["a fox"])
    if is_old:
        edit_json(tmp_path / "out/settings.json", lambda settings: settings.pop("syntax"))
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.txt").write_text(CAPTION)
    captions = ["stable_audio", "-f", tmp_path / "set"]
    assert (
        'syntax "comfyui", not "literal"' in encode(*captions, "--syntax", "literal", prompts=[])[2]
    )
    assert "changed 1 of 1 prompts, first a.txt" in encode(*captions, prompts=[])[2]
    assert_hits_that_equal_the_nodes(load("stable_audio"), tmp_path, [CAPTION, "a fox"])


def test_a_rerun_without_type_is_told_what_it_lacks(
    encode, command, encoders, monkeypatch, tmp_path
):
    CASES["t5-base"].install(encoders, monkeypatch)
    encode("stable_audio", prompts=["a fox"])
    rerun = command("encode", encoders / "model.gguf", "a fox", "--output-dir", tmp_path / "out")
    assert rerun[0] == 1 and "made with other settings (with --type)" in rerun[2]


@marks.oldest
@pytest.mark.parametrize("name", marks.everyday(ENCODE_ALONE, ["t5-base", "qwen2.5-vl"]))
def test_each_tokenizer_reads_literal_text(name, encoders, monkeypatch):
    CASES[name].install(encoders, monkeypatch, projector=False)
    clip = load(CASES[name].type)
    # GPT-OSS's tokenizer has no syntax, and would keep the backslashes.
    typed = CAPTION if name == "gpt-oss" else ESCAPED
    plain, escaped = clip.tokenize("a red fox"), clip.tokenize(typed)
    with without_prompt_syntax():
        assert clip.tokenize("a red fox") == plain and clip.tokenize(CAPTION) == escaped
        # As syntax, an embedding that does not exist is left out.
        assert clip.tokenize("a fox embedding:a") != clip.tokenize("a fox embedding:b")
    assert clip.tokenize(typed) == escaped


def test_a_folder_of_the_wrong_z_image_encoder_is_not_continued(
    encode, encoders, monkeypatch, tmp_path
):
    """Version 0.1.0 gave other results for Qwen3-VL 4B with its projector."""
    case = CASES["qwen3-vl-4b"]
    case.install(encoders, monkeypatch)
    deeper(case.model()).quantized().write(encoders / "model.gguf")
    override(monkeypatch, comfy_encoder("llama.Qwen3VL_4BConfig"), {"num_hidden_layers": 3})
    assert encode("lumina2", prompts=PROMPTS[:3])[0] == 0
    assert_hits_that_equal_the_nodes(load("lumina2"), tmp_path, PROMPTS[:3])
    edit_json(tmp_path / "out/settings.json", lambda settings: settings.pop("encodes_as"))
    assert 'encodes_as null, not "Z-Image"' in encode("lumina2")[2]


def test_one_file_and_a_file_for_each_caption(encode, command, encoders, monkeypatch, tmp_path):
    path = CASES["gemma2"].install(encoders, monkeypatch)
    expected = text_encode(load("lumina2"), "a red fox")["cond"]
    (tmp_path / "set").mkdir()
    (tmp_path / "set/fox.txt").write_text("a red fox")
    for _ in range(2):  # The second run refills the cache from the file.
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        status, output, _ = encode("lumina2", "-f", tmp_path / "set", "--per-caption", prompts=[])
        assert status == 0 and len(list((tmp_path / "cache").glob("*.safetensors"))) == 1
    assert "1 already there" in output and "conditioning for the type lumina2." in output
    assert error(load_file(tmp_path / "out/fox.safetensors")["cond"], expected) < 1e-5
    options = ("--type", "lumina2", "--comfyui", COMFYUI, "-o", tmp_path / "one.safetensors")
    assert command("encode", path, "a red fox", *options)[0] == 0
    assert error(load_file(tmp_path / "one.safetensors")["cond.0"], expected) < 1e-5


@marks.other_programs
def test_inside_comfyui_the_type_is_enough(tmp_path):
    root = tmp_path / "ComfyUI"
    shutil.copytree(
        COMFYUI, root, ignore=shutil.ignore_patterns(".*", "custom_nodes", "__pycache__")
    )
    copy_pack(root / "custom_nodes/lazygguf")
    random_t5_base().quantized().write(root / "t5.gguf")
    arguments = ["encode", "t5.gguf", "a red fox", "--type", "stable_audio", "-o", "a.safetensors"]
    subprocess.run([sys.executable, "custom_nodes/lazygguf", *arguments], cwd=root, check=True)
    assert load_file(root / "a.safetensors")["cond.0"].shape[-1] == 768
    shutil.rmtree(root)
