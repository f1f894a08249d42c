"""GPT-OSS. The converter takes the experts' interleaved gate and up rows apart."""

from __future__ import annotations

from .schema import ATTENTION, Family, decoder

_BLOCK = ATTENTION | {
    "attn_norm": "input_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}

GPT_OSS = Family(
    name="GPT-OSS",
    architectures=("gpt-oss",),
    host=("GPT_OSS",),
    names=decoder(_BLOCK, root=""),  # With `model.` before them, ComfyUI would see Qwen2.5.
    drop=r"output\.weight",
    undo=("split_qkv", "interleave_experts"),
    payload="tokenizer_json",
)

FAMILIES = (GPT_OSS,)
