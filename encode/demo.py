"""Real weights through a GGUF file, beside the original, for `lazygguf demo`."""

from __future__ import annotations

import base64
import json
import os
import time
from pathlib import Path

import gguf
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tqdm import tqdm

from ..container import read_gguf
from ..errors import GGUFError, brief
from ..families.detect import identify
from ..families.report_text import size_text
from ..vocab import load_tokenizer
from .model import hidden_states, load_model

MODEL = "google-t5/t5-base"
PROMPT = "A red fox asleep on a mossy stone, in the first light of morning."


def download() -> Path:
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    try:
        # By name, because a mirror of the hub may not list a model's files.
        paths = [hf_hub_download(MODEL, name) for name in files]
        return Path(paths[0]).parent
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise GGUFError(
            MODEL,
            f"the download failed ({brief(error)})",
            "Check the connection to huggingface.co.",
        ) from error


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    document = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    pieces, scores = zip(*document["model"]["vocab"], strict=True)
    kinds = {
        "<pad>": gguf.TokenType.CONTROL,
        "</s>": gguf.TokenType.CONTROL,
        "<unk>": gguf.TokenType.UNKNOWN,
    }
    writer.add_tokenizer_model("t5")
    writer.add_token_list(pieces)
    writer.add_token_scores(scores)
    writer.add_token_types([kinds.get(piece, gguf.TokenType.NORMAL) for piece in pieces])
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    writer.add_precompiled_charsmap(
        base64.b64decode(document["normalizer"]["precompiled_charsmap"])
    )
    writer.add_eos_token_id(pieces.index("</s>"))


def write_gguf(folder: Path, path: Path) -> None:
    """The encoder of the T5 in `folder`, with its matrices in Q8_0."""
    config = json.loads((folder / "config.json").read_text("utf-8"))
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer = gguf.GGUFWriter(path, "t5encoder")
    writer.add_name(MODEL)
    writer.add_block_count(config["num_layers"])
    writer.add_embedding_length(config["d_model"])
    writer.add_head_count(config["num_heads"])
    writer.add_layer_norm_rms_eps(config["layer_norm_epsilon"])
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, config["num_layers"])
    with safe_open(folder / "model.safetensors", "np") as original:
        stored = {key: names.get_name(key, (".weight",)) for key in original.keys()}  # noqa: SIM118
        for key in tqdm([key for key in stored if stored[key]], "Quantizing", unit="tensor"):
            name, values = str(stored[key]), original.get_tensor(key)
            if values.ndim == 2 and "attn_rel_b" not in name:
                writer.add_tensor(name, gguf.quantize(values, q8), raw_dtype=q8)
            else:
                writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare(folder: Path, path: str) -> str:
    """Encode one prompt with the GGUF file and with the original in `folder`, and report on it."""
    start, encoder = time.perf_counter(), identify(read_gguf(path))
    ids = load_tokenizer(encoder.file).encode(PROMPT)
    model = load_model(encoder, torch.device("cpu"))
    loaded = time.perf_counter()
    ours = hidden_states(model, ids)
    encoded = time.perf_counter()
    original = transformers.T5EncoderModel.from_pretrained(folder)
    theirs = hidden_states(original, ids)
    similarity = torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0)
    packed_size = size_text(os.path.getsize(path))
    dense_size = size_text(sum(parameter.nbytes for parameter in original.parameters()))
    return (
        f"Prompt:      {PROMPT} ({len(ids)} tokens)\n"
        f"Size:        {packed_size} as Q8_0, {dense_size} as the original encoder\n"
        f"Time:        {loaded - start:.2f} s to load, {encoded - loaded:.2f} s to encode\n"
        f"Similarity:  {similarity:.5f} (cosine, to the original's hidden states)"
    )
