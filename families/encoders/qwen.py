"""Qwen2 to Qwen3.5, and their vision towers. Q and K are not permuted."""

from __future__ import annotations

from dataclasses import replace

from ...container import GGUFFile
from ..fixups import (
    join_vision_qkv,
    split_fused_gated_qkv,
    split_fused_qkv,
    split_merged_patch_frames,
    unswap_ffn,
)
from ..schema import (
    ATTENTION,
    BLOCK,
    LM_HEAD,
    MLP,
    QK_NORMS,
    Family,
    Projector,
    decoder,
    no_final_norm_if_cut_to,
    prefixed,
)
from ..steps import AddOneToNorms, ExponentiateALog, ReorderValueHeads, SqueezeConv1d
from ..vision_steps import NumberDeepstackByLayer, SplitPatchFrames, SplitVisionQKV

_QWEN3_VL_4B_WIDTH, _QWEN3_VL_32B_WIDTH = 2560, 5120


def _tower(outer: dict[str, str], mlp: dict[str, str]) -> dict[str, str]:
    block = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2", **mlp}
    names = {
        "v.patch_embd": "patch_embed.proj",
        **outer,
        **prefixed("v.blk.{}.", "blocks.{}.", block),
    }
    return prefixed("", "visual.", names)


def _has_deepstack(file: GGUFFile) -> bool:
    return any(name.startswith("v.deepstack.") for name in file.tensors)


_MERGER_2 = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
_MERGER_3 = {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}

TOWER_25 = Projector(
    name="Qwen2.5-VL vision",
    projector_type="qwen2.5vl_merger",
    output=("mm.2.weight", 0),
    names=_tower(_MERGER_2, MLP),
    ignored=r"v\.position_embd\.weight",  # Old files have a dummy of this name.
    converter_steps=(SplitVisionQKV(), SplitPatchFrames()),
    read_fixups=(unswap_ffn,),
)
TOWER_2 = replace(
    TOWER_25,
    name="Qwen2-VL vision",
    projector_type="qwen2vl_merger",
    names=_tower(_MERGER_2, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}),
    in_comfyui=False,
)
TOWER_35 = Projector(
    name="Qwen3.5 vision",
    projector_type="qwen3vl_merger",
    matches=lambda file: not _has_deepstack(file),
    output=("mm.2.weight", 0),
    names=_tower(
        _MERGER_3 | {"v.position_embd": "pos_embed"},
        {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    ),
    converter_steps=(SplitPatchFrames(),),
    read_fixups=(join_vision_qkv, split_merged_patch_frames),
)
TOWER_3 = replace(
    TOWER_35,
    name="Qwen3-VL vision",
    matches=_has_deepstack,
    optional_names=prefixed("v.deepstack.{}.", "visual.deepstack_merger_list.{}.", _DEEPSTACK),
    converter_steps=(SplitPatchFrames(), NumberDeepstackByLayer()),
)


def _tower_placeholders(width: int) -> dict[str, tuple[int, ...]]:
    """Without these two keys, `comfy.sd.detect_te_model` takes Qwen3-VL for Qwen3."""
    merger_width = 4096 if width == _QWEN3_VL_4B_WIDTH else 4608
    return {
        "visual.deepstack_merger_list.0.norm.weight": (merger_width,),
        "visual.merger.linear_fc2.weight": (width, merger_width),
    }


_BIASES = {f"attn_{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}

QWEN2 = Family(
    name="Qwen2",
    architectures=("qwen2",),
    te_model_prefixes=("QWEN25",),
    names=decoder(BLOCK | _BIASES),
    optional_names=LM_HEAD,
    read_fixups=(split_fused_qkv,),
)
QWEN2_VL = replace(
    QWEN2, name="Qwen2-VL", architectures=("qwen2vl",), projectors=(TOWER_25, TOWER_2)
)
QWEN3 = replace(
    QWEN2,
    name="Qwen3",
    architectures=("qwen3",),
    te_model_prefixes=("QWEN3_",),  # The underscore leaves out QWEN35 and QWEN3VL.
    names=decoder(BLOCK | QK_NORMS),
)
QWEN3_VL = replace(
    QWEN3,
    name="Qwen3-VL",
    architectures=("qwen3vl",),
    te_model_prefixes=("QWEN3VL",),
    may_omit=no_final_norm_if_cut_to(50),  # As MiniMax H3's is.
    projectors=(TOWER_3,),
    # ComfyUI tells the 32B model, MiniMax H3's, by its tower having no prefix.
    mmproj_prefix=lambda width: "" if width == _QWEN3_VL_32B_WIDTH else "model.",
    mmproj_placeholders=_tower_placeholders,
)

_LINEAR_ATTENTION = prefixed(
    "",
    "linear_attn.",
    {
        "attn_qkv": "in_proj_qkv",
        "attn_gate": "in_proj_z",
        "ssm_alpha": "in_proj_a",
        "ssm_beta": "in_proj_b",
        "ssm_a": "A_log",
        "ssm_dt.bias": "dt_bias",
        "ssm_conv1d": "conv1d",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    },
)
_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}


def _of_the_other_attention(file: GGUFFile, entry: str, block: int) -> bool:
    """Each block has either full attention or linear attention."""
    is_linear = any(f"blk.{block}.{name}" in file.tensors for name in ("ssm_a", "ssm_out.weight"))
    other_attention = ATTENTION | QK_NORMS if is_linear else _LINEAR_ATTENTION
    return entry.removeprefix("blk.{}.") in other_attention


QWEN35 = Family(
    name="Qwen3.5",
    architectures=("qwen35",),
    te_model_prefixes=("QWEN35",),
    names=decoder(_NORMS | ATTENTION | QK_NORMS | _LINEAR_ATTENTION | MLP, "model.language_model."),
    optional_names=LM_HEAD,
    may_omit=_of_the_other_attention,
    converter_steps=(
        ReorderValueHeads(),
        ExponentiateALog(),
        SqueezeConv1d("ssm_conv1d"),
        AddOneToNorms(),
    ),
    read_fixups=(split_fused_gated_qkv,),
    projectors=(TOWER_35,),
    mmproj_prefix=lambda width: "model.",
)

FAMILIES = (QWEN2, QWEN2_VL, QWEN3, QWEN3_VL, QWEN35)
