"""Gemma 1 to 3, and Gemma 3's vision tower.

llama.cpp's converter (`GemmaModel`, `Gemma2Model`, `Gemma3Model`) changes them in four ways:

1. It adds 1 to the weight of each RMSNorm, since Gemma multiplies by 1 + w. The projector's
   `soft_emb_norm` is one of those.
2. It leaves out the head, which is tied to the embedding.
3. It may cut off the 64 rows of Gemma 3's embedding that no token reaches.
4. It does not record the scale of the queries, which llama.cpp derives from the number of layers.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...container import GGUFMetadata
from ...vocab.tokenizer_files import SPIECE_MODEL
from ..clip_type_entry import ClipTypeEntry, DiffusionModel
from ..configs import Config, DecoderMapping, Shapes, sizes_to_gguf
from ..editable_weights import EditableWeights
from ..fixups import split_fused_qkv, unswap_ffn
from ..readings import Reading
from ..schema import (
    BLOCK,
    LM_HEAD,
    QK_NORMS,
    Family,
    OllamaLayout,
    Projector,
    decoder,
    first_block_has,
    in_each_block,
    prefixed,
)
from ..steps import AddOneToNorms
from ..vaes import FLUX_VAE, NO_VAE

# The rows of Gemma 3's embedding that a token can reach, and all its rows.
_GEMMA3_TOKENS, _GEMMA3_ROWS = 262_144, 262_208
_TIED_HEAD = r"lm_head\.weight"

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


class Gemma2Mapping(DecoderMapping):
    """Gemma 2's config, with its soft caps and its sliding window. No RoPE key is stored."""

    def to_gguf(self, config: Config, shapes: Shapes) -> Config:
        return sizes_to_gguf({"head_dim": 256} | config, shapes) | {
            "attn_logit_softcapping": float(config.get("attn_logit_softcapping", 50)),
            "final_logit_softcapping": float(config.get("final_logit_softcapping", 30)),
            "attention.sliding_window": int(config.get("sliding_window", 4096)),
        }

    def from_gguf(self, file: GGUFMetadata, shapes: Shapes) -> Config:
        config = super().from_gguf(file, shapes)
        width, heads = config["hidden_size"], config["num_attention_heads"]
        is_27b = config["num_hidden_layers"] == 46 or (width, heads) == (4608, 32)
        return config | {
            "query_pre_attn_scalar": width // heads if is_27b else config["head_dim"],
            "attn_logit_softcapping": file.get("{arch}.attn_logit_softcapping", 50.0),
            "sliding_window": file.count("{arch}.attention.sliding_window", 4096),
            "attn_implementation": "eager",  # The only one that caps the attention logits.
        }


class Gemma3Mapping(DecoderMapping):
    """Gemma 3's config, whose sliding-window layers have a RoPE base of their own."""

    def to_gguf(self, config: Config, shapes: Shapes) -> Config:
        config = {"head_dim": 256, "max_position_embeddings": 131072, "rope_theta": 1e6} | config
        local = (config.get("rope_parameters") or {}).get("sliding_attention", {})
        local_base = local.get("rope_theta") or config.get("rope_local_base_freq", 10_000)
        keys = super().to_gguf(config, shapes) | {
            "rope.freq_base_swa": float(local_base),
            "attention.sliding_window": int(config.get("sliding_window", 4096)),
        }
        if cap := config.get("final_logit_softcapping"):
            keys["final_logit_softcapping"] = float(cap)
        return keys

    def from_gguf(self, file: GGUFMetadata, shapes: Shapes) -> Config:
        config = super().from_gguf(file, shapes)
        width, heads = config["hidden_size"], config["num_attention_heads"]
        is_27b = config["num_hidden_layers"] == 62
        return config | {
            "query_pre_attn_scalar": width // heads if is_27b else config["head_dim"],
            "rope_local_base_freq": file.get("{arch}.rope.freq_base_swa", 10_000.0),
            "sliding_window": file.count("{arch}.attention.sliding_window", 1024),
        }

    def from_comfyui(self, fields: Mapping[str, Any]) -> Config:
        global_base, local_base = fields["rope_theta"]
        return super().from_comfyui(fields) | {
            "rope_theta": global_base,
            "rope_local_base_freq": local_base,
            "rope_scaling": {"type": "linear", "factor": fields["rope_scale"][0]},
            "sliding_window": fields["sliding_attention"][0],
        }


def _pad_embedding(weights: EditableWeights, hparams: GGUFMetadata) -> None:
    """Add the rows that `Gemma3Model.modify_tensors` cut off, because ComfyUI wants them all."""
    if _GEMMA3_TOKENS <= len(weights["token_embd.weight"]) < _GEMMA3_ROWS:
        weights.pad_rows("token_embd.weight", _GEMMA3_ROWS)


GEMMA = Family(
    name="Gemma",
    architectures=("gemma",),
    names=decoder(BLOCK),
    optional_names=LM_HEAD,
    converter_steps=(AddOneToNorms(),),
    read_fixups=(split_fused_qkv,),
    hf_class="GemmaModel",
    unused_keys=_TIED_HEAD,
    te_model_prefixes=(),
    tokenizer=SPIECE_MODEL,
)

GEMMA2 = Family(
    name="Gemma 2",
    readings=(Reading("Lumina 2", 2304, layers=(-2,)),),
    architectures=("gemma2",),
    names=decoder(GEMMA2_BLOCK),
    optional_names=LM_HEAD,
    converter_steps=(AddOneToNorms(),),
    read_fixups=(split_fused_qkv,),
    hf_class="Gemma2Model",
    hf_model_types=("gemma2",),
    hf_config=Gemma2Mapping(transformer_type="gemma2"),
    matches_keys=first_block_has("pre_feedforward_layernorm.weight"),
    unused_keys=_TIED_HEAD,
    te_model_prefixes=("GEMMA_2",),
    tokenizer=SPIECE_MODEL,
    clip_types=(
        ClipTypeEntry(
            "Lumina 2, PixelDiT",
            "Gemma 2 2B",
            width=2304,
            types=("lumina2", "pixeldit"),
            diffusion_models=(
                DiffusionModel("Lumina2", "Lumina 2", FLUX_VAE, "lumina2", {"cap_feat_dim": 2304}),
                DiffusionModel("PixelDiTT2I", "PixelDiT", NO_VAE, "pixeldit"),
            ),
        ),
    ),
)

GEMMA3 = Family(
    name="Gemma 3",
    readings=(Reading("NetaLumina", 2560, layers=(-2,)), Reading("LTX-2", 3840, layers=None)),
    architectures=("gemma3",),
    names=decoder(GEMMA2_BLOCK),
    optional_names=LM_HEAD | in_each_block(QK_NORMS),
    converter_steps=(AddOneToNorms(),),
    read_fixups=(split_fused_qkv, _pad_embedding),
    trims_embedding=True,
    projectors=(SIGLIP,),
    ollama=OllamaLayout(tower=SIGLIP),
    hf_class="Gemma3TextModel",
    hf_model_types=("gemma3",),
    hf_config=Gemma3Mapping(transformer_type="gemma3"),
    matches_keys=first_block_has("pre_feedforward_layernorm.weight", "self_attn.q_norm.weight"),
    unused_keys=_TIED_HEAD,
    te_model_prefixes=("GEMMA_3",),
    tokenizer=SPIECE_MODEL,
    clip_types=(
        ClipTypeEntry(
            "NetaLumina, text generation",
            "Gemma 3 4B",
            width=2560,
            types=("lumina2",),
            diffusion_models=(
                DiffusionModel(
                    "Lumina2", "Lumina 2 for Gemma 3", FLUX_VAE, settings={"cap_feat_dim": 2560}
                ),
            ),
        ),
        ClipTypeEntry(
            "NewBie",
            "Gemma 3 4B",
            width=2560,
            types=("newbie",),
            beside="Jina CLIP 2",
            uses_mmproj=False,
            diffusion_models=(
                DiffusionModel(
                    "Lumina2",
                    "NewBie",
                    FLUX_VAE,
                    settings={"cap_feat_dim": 2560, "clip_text_dim": 1024},
                ),
            ),
        ),
        ClipTypeEntry(
            "LTX-2",
            "Gemma 3 12B",
            width=3840,
            types=("ltxv",),
            beside="LTX's projection",
            download="unsloth/gemma-3-12b-it-GGUF",
            diffusion_models=(
                DiffusionModel(
                    "LTXAV",
                    "LTX-2",
                    "the video and audio VAEs of the same LTX-2 release",
                    encoders="{encoder} (Gemma 4 12B for LTX-2.5) and {beside}",
                ),
            ),
        ),
    ),
)
