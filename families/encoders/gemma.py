"""Gemma 1 to 3, and Gemma 3's vision tower."""

from __future__ import annotations

from dataclasses import replace

from ...vocab.tokenizer_files import SPIECE_MODEL
from ..fixups import pad_gemma3_embeddings, split_fused_qkv, unswap_ffn
from ..schema import BLOCK, LM_HEAD, QK_NORMS, Family, Projector, decoder, in_each_block, prefixed
from ..steps import AddOneToNorms

# From Gemma 2 on, the attention and the MLP each have a norm before and after them.
GEMMA2_BLOCK = BLOCK | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}

_SIGLIP_BLOCK = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}

SIGLIP = Projector(
    name="Gemma 3 vision",
    projector_type="gemma3",
    output=("mm.input_projection.weight", -1),
    names={
        "v.patch_embd": "vision_model.embeddings.patch_embedding",
        "v.position_embd": "vision_model.embeddings.position_embedding",
        "v.post_ln": "vision_model.post_layernorm",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        **prefixed("v.blk.{}.", "vision_model.encoder.layers.{}.", _SIGLIP_BLOCK),
    },
    converter_steps=(AddOneToNorms(),),
    read_fixups=(unswap_ffn,),
)

GEMMA = Family(
    name="Gemma",
    architectures=("gemma",),
    te_model_prefixes=(),
    names=decoder(BLOCK),
    optional_names=LM_HEAD,
    converter_steps=(AddOneToNorms(),),
    read_fixups=(split_fused_qkv,),
    tokenizer=SPIECE_MODEL,
)
GEMMA2 = replace(
    GEMMA,
    name="Gemma 2",
    architectures=("gemma2",),
    te_model_prefixes=("GEMMA_2",),
    names=decoder(GEMMA2_BLOCK),
)
GEMMA3 = replace(
    GEMMA2,
    name="Gemma 3",
    architectures=("gemma3",),
    te_model_prefixes=("GEMMA_3",),
    optional_names=LM_HEAD | in_each_block(QK_NORMS),
    read_fixups=(split_fused_qkv, pad_gemma3_embeddings),
    projectors=(SIGLIP,),
)

FAMILIES = (GEMMA, GEMMA2, GEMMA3)
