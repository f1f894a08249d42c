"""T5, UMT5 and Pile-T5. The converter changes no values, and one architecture serves them all."""

from __future__ import annotations

from dataclasses import replace

from ...container import GGUFFile
from ...vocab.tokenizer_files import SPIECE_MODEL
from ..schema import Family, prefixed


def _names(feed_forward: dict[str, str]) -> dict[str, str]:
    attention = {"attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_o": "o"}
    block = {
        **prefixed("", "0.SelfAttention.", attention | {"attn_rel_b": "relative_attention_bias"}),
        **prefixed("", "1.DenseReluDense.", feed_forward | {"ffn_down": "wo"}),
        "attn_norm": "0.layer_norm",
        "ffn_norm": "1.layer_norm",
    }
    outer = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"}
    return outer | prefixed("enc.blk.{}.", "encoder.block.{}.layer.", block)


def _is_umt5(file: GGUFFile) -> bool:
    """T5 has a relative position bias in its first block alone, and UMT5 has one in each."""
    names = (name for name in file.tensors if name.startswith("enc.blk."))
    return any("attn_rel_b" in name and not name.startswith("enc.blk.0.") for name in names)


def _is_pile(file: GGUFFile) -> bool:
    """Pile-T5 is a UMT5 with Llama's tokenizer."""
    return _is_umt5(file) and file.get("tokenizer.ggml.model", "") == "llama"


T5 = Family(
    name="T5 v1.1",
    architectures=("t5", "t5encoder"),
    te_model_prefixes=("T5_XXL", "T5_BASE", "BYT5"),
    names=_names({"ffn_gate": "wi_0", "ffn_up": "wi_1"}),
    may_omit=lambda file, entry, block: block > 0 and entry.endswith("attn_rel_b"),
    ignored=r"dec\..*|output\.weight",
)
T5_UNGATED = replace(
    T5,
    name="T5 v1.0",
    names=_names({"ffn_up": "wi"}),
    matches=lambda file: not any(".ffn_gate." in name for name in file.tensors),
)
UMT5 = replace(
    T5,
    name="UMT5",
    te_model_prefixes=("T5_XXL", "T5_BASE"),
    may_omit=lambda file, entry, block: False,
    matches=_is_umt5,
    tokenizer=SPIECE_MODEL,
)
PILE_T5 = replace(
    UMT5, name="Pile-T5", te_model_prefixes=("T5_XL",), matches=_is_pile, tokenizer=None
)

FAMILIES = (T5_UNGATED, PILE_T5, UMT5, T5)
