"""Llama and Mistral. The converter interleaves the two halves of each Q and K head."""

from __future__ import annotations

from dataclasses import replace

from .schema import BLOCK, HEAD, Family, cut_to, decoder

LLAMA = Family(
    name="Llama",
    architectures=("llama",),
    host=("LLAMA3",),
    names=decoder(BLOCK),
    extra=HEAD,
    undo=("split_qkv", "unpermute_qk"),
)
MISTRAL = replace(
    LLAMA,
    name="Mistral",
    architectures=("llama", "mistral3"),
    host=("MISTRAL3", "MINISTRAL"),
    matches=lambda file: (
        file.architecture == "mistral3"
        or file.get("tokenizer.ggml.pre", "") in ("tekken", "pixtral")
    ),
    lacks=cut_to(30),
    payload="tekken_model",
)

FAMILIES = (MISTRAL, LLAMA)
