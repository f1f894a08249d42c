"""Every split rule against the ids that llama.cpp's `llama-tokenize` gave for it."""

import json

import pytest

from fixtures.llama_cpp import TEXTS, TOKENIZED, UNMERGED, sensitive_vocabulary
from lazygguf.container import read_gguf
from lazygguf.vocab import load_tokenizer
from lazygguf.vocab.pre_tokenizers import RULES


@pytest.mark.parametrize("rules", RULES)
def test_the_ids_are_llama_cpps(rules, tmp_path):
    tokenizer = load_tokenizer(read_gguf(sensitive_vocabulary(rules).write(tmp_path / "v.gguf")))
    recorded = json.loads(TOKENIZED.read_text())[rules]
    expected = [tokenizer.pieces(map(int, ids.split())) for ids in recorded]
    # Their original, tiktoken, takes a word that is a token whole. llama.cpp does not for these.
    if rules in ("gpt-4o", "llama4"):
        expected[-1] = ["a", UNMERGED]
    assert [tokenizer.pieces(tokenizer.encode(text)) for text in TEXTS] == expected
