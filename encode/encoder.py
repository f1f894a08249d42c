"""Runs a GGUF text encoder in transformers, in batches of prompts of like length."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from ..container import part_paths, read_gguf
from ..errors import GGUFError
from ..families.detect import IdentifiedFile, identify
from ..hf.batches import Batch, batch_tokens, by_length, require_embeddings, token_ids
from ..hf.config import supported_family
from ..hf.model import hidden_states_of_batch, load_model, padded_hidden_states
from ..hf.tokenizer import transformers_tokenizer
from ..quant.backends.selection import suggest_llvmlite
from ..quant.matmuls import EXACT, as_setting
from ..storage.cache import EncodingCache
from ..storage.fingerprints import file_digest
from ..storage.inputs import InputFiles
from ..vocab import load_tokenizer
from ..vocab.chat import as_user_turn
from .bulk import Encoded


def _load(
    encoder: IdentifiedFile, device: torch.device, layer: int, matmul: str
) -> transformers.PreTrainedModel:
    """Load the model, and refuse a layer that it does not have."""
    model = load_model(encoder, device, matmul)
    layers = model.config.num_hidden_layers
    if not -layers - 1 <= layer <= layers:
        remedy = f"Choose from {-layers - 1} to {layers}."
        raise GGUFError(encoder.file.path, f"there is no layer {layer}", remedy)
    suggest_llvmlite(device)
    return model


class TransformersEncoder:
    """A `bulk.Encoder` that gives hidden states.

    Those are not ComfyUI's conditioning, so it has no cache to fill.
    """

    cache: EncodingCache | None = None

    def __init__(
        self, path: str, layer: int, chat: bool, device: torch.device, matmul: str = EXACT
    ) -> None:
        self.files = InputFiles.watching(part_paths(path))
        encoder = identify(read_gguf(path))
        supported_family(encoder)
        self.path, self.layer, self.chat, self.device = path, layer, chat, device
        self.tokenizer = load_tokenizer(encoder.file)
        token_ids(self.tokenizer, "", chat)  # Without chat markers, no prompt could be encoded.
        self.model = _load(encoder, device, layer, matmul)
        self.options: dict[str, Any] = {"layer": layer, "chat": chat} | as_setting(matmul)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Return all that decides the results. The model is hashed only when this is asked for."""
        files = [{"encoder": list(map(file_digest, part_paths(self.path))), "mmproj": []}]
        return {"files": files} | self.options

    def count_tokens(self, prompt: str) -> int:
        ids = token_ids(self.tokenizer, prompt, self.chat)
        require_embeddings(self.tokenizer, [ids], len(self.model.get_input_embeddings().weight))
        return len(ids)

    def is_changed_by_syntax(self, prompt: str) -> bool:
        return False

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


class PaddedEncoder(TransformersEncoder):
    """A `bulk.Encoder` that pads and cuts each prompt to one length, as pipelines and trainers do.

    It has their tokenizer too. Without `mask`, the model attends to padding, as Flux's T5 does.
    """

    def __init__(self, length: int, mask: bool, path: str, *arguments: Any) -> None:
        super().__init__(path, *arguments)
        self.length, self.mask = length, mask
        self.options |= {"pad_to": length, "mask": mask}
        self._padder = transformers_tokenizer(self.tokenizer.vocab.file)
        self._padder.padding_side, self._padder.model_max_length = "right", sys.maxsize
        if self._padder.pad_token is None:
            raise GGUFError(path, "its tokenizer has no token to pad with", "Leave out --pad-to.")
        if length <= (added := self._padder.num_special_tokens_to_add()):
            found = f"{length} tokens leave no room for a prompt"
            raise GGUFError("--pad-to", found, f"Give more than {added}.")

    def _text(self, prompt: str) -> str:
        return as_user_turn(self.tokenizer, prompt) if self.chat else prompt

    def is_cut(self, prompt: str) -> bool:
        return len(self._padder.encode(self._text(prompt))) > self.length

    def count_tokens(self, prompt: str) -> int:
        ids = self._padder.encode(self._text(prompt))
        rows = len(self.model.get_input_embeddings().weight)
        require_embeddings(self.tokenizer, [ids, [self._padder.pad_token_id]], rows)
        return self.length if ids else 0

    def encode(self, prompts: Sequence[str]) -> list[Encoded]:
        encoded = []
        for group in by_length([self.length] * len(prompts), batch_tokens(self.device)):
            texts = [self._text(prompts[at]) for at in group]
            sizes = {"padding": "max_length", "truncation": True, "max_length": self.length}
            inputs = self._padder(texts, **sizes, return_tensors="pt")
            ids, masks = inputs["input_ids"], inputs["attention_mask"]
            seen = masks.bool() if self.mask else torch.ones_like(masks, dtype=torch.bool)
            states = padded_hidden_states(self.model, Batch(ids, seen), self.layer)
            batch = {"hidden_states": states, "input_ids": ids, "attention_mask": masks}
            for at in range(len(group)):
                encoded.append(Encoded({name: each[at].clone() for name, each in batch.items()}))
        return encoded
