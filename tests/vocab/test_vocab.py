import base64
import importlib.util
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from lazygguf.vocab import load_tokenizer
from lazygguf.vocab.pre_tokenizers import RULES
from lazygguf.vocab.tokenizer_files import SPIECE_MODEL, TEKKEN_MODEL, TOKENIZER_JSON
from support import marks
from support.files import Model
from support.originals import FIXTURES
from support.places import COMFYUI, VOCABULARIES, from_hub
from support.vocabularies import from_tokenizer, from_unigram, random_texts, vocabulary

ORIGINALS = FIXTURES / "vocabularies"
# llama.cpp's own test vocabularies, where a checkout of it is named.
RECORDED = [
    *VOCABULARIES.glob("*.gguf.inp"),
    *Path(os.environ.get("LLAMA_CPP_PATH", FIXTURES), "models").glob("*.gguf.inp"),
]
RECORDED = sorted(
    p.with_suffix("") for p in RECORDED if p.with_suffix("").exists() and "bert" not in p.name
)
# One name for each pre-tokenizer.
DISTINCT = list({each: name for name, each in reversed(RULES.items())}.values())
NONE_RECORDED = pytest.param(
    None, marks=pytest.mark.skip(reason=f"no vocabularies in {VOCABULARIES}")
)


@pytest.fixture
def built(tmp_path):
    return lambda model: load_tokenizer(read_gguf(model.write(tmp_path / "vocabulary.gguf")))


def of_fixture(name):
    return load_tokenizer(read_gguf(FIXTURES / f"{name}.gguf"))


def ids_of(tokenizer, texts):
    return [tokenizer.encode(text, special=False) for text in texts]


@pytest.mark.parametrize("path", RECORDED or [NONE_RECORDED], ids=lambda path: path and path.stem)
def test_recorded_ids(path):
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    tokenizer = load_tokenizer(read_gguf(path))
    assert len(texts) > 40 and ids_of(tokenizer, texts) == expected
    assert [tokenizer.decode(ids, special=True) for ids in expected] == texts


@pytest.mark.skipif(COMFYUI is None, reason="needs ComfyUI, for Qwen's real vocabulary")
@marks.full_size
def test_the_text_of_each_of_qwens_tokens(built):
    from transformers import Qwen2Tokenizer

    original = Qwen2Tokenizer.from_pretrained(COMFYUI / "comfy/text_encoders/qwen25_tokenizer")
    tokenizer = built(from_tokenizer(original.backend_tokenizer, "qwen2"))
    ids = tokenizer.encode("狐狸 runs\n<|im_end|>")
    assert "".join(tokenizer.texts(ids)) == "狐狸 runs\n<|im_end|>"
    assert tokenizer.texts(ids) == [original.decode([token]) for token in ids]


def test_the_text_of_a_token_that_is_part_of_a_character():
    tokenizer = of_fixture("qwen3")
    texts = tokenizer.texts(tokenizer.encode("狐 fox<|im_end|>"))
    assert "".join(texts) == "<0xE7><0x8B><0x90> fox<|im_end|>"


@marks.full_size
def test_t5s_own_model(built, tmp_path):
    path = from_hub("google-t5/t5-base", "spiece.model") / "spiece.model"
    original, tokenizer = SentencePieceProcessor(model_file=str(path)), built(from_unigram(path))
    texts = random_texts(1000, more=["</s>", "[PAD32001]"])
    assert ids_of(tokenizer, texts) == original.encode(texts)
    rebuilt = SentencePieceProcessor(
        model_proto=SPIECE_MODEL.rebuild(tokenizer.vocab.file), add_eos=True
    )
    assert (
        rebuilt.encode(texts)
        == original.encode(texts, add_eos=True)
        == list(map(tokenizer.encode, texts))
    )
    assert rebuilt.piece_size() == original.piece_size()


@marks.full_size
def test_smollm2s_own_tokenizer(built):
    folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = random_texts(1000, more=["<|im_start|>"])
    assert ids_of(built(from_tokenizer(original, "smollm")), texts) == [
        original.encode(t).ids for t in texts
    ]


@pytest.mark.skipif(COMFYUI is None, reason="takes Qwen's vocabulary from ComfyUI")
@pytest.mark.parametrize(
    ("rules", "class_name"),
    [
        ("qwen2", "Qwen2Tokenizer"),
        pytest.param("qwen35", "Qwen3_5Tokenizer", marks=marks.full_size),
    ],
)
def test_qwens_own_tokenizers(rules, class_name, built):
    tokenizer_class = getattr(pytest.importorskip("transformers", minversion="5"), class_name)
    folder = COMFYUI / "comfy/text_encoders/qwen25_tokenizer"
    vocab, merges = tokenizers.models.BPE.read_file(
        str(folder / "vocab.json"), str(folder / "merges.txt")
    )
    original = tokenizer_class(vocab=vocab, merges=merges).backend_tokenizer
    original.add_special_tokens(["<|im_end|>"])
    original.add_tokens(["<tool_call>"])
    texts = random_texts(more=["<|im_end|>", "<tool_call>"])
    assert ids_of(built(from_tokenizer(original, rules)), texts) == [
        original.encode(t).ids for t in texts
    ]


def test_gpt_4os_pre_tokenizer_is_tiktokens(monkeypatch):
    published = pytest.importorskip("tiktoken_ext.openai_public")
    # This gives the rule without the download.
    monkeypatch.setattr(published, "load_tiktoken_bpe", lambda *_, **__: {})
    assert RULES["gpt-4o"].patterns == (published.o200k_base()["pat_str"],)


@pytest.mark.parametrize("count", marks.everyday([4000, 65529], [4000], marks.full_size))
def test_rwkvs_own_tokenizer(count, built, tmp_path):
    spec = importlib.util.find_spec("rwkv") or pytest.skip("needs the rwkv package")
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    whole = Path(spec.submodule_search_locations[0], "rwkv_vocab_v20230424.txt").read_bytes()
    (tmp_path / "vocab.txt").write_bytes(b"".join(whole.splitlines(keepends=True)[:count]))
    original = TRIE_TOKENIZER(str(tmp_path / "vocab.txt"))
    tokens = [repr(original.idx2token[i])[2:-1] for i in range(1, max(original.idx2token) + 1)]
    types = [TokenType.CONTROL, *[TokenType.NORMAL] * len(tokens), TokenType.UNUSED]
    tokenizer = built(vocabulary("rwkv", ["<s>", *tokens, "[PAD]"], types))
    texts = random_texts(1000, more=["\\n", "\\x41", "'\"", "<s>", "[PAD]"])
    assert ids_of(tokenizer, texts) == list(map(original.encode, texts))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts


@pytest.mark.parametrize(
    ("name", "model"), [("umt5", "unigram"), ("gemma2", "gemma"), ("gemma3", "gemma")]
)
def test_the_spiece_model_that_went_into_the_converter(name, model):
    data = gguf_clip_loader(FIXTURES / f"{name}.gguf")["spiece_model"].numpy().tobytes()
    rebuilt, original = (
        SentencePieceProcessor(model_proto=data),
        SentencePieceProcessor(model_file=str(ORIGINALS / f"{model}.model")),
    )
    texts = [
        "a b",
        "a  b",
        " a",
        "a ",
        "<start_of_turn>a",
        *random_texts(more=["<mask>", "<unused0>", "<b>", "<bos>"]),
    ]
    assert rebuilt.encode(texts) == original.encode(texts)
    for number in ("bos_id", "eos_id", "unk_id", "piece_size"):
        assert getattr(rebuilt, number)() == getattr(original, number)()


@marks.other_programs
def test_it_loads_after_transformers_has_registered_the_schema():
    script = (
        "import sys, transformers.utils.sentencepiece_model_pb2_new\n"
        "from support.pack import import_pack; import_pack()\n"
        "from lazygguf.loader import gguf_clip_loader\n"
        "assert len(gguf_clip_loader(sys.argv[1])['spiece_model']) > 1000\n"
        "assert 'sentencepiece.sentencepiece_model_pb2' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", script, FIXTURES / "umt5.gguf"], cwd=FIXTURES.parent, check=True
    )


def test_gemma4s_json():
    rebuilt = tokenizers.Tokenizer.from_str(
        TOKENIZER_JSON.rebuild(read_gguf(FIXTURES / "gemma4.gguf")).decode()
    )
    original = tokenizers.Tokenizer.from_file(str(ORIGINALS / "gemma4.json"))
    for text in random_texts(more=["<|turn>", "<|image|>", "red fox"]):
        assert rebuilt.encode(text).ids == original.encode(text).ids
        assert rebuilt.decode(rebuilt.encode(text).ids, skip_special_tokens=False) == text.replace(
            "▁", " "
        )


def test_tekken_ranks_are_the_files_ids():
    document = json.loads(TEKKEN_MODEL.rebuild(read_gguf(FIXTURES / "mistral.gguf")))
    original = tokenizers.Tokenizer.from_file(str(ORIGINALS / "tekken.json"))
    assert document["config"]["default_num_special_tokens"] == len(document["special_tokens"]) == 8
    assert document["config"]["default_vocab_size"] == original.get_vocab_size()
    assert all(
        original.token_to_id(entry["token_str"]) == entry["rank"]
        for entry in document["special_tokens"]
    )
    for entry in document["vocab"]:
        assert base64.b64decode(entry["token_bytes"]).decode(errors="replace") == original.decode(
            [entry["rank"] + 8]
        )


@pytest.mark.parametrize("name", ["gemma2", "gemma4", "llama", "mistral", "gpt-oss"])
def test_decoding_inverts_encoding(name):
    tokenizer = of_fixture(name)
    texts = [text for text in random_texts(more=["[PAD410]"]) if "▁" not in text]
    encoded = [tokenizer.encode(text) for text in texts]
    assert list(map(tokenizer.decode, encoded)) == texts
    assert TokenType.UNUSED not in {
        tokenizer.vocab.types[token] for ids in encoded for token in ids
    }


@pytest.mark.parametrize("rules", marks.everyday(RULES, DISTINCT))
def test_no_pre_tokenizer_loses_text(rules, built):
    model = Model.fixture("qwen2")
    model.metadata["tokenizer.ggml.pre"] = rules
    tokenizer, normal = (
        built(model),
        tokenizers.normalizers.NFC().normalize_str if RULES[rules].nfc else str,
    )
    for text in random_texts(40):
        assert tokenizer.decode(tokenizer.encode(text)) == normal(text)


@pytest.mark.parametrize(
    "name",
    ["gemma2", "pile-t5", "gemma4", *marks.everyday([*RULES, *RECORDED], DISTINCT, ids=str)],
)
def test_cutting_a_long_text_changes_no_id(name, built, monkeypatch):
    if name in RULES:
        model = Model.fixture("qwen2")
        model.metadata["tokenizer.ggml.pre"] = name
        tokenizer = built(model)
    else:
        tokenizer = of_fixture(name) if isinstance(name, str) else load_tokenizer(read_gguf(name))
    text = "".join(random_texts(more=["red fox", " on a stone"]))
    monkeypatch.setattr("lazygguf.vocab.vocabulary._CHUNK", 1)
    assert tokenizer.encode(text, special=False) == tokenizer._encode(text)
    # The Gemma 4 fixture has tokens that span words, so it must be left whole.
    assert (len(list(tokenizer._chunks(text))) > 100) == (name != "gemma4")


def test_control_tokens_are_dropped_unless_asked_for():
    tokenizer = of_fixture("gemma2")
    ids = tokenizer.encode("<start_of_turn><b>🦙")
    assert tokenizer.pieces(ids) == [
        "<bos>",
        "<start_of_turn>",
        "<b>",
        "<0xF0>",
        "<0x9F>",
        "<0xA6>",
        "<0x99>",
    ]
    assert tokenizer.decode(ids) == "<b>🦙"
    assert tokenizer.decode(ids, special=True) == "<bos><start_of_turn><b>🦙"


def test_an_absent_pre_tokenizer_warns_and_an_unknown_one_is_refused(built, caplog):
    model = Model.fixture("qwen2").without("ggml.pre")
    with caplog.at_level(logging.WARNING):
        assert built(model).encode("a cat") == of_fixture("qwen2").encode("a cat")
    assert "default split rules" in caplog.text
    model.metadata["tokenizer.ggml.pre"] = "tomorrow"
    with pytest.raises(GGUFError, match=r"'tomorrow'.* unknown"):
        built(model)


@pytest.mark.parametrize(
    ("name", "key", "edit", "message"),
    [
        ("gemma2", "scores", lambda old: old[:-1], "416 tokens but 415 scores"),
        ("gemma2", "scores", lambda old: "none", "no list of scores"),
        ("gemma2", "token_type", lambda old: [9, *old[1:]], "unknown token type"),
        ("gemma2", "tokens", lambda old: [*old[:300], old[301], *old[301:]], "already defined"),
        ("gemma2", "bos_token_id", lambda old: 9999, "bos id is 9999"),
        ("qwen2", "merges", lambda old: [*old, "no such"], "the merge 'no such'"),
        ("qwen2", "model", lambda old: "bert", "unknown kind 'bert'"),
    ],
)
def test_inconsistent_vocabularies(name, key, edit, message, built):
    model, key = Model.fixture(name), f"tokenizer.ggml.{key}"
    model.metadata[key] = edit(model.metadata[key][0])
    with pytest.raises(GGUFError, match=message):
        built(model)
