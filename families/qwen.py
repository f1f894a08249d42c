"""Qwen2 to Qwen3.5, and their vision towers. Q and K are not permuted."""

from __future__ import annotations

from dataclasses import replace

from ..container import GGUFFile
from .schema import ATTENTION, BLOCK, HEAD, MLP, QK_NORMS, Family, Projector, cut_to, decoder, under


def _tower(outer: dict[str, str], mlp: dict[str, str]) -> dict[str, str]:
    block = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2", **mlp}
    names = {"v.patch_embd": "patch_embed.proj", **outer, **under("v.blk.{}.", "blocks.{}.", block)}
    return under("", "visual.", names)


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
    drop=r"v\.position_embd\.weight",  # A dummy, in old files.
    undo=("unswap_ffn", "join_qkv", "stack_patch_frames"),
)
TOWER_2 = replace(
    TOWER_25,
    name="Qwen2-VL vision",
    projector_type="qwen2vl_merger",
    names=_tower(_MERGER_2, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}),
    hosted=False,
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
    undo=("join_qkv", "stack_patch_frames"),
)
TOWER_3 = replace(
    TOWER_35,
    name="Qwen3-VL vision",
    matches=_has_deepstack,
    extra=under("v.deepstack.{}.", "visual.deepstack_merger_list.{}.", _DEEPSTACK),
    undo=(*TOWER_35.undo, "renumber_deepstack"),
)

_BIASES = {f"attn_{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}

QWEN2 = Family(
    name="Qwen2",
    architectures=("qwen2",),
    host=("QWEN25",),
    names=decoder(BLOCK | _BIASES),
    extra=HEAD,
    undo=("split_qkv",),
)
QWEN2_VL = replace(
    QWEN2, name="Qwen2-VL", architectures=("qwen2vl",), projectors=(TOWER_25, TOWER_2)
)
QWEN3 = replace(
    QWEN2, name="Qwen3", architectures=("qwen3",), host=("QWEN3_",), names=decoder(BLOCK | QK_NORMS)
)
QWEN3_VL = replace(
    QWEN3,
    name="Qwen3-VL",
    architectures=("qwen3vl",),
    host=("QWEN3VL",),
    lacks=cut_to(50),
    projectors=(TOWER_3,),
    # ComfyUI tells the 32B model, MiniMax H3's, by its tower having no prefix.
    tower_prefix=lambda width: "" if width == 5120 else "model.",
)

_LINEAR = under(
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
    linear = any(f"blk.{block}.{name}" in file.tensors for name in ("ssm_a", "ssm_out.weight"))
    return entry.removeprefix("blk.{}.") in (ATTENTION | QK_NORMS if linear else _LINEAR)


QWEN35 = Family(
    name="Qwen3.5",
    architectures=("qwen35",),
    host=("QWEN35",),
    names=decoder(_NORMS | ATTENTION | QK_NORMS | _LINEAR | MLP, "model.language_model."),
    extra=HEAD,
    lacks=_of_the_other_attention,
    undo=("split_gated_qkv", "lower_norms", "restore_linear_attention"),
    projectors=(TOWER_35,),
    tower_prefix=lambda width: "model.",
)

FAMILIES = (QWEN2, QWEN2_VL, QWEN3, QWEN3_VL, QWEN35)
