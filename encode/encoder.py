"""Runs a GGUF text encoder in transformers: on one prompt at a time, or in batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import transformers

from ..container import part_paths, read_gguf
from ..damage.finding import not_finite
from ..errors import GGUFError
from ..families.detect import IdentifiedFile, identify
from ..hf.batches import batch_tokens, by_length, require_embeddings, token_ids, tokenize_prompts
from ..hf.config import supported_family
from ..hf.model import hidden_states, hidden_states_of_batch, load_model
from ..quant.backends.selection import suggest_llvmlite
from ..storage.cache import EncodingCache
from ..storage.fingerprints import file_digest
from ..vocab import load_tokenizer
from .bulk import Encoded
from .one_file import Encoding


def _load(
    encoder: IdentifiedFile, device: torch.device, layer: int
) -> transformers.PreTrainedModel:
    model = load_model(encoder, device)
    layers = model.config.num_hidden_layers
    if not -layers - 1 <= layer <= layers:
        remedy = f"Choose from {-layers - 1} to {layers}."
        raise GGUFError(encoder.file.path, f"there is no layer {layer}", remedy)
    suggest_llvmlite(device)
    return model


def encode_prompts(
    encoder: IdentifiedFile,
    prompts: Sequence[str],
    device: torch.device,
    layer: int = -1,
    chat: bool = False,
    prompt_file: str | None = None,
) -> Iterator[Encoding]:
    """Check everything and load the model now. Each prompt then runs when its turn comes."""
    path, tokenizer = encoder.file.path, load_tokenizer(encoder.file)
    all_ids = tokenize_prompts(tokenizer, prompts, chat, prompt_file or path)
    model = _load(encoder, device, layer)
    require_embeddings(tokenizer, all_ids, len(model.get_input_embeddings().weight))

    def encode(prompt: str, ids: list[int]) -> Encoding:
        states = hidden_states(model, ids, layer)
        if not states.isfinite().all():
            raise not_finite([path], "If it finds nothing, try --device cpu or another conversion.")
        return Encoding(prompt, ids, states)

    return map(encode, prompts, all_ids)


class TransformersEncoder:
    """A `bulk.Encoder`. Its results are no conditioning, so it has no cache to fill."""

    cache: EncodingCache | None = None

    def __init__(self, path: str, layer: int, chat: bool, device: torch.device) -> None:
        encoder = identify(read_gguf(path))
        supported_family(encoder)
        self.path, self.layer, self.chat, self.device = path, layer, chat, device
        self.tokenizer = load_tokenizer(encoder.file)
        token_ids(self.tokenizer, "", chat)  # Without chat markers, no prompt could be encoded.
        self.model = _load(encoder, device, layer)
        files = [{"encoder": list(map(file_digest, part_paths(path))), "mmproj": []}]
        self.settings = {"files": files, "layer": layer, "chat": chat}

    def count_tokens(self, prompt: str) -> int:
        ids = token_ids(self.tokenizer, prompt, self.chat)
        require_embeddings(self.tokenizer, [ids], len(self.model.get_input_embeddings().weight))
        return len(ids)

    def cache_key(self, prompt: str) -> str:
        return ""

    def encode(self, prompts: Sequence[str]) -> list[Encoded]:
        all_ids = [token_ids(self.tokenizer, prompt, self.chat) for prompt in prompts]
        encoded = {}
        for group in by_length(list(map(len, all_ids)), batch_tokens(self.device)):
            batch = hidden_states_of_batch(self.model, [all_ids[at] for at in group], self.layer)
            for at, states in zip(group, batch, strict=True):
                ids = torch.tensor(all_ids[at])
                encoded[at] = Encoded({"hidden_states": states.clone(), "input_ids": ids})
        return [encoded[at] for at in range(len(prompts))]
