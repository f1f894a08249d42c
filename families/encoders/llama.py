"""Llama and Mistral. Their tensor names are the same, so the tokenizer tells them apart."""

from __future__ import annotations

from dataclasses import replace

from ...vocab.tokenizer_files import TEKKEN_MODEL
from ..fixups import split_fused_qkv
from ..schema import BLOCK, LM_HEAD, Family, decoder, no_final_norm_if_cut_to
from ..steps import PermuteQK

LLAMA = Family(
    name="Llama",
    architectures=("llama",),
    te_model_prefixes=("LLAMA3",),
    names=decoder(BLOCK),
    optional_names=LM_HEAD,
    converter_steps=(PermuteQK(),),
    read_fixups=(split_fused_qkv,),
)
MISTRAL = replace(
    LLAMA,
    name="Mistral",
    architectures=("llama", "mistral3"),
    te_model_prefixes=("MISTRAL3", "MINISTRAL"),
    matches=lambda file: (
        file.architecture == "mistral3"
        or file.get("tokenizer.ggml.pre", "") in ("tekken", "pixtral")
    ),
    may_omit=no_final_norm_if_cut_to(30),  # As Flux.2's is.
    tokenizer=TEKKEN_MODEL,
)

FAMILIES = (MISTRAL, LLAMA)
