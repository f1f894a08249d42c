"""From a model's tokenizer files to the `tokenizer.*` keys, as llama.cpp's converter writes them.

The functions mirror `_create_vocab_sentencepiece` and `get_vocab_base` in its `conversion/base.py`,
but need no transformers. gguf-py's `SpecialVocab` finds the merges, special ids and chat template.
"""

from __future__ import annotations

import base64
import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from gguf import GGUFWriter, SpecialVocab, TokenType
from sentencepiece import SentencePieceProcessor

from ..container import Strings
from ..errors import GGUFError, StrPath, brief, is_out_of_memory
from . import spiece
from .bpe import pre_tokenizer
from .pre_tokenizers import RULES

Metadata = dict[str, Any]

USE_LIKE = "Give --like the original model's folder, or a GGUF file of the same model."

_SPIECE_FILES = ("tokenizer.model", "spiece.model")
_TOKENIZER_FILES = (*_SPIECE_FILES, "tokenizer.json", "vocab.json")

# The converter's `does_token_look_special`.
_LOOKS_SPECIAL = re.compile(
    r"<pad>|<mask>|<2mass>|\[@BOS@\]|<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>", re.DOTALL
)

# Any two different pre-tokenizers cut this differently.
_PROBE = (
    "Hello WORLD's I'M don't camelCase 1234567 x2 a.b/c,\n/ (yes)!\n\n  two   spaces\t\r\n`$+`"
    " cafe\u0301 \u732b\u3001\u72ac \u0939\u093f\u0928\u094d\u0926\u0940 \U0001f98a  "
)
# Of the names that share their patterns, these are the ones that text encoders have.
_USUAL_PRE_TOKENIZERS = ("llama-bpe", "qwen2", "smollm", "gpt-2")


class _Token(NamedTuple):
    text: bytes
    score: float
    kind: int


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _json_in(folder: Path, name: str) -> dict[str, Any]:
    return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}


def _listed_tokens(folder: Path) -> dict[int, dict[str, Any]]:
    listed = _json_in(folder, "tokenizer_config.json").get("added_tokens_decoder", {})
    return {int(number): entry for number, entry in listed.items()}


def _added_token(text: str, is_special: bool = False) -> _Token:
    if is_special or _LOOKS_SPECIAL.fullmatch(text):
        return _Token(text.encode(), -1000.0, TokenType.CONTROL)
    return _Token(text.replace("\u2581", " ").encode(), -1000.0, TokenType.USER_DEFINED)


def _added_tokens(entries: dict[int, dict[str, Any]]) -> dict[int, _Token]:
    return {n: _added_token(e["content"], e.get("special", False)) for n, e in entries.items()}


def _token_lists(tokens: dict[int, _Token], rows: int, with_scores: bool = True) -> Metadata:
    """Return the tokens, types and scores, with one entry for each row of the embedding."""
    padded = (
        tokens.get(n) or _Token(b"[PAD%d]" % n, -10000.0, TokenType.UNUSED) for n in range(rows)
    )
    texts, scores, kinds = zip(*padded, strict=True)
    lists = {"tokens": Strings.of(texts), "token_type": np.array(kinds, np.int32)}
    return lists | {"scores": np.array(scores, np.float32)} if with_scores else lists


def _require_rows(count: int, rows: int) -> None:
    if count > rows:
        raise ValueError(f"it has {count} tokens, but the model has embeddings for {rows}")


def _spiece_tokens(model: dict[int, list[Any]]) -> Iterator[_Token]:
    for piece in map(spiece.read_message, model[spiece.PIECES]):
        (score,) = struct.unpack("<f", piece.get(spiece.PIECE_SCORE, [bytes(4)])[0])
        kind = piece.get(spiece.PIECE_TYPE, [TokenType.NORMAL])[0]
        yield _Token(piece[spiece.PIECE_TEXT][0], score, kind)


def _from_spiece(proto: bytes, rows: int, added: dict[int, _Token]) -> Metadata:
    model = spiece.read_message(proto)
    tokens = dict(enumerate(_spiece_tokens(model)))
    _require_rows(len(tokens), rows)
    trainer, normalizer = (
        {number: values[0] for number, values in spiece.read_message(model[spec][0]).items()}
        for spec in (spiece.TRAINER_SPEC, spiece.NORMALIZER_SPEC)
    )
    add_space_prefix = bool(normalizer.get(spiece.ADD_DUMMY_PREFIX, True))
    if trainer.get(spiece.MODEL_TYPE) == spiece.BPE_MODEL:
        for number, token in tokens.items():
            if token.kind == TokenType.USER_DEFINED:
                tokens[number] = _added_token(token.text.decode())
        keys = {"model": "llama", "pre": "default", **_token_lists(tokens | added, rows)}
        return keys if add_space_prefix else keys | {"add_space_prefix": False}
    return _unigram(
        _token_lists(tokens, rows),
        add_space_prefix,
        bool(normalizer.get(spiece.REMOVE_EXTRA_WHITESPACES, True)),
        normalizer.get(spiece.PRECOMPILED_CHARSMAP, b""),
    )


def _unigram(lists: Metadata, prefix: bool, trims: bool, charsmap: bytes) -> Metadata:
    keys = {"model": "t5", "pre": "default", **lists}
    keys |= {"add_space_prefix": prefix, "remove_extra_whitespaces": trims}
    return keys | {"precompiled_charsmap": np.frombuffer(charsmap, np.uint8)} if charsmap else keys


def _from_unigram_json(document: dict[str, Any], rows: int) -> Metadata:
    """Convert T5's tokenizer.json, as ComfyUI and diffusers ship it."""
    model, normalizer = document["model"], document["normalizer"] or {}
    _require_rows(len(model["vocab"]), rows)
    kinds = {token["id"]: TokenType.CONTROL for token in document["added_tokens"]}
    kinds[model["unk_id"]] = TokenType.UNKNOWN
    tokens = {
        number: _Token(text.encode(), score, kinds.get(number, TokenType.NORMAL))
        for number, (text, score) in enumerate(model["vocab"])
    }
    steps = normalizer.get("normalizers", [normalizer])
    charsmap = "".join(step.get("precompiled_charsmap") or "" for step in steps)
    return _unigram(_token_lists(tokens, rows), True, True, base64.b64decode(charsmap))


def _pre_tokenizer_name(document: dict[str, Any]) -> str:
    """Return llama.cpp's name for the pre-tokenizer of a tokenizer.json.

    The converter knows real vocabularies by a hash. This goes by how they cut a text.
    """
    only_splits = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    only_splits["pre_tokenizer"] = document["pre_tokenizer"]
    if original := tokenizers.Tokenizer.from_str(json.dumps(only_splits)).pre_tokenizer:
        cut = original.pre_tokenize_str(_PROBE)
        for name in (*_USUAL_PRE_TOKENIZERS, *RULES):
            if pre_tokenizer(RULES[name]).pre_tokenize_str(_PROBE) == cut:
                return name
    raise ValueError("it has no tokenizer.model, and cuts words by no rules that llama.cpp names")


def _from_bpe(vocab: dict[str, int], pre: str, rows: int, added: dict[int, _Token]) -> Metadata:
    _require_rows(len(vocab), rows)
    tokens = {n: _Token(text.encode(), 0.0, TokenType.NORMAL) for text, n in vocab.items()}
    return {"model": "gpt2", "pre": pre, **_token_lists(tokens | added, rows, with_scores=False)}


def _vocabulary_in(folder: Path, rows: int) -> Metadata:
    loose = _json_in(folder, "added_tokens.json")
    added = {n: _added_token(text) for text, n in loose.items()}
    added |= _added_tokens(_listed_tokens(folder))
    for name in _SPIECE_FILES:
        if (folder / name).is_file():
            return _from_spiece((folder / name).read_bytes(), rows, added)
    if document := _json_in(folder, "tokenizer.json"):
        if document["model"].get("type") == "Unigram" or "unk_id" in document["model"]:
            return _from_unigram_json(document, rows)
        added |= _added_tokens({token["id"]: token for token in document["added_tokens"]})
        return _from_bpe(document["model"]["vocab"], _pre_tokenizer_name(document), rows, added)
    # Without a tokenizer.json, only the class says how words are cut.
    if not _json_in(folder, "tokenizer_config.json")["tokenizer_class"].startswith("Qwen2"):
        raise ValueError("it has no tokenizer.json")
    return _from_bpe(_json_in(folder, "vocab.json"), "qwen2", rows, added)


def _in_folder(folder: Path, rows: int) -> Metadata:
    keys = _vocabulary_in(folder, rows)
    special = SpecialVocab(folder, load_merges=keys["model"] == "gpt2", n_vocab=rows)
    # It looks a special token's text up only in tokenizer.json.
    config = _json_in(folder, "tokenizer_config.json")
    for number, entry in _listed_tokens(folder).items():
        for role in special.special_token_types:
            if config.get(f"{role}_token") == entry["content"] and number < rows:
                special.special_token_ids.setdefault(role, number)
    scratch = GGUFWriter(None, "")
    special.add_to_gguf(scratch, quiet=True)
    found = {key: each.value for key, each in scratch.kv_data[0].items() if "tokenizer" in key}
    return _prefixed(keys) | {
        key: Strings.of([text.encode() for text in value]) if isinstance(value, list) else value
        for key, value in found.items()
    }


def _in_proto(proto: bytes, rows: int) -> Metadata:
    model = SentencePieceProcessor(model_proto=proto)
    ids = {
        "bos_token_id": model.bos_id(),
        "eos_token_id": model.eos_id(),
        "unknown_token_id": model.unk_id(),
        "padding_token_id": model.pad_id(),
    }
    return _prefixed(_from_spiece(proto, rows, {}) | {key: n for key, n in ids.items() if n >= 0})


def _prefixed(keys: Metadata) -> Metadata:
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tokenizer_metadata(path: StrPath, rows: int, proto: bytes | None = None) -> Metadata:
    """Return the `tokenizer.*` keys of the folder at `path`, or of that file's `proto`.

    `rows` is the length of the model's embedding.
    """
    try:
        return _in_folder(Path(path), rows) if proto is None else _in_proto(proto, rows)
    except Exception as error:  # `tokenizers` raises no narrower class.
        if is_out_of_memory(error):
            raise
        why = brief(error if type(error) is ValueError else repr(error))
        raise GGUFError(path, f"the tokenizer cannot be used: {why}", USE_LIKE) from error
