"""Gemma 4 with its vision and audio towers.

llama.cpp's converter (`Gemma4Model`) changes no values of the language model: unlike those of Gemma
1 to 3, its norms are stored as they were. A layer that reuses earlier K and V has none of its own.

`Gemma4VisionAudioModel` changes the towers in four ways:

1. It stores the limits of each clipped Linear as vectors of one value.
2. It applies the softplus to the audio attention's `per_dim_scale`.
3. It drops the middle axis of the depthwise convolutions.
4. It stores the Linear over a patch as a Conv2d.

The 12B model has embedders in place of towers. `Gemma4UnifiedVisionAudioModel` exchanges two axes
of their position embedding, and orders a patch's values colour by colour.
"""

from __future__ import annotations

import numpy as np

from ...container import GGUFFile
from ...vocab.tokenizer_files import TOKENIZER_JSON
from ..clip_type_entry import ClipTypeEntry
from ..fixups import split_fused_qkv
from ..schema import (
    LM_HEAD,
    MLP,
    QK_NORMS,
    Family,
    OllamaLayout,
    Projector,
    decoder,
    in_each_block,
    prefixed,
)
from ..steps import SqueezeConv1d
from ..vision_steps import (
    CLIP_LIMIT_SUFFIXES,
    PatchChannelsFirst,
    PatchLinearAsConv,
    SoftplusPerDimScale,
    TransposePositions,
    UnsqueezeClipLimits,
)
from .gemma import GEMMA2_BLOCK


def _linears(clipped: dict[str, str]) -> dict[str, str]:
    """Return the names of the Linears inside ComfyUI's `ClippedLinear`, beside its limits."""
    return {stored: key + ".linear" for stored, key in clipped.items()}


def _clip_limits(clipped: dict[str, str]) -> dict[str, str]:
    return {
        f"{stored}.{limit}": f"{key}.{limit}"
        for stored, key in clipped.items()
        for limit in CLIP_LIMIT_SUFFIXES
    }


_QKV = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"}
_VISION_CLIPPED = _QKV | MLP | {"attn_out": "self_attn.o_proj"}
_VISION_NORMS = QK_NORMS | {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_AUDIO_CLIPPED = _QKV | {
    "attn_out": "self_attn.post",
    "conv_pw1": "lconv1d.linear_start",
    "conv_pw2": "lconv1d.linear_end",
    "ffn_up": "feed_forward1.ffw_layer_1",
    "ffn_down": "feed_forward1.ffw_layer_2",
    "ffn_up_1": "feed_forward2.ffw_layer_1",
    "ffn_down_1": "feed_forward2.ffw_layer_2",
}
_AUDIO_BLOCK = {
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "conv_norm": "lconv1d.pre_layer_norm",
    "norm_conv": "lconv1d.conv_norm",
    "ffn_norm": "feed_forward1.pre_layer_norm",
    "ffn_post_norm": "feed_forward1.post_layer_norm",
    "ffn_norm_1": "feed_forward2.pre_layer_norm",
    "ffn_post_norm_1": "feed_forward2.post_layer_norm",
    "ln2": "norm_out",
}
_SUBSAMPLER = {
    **{f"conv1d.{n}": f"layer{n}.conv" for n in (0, 1)},
    **{f"conv1d.{n}.norm": f"layer{n}.norm" for n in (0, 1)},
    "input_projection": "input_proj_linear",
}
_VISION_PROJECTION = {"mm.input_projection": "multi_modal_projector.embedding_projection"}
_AUDIO_PROJECTION = {"mm.a.input_projection": "audio_projector.embedding_projection"}
_VISION_LAYER = ("v.blk.{}.", "vision_model.encoder.layers.{}.")
_AUDIO_LAYER = ("a.blk.{}.", "audio_model.layers.{}.")

TOWERS = Projector(
    name="Gemma 4 vision and audio",
    projector_type="gemma4v",
    output=("mm.input_projection.weight", 0),
    names={
        **_VISION_PROJECTION,
        "v.patch_embd": "vision_model.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_model.patch_embedder.position_embedding_table",
        **prefixed(*_VISION_LAYER, _linears(_VISION_CLIPPED) | _VISION_NORMS),
        **_AUDIO_PROJECTION,
        "a.pre_encode.out": "audio_model.output_proj",
        **prefixed("a.", "audio_model.subsample_conv_projection.", _SUBSAMPLER),
        **prefixed(*_AUDIO_LAYER, _linears(_AUDIO_CLIPPED) | _AUDIO_BLOCK),
    },
    optional_names={
        "v.std_bias": "vision_model.std_bias",
        "v.std_scale": "vision_model.std_scale",
        **prefixed(*_VISION_LAYER, _clip_limits(_VISION_CLIPPED)),
        **prefixed(*_AUDIO_LAYER, _clip_limits(_AUDIO_CLIPPED)),
    },
    may_omit=lambda file, entry, _: (
        entry.startswith(("a.", "mm.a.")) and "clip.audio.projector_type" not in file.metadata
    ),
    converter_steps=(
        UnsqueezeClipLimits(),
        SoftplusPerDimScale(),
        SqueezeConv1d("conv_dw"),
        PatchLinearAsConv(),
    ),
)

_EMBEDDER = {
    "patch_norm.1": "patch_ln1",
    "patch_embd": "patch_dense",
    "patch_norm.2": "patch_ln2",
    "position_embd.weight": "pos_embedding",
    "patch_norm.3": "pos_norm",
}

EMBEDDERS = Projector(
    name="Gemma 4 12B vision and audio",
    projector_type="gemma4uv",
    output=("mm.input_projection.weight", 0),
    names=_VISION_PROJECTION | prefixed("v.", "vision_model.", _EMBEDDER),
    optional_names=_AUDIO_PROJECTION,
    converter_steps=(TransposePositions(), PatchChannelsFirst()),
)


def _reuses_keys_or_values(file: GGUFFile, entry: str, block: int) -> bool:
    """Tell whether a block is right to lack its K or V.

    The last layers reuse earlier keys and values, and large models' global layers use K as V.
    """
    shared = file.get("{arch}.attention.shared_kv_layers", 0)
    if shared and block >= file.count("{arch}.block_count") - shared:
        return entry.endswith(("attn_k", "attn_v", "attn_k_norm"))
    sliding = file.metadata.get("gemma4.attention.sliding_window_pattern")
    is_global = isinstance(sliding, np.ndarray) and block < len(sliding) and not sliding[block]
    return is_global and entry.endswith("attn_v")


_PER_LAYER = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}

GEMMA4 = Family(
    name="Gemma 4",
    architectures=("gemma4",),
    names=decoder(GEMMA2_BLOCK),
    optional_names={
        **LM_HEAD,
        **in_each_block(QK_NORMS | _PER_LAYER),
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    may_omit=_reuses_keys_or_values,
    read_fixups=(split_fused_qkv,),
    projectors=(TOWERS, EMBEDDERS),
    ollama=OllamaLayout(merges_model="gemma4"),
    te_model_prefixes=("GEMMA_4",),
    tokenizer=TOKENIZER_JSON,
    clip_types=(
        ClipTypeEntry(
            "Text generation", "Gemma 4 E2B, E4B, 12B, 31B", width=(1536, 2560, 3840, 5376)
        ),
        ClipTypeEntry(
            "LTX-2.5", "Gemma 4 12B", width=3840, types=("ltxv",), beside="LTX's projection"
        ),
    ),
)
