"""Real weights through a GGUF file, beside the original, for `lazygguf demo`."""

from __future__ import annotations

import os
import time
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from ..container import read_gguf
from ..errors import GGUFError, StrPath, brief
from ..families.detect import identify
from ..hf.model import hidden_states, load_model
from ..storage.sizes import size_text
from ..vocab import load_tokenizer
from .planning import Options
from .progress import Progress, no_progress
from .sources import open_model
from .write import quantize

MODEL = "google-t5/t5-base"
MIX = "Q8_0"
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


def write_gguf(
    folder: Path,
    path: StrPath,
    mix: str = MIX,
    force: bool = False,
    progress: Progress = no_progress,
) -> None:
    quantize(open_model(folder), os.fspath(path), Options(mix, force=force), progress)


def compare_with_original(folder: Path, path: str, mix: str) -> str:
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
        f"Size:        {packed_size} as {mix}, {dense_size} as the original encoder\n"
        f"Time:        {loaded - start:.2f} s to load, {encoded - loaded:.2f} s to encode\n"
        f"Similarity:  {similarity:.5f} (cosine, to the original's hidden states)"
    )
