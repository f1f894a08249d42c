"""Gemma 1 to 3. The converter adds 1 to every norm weight."""

from __future__ import annotations

from dataclasses import replace

from .schema import BLOCK, HEAD, QK_NORMS, Family, Projector, blocks, decoder, under

SANDWICH = BLOCK | {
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
        **under("v.blk.{}.", "vision_model.encoder.layers.{}.", _SIGLIP_BLOCK),
    },
    undo=("unswap_ffn", "lower_norms"),
)

GEMMA = Family(
    name="Gemma",
    architectures=("gemma",),
    host=(),
    names=decoder(BLOCK),
    extra=HEAD,
    undo=("split_qkv", "lower_norms"),
    payload="spiece_model",
)
GEMMA2 = replace(
    GEMMA, name="Gemma 2", architectures=("gemma2",), host=("GEMMA_2",), names=decoder(SANDWICH)
)
GEMMA3 = replace(
    GEMMA2,
    name="Gemma 3",
    architectures=("gemma3",),
    host=("GEMMA_3",),
    extra=HEAD | blocks(QK_NORMS),
    undo=(*GEMMA.undo, "restore_spare_rows"),
    projectors=(SIGLIP,),
)

FAMILIES = (GEMMA, GEMMA2, GEMMA3)
