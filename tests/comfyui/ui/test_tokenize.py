"""Tokenize (GGUF) with a CLIP counts what ComfyUI's model attends to."""

import shutil

import pytest

from lazygguf.errors import GGUFError
from lazygguf.nodes import TokenizeGGUF
from support.encoders import load, load_for_flux, parts
from support.originals import FIXTURES
from support.shrunk import CASES

PROMPT = "a (red:1.2) fox, " * 30


def attended(wrapper, rows, monkeypatch):
    """By ComfyUI's own mask. The small table has no rows for real ids."""
    table = wrapper.transformer.get_input_embeddings()
    look_up = table.forward
    monkeypatch.setattr(table, "forward", lambda ids, **options: look_up(ids % 128, **options))
    return sum(wrapper.process_tokens([[token for token, _ in row] for row in rows], "cpu")[2])


@pytest.mark.parametrize("name", ["t5-base", "umt5-xxl", "gemma2", "qwen3-4b", "qwen2.5-vl"])
def test_the_count_is_the_encoders(name, encoders, monkeypatch):
    CASES[name].install(encoders, monkeypatch)
    clip = load(CASES[name].type)
    (rows,) = clip.tokenize(PROMPT).values()
    text, count = TokenizeGGUF().tokenize("none", PROMPT, clip=clip)
    assert count == attended(parts(clip), rows, monkeypatch)
    assert text.startswith(f"{count} tokens reach")
    listed = [int(line.split()[0]) for line in text.splitlines() if line.endswith("'")]
    sent = iter(token for row in rows for token, _ in row)
    assert len(listed) == count and all(token in sent for token in listed)


def test_each_of_two_encoders_and_the_language_model_first(encoders, monkeypatch):
    clip = load_for_flux(encoders, monkeypatch)
    tokens, model = clip.tokenize(PROMPT), clip.cond_stage_model
    t5, clip_l = (
        attended(m, tokens[key], monkeypatch)
        for m, key in ((model.t5xxl, "t5xxl"), (model.clip_l, "l"))
    )
    text, count = TokenizeGGUF().tokenize("none", PROMPT, clip=clip)
    assert count == t5 and len(tokens["l"]) > 1
    assert text.splitlines()[:2] == [f"{t5} tokens reach t5xxl", f"{clip_l} tokens reach clip_l"]


def test_without_a_clip_weights_are_text_and_it_says_so(encoders, monkeypatch):
    CASES["gemma2"].install(encoders, monkeypatch)
    assert "Connect clip" in TokenizeGGUF().tokenize("model.gguf", PROMPT)[0]
    assert "Connect clip" not in TokenizeGGUF().tokenize("model.gguf", "a fox")[0]


@pytest.mark.parametrize(
    ("name", "other", "shown", "is_lost"),
    [("t5-base", "qwen3", "'<unk>'", True), ("qwen3-4b", "t5", "<0xF0>", False)],
)
def test_the_encoder_decides_what_is_lost(name, other, shown, is_lost, encoders, monkeypatch):
    CASES[name].install(encoders, monkeypatch)
    shutil.copy(FIXTURES / f"{other}.gguf", encoders / "other.gguf")
    prompt, tokenize = "a \U00010348", TokenizeGGUF().tokenize
    assert ("Lost" in tokenize("other.gguf", prompt)[0]) != is_lost
    text, _ = tokenize("other.gguf", prompt, clip=load(CASES[name].type))
    assert ("cannot read them: \U00010348" in text) == is_lost
    assert shown in text


def test_without_a_clip_it_needs_a_file(encoders):
    assert TokenizeGGUF.INPUT_TYPES()["required"]["gguf_name"][0][-1] == "none"
    with pytest.raises(GGUFError, match="Choose a file in gguf_name, or connect clip"):
        TokenizeGGUF().tokenize("none", "a fox")
    with pytest.raises(GGUFError, match="no such file"):
        TokenizeGGUF().tokenize("gone.gguf", "a fox")
