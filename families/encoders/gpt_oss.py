"""GPT-OSS, the one family with experts."""

from __future__ import annotations

from ...vocab.tokenizer_files import TOKENIZER_JSON
from ..fixups import split_fused_qkv
from ..schema import ATTENTION, Family, decoder
from ..steps import SplitGateUpExperts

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
    te_model_prefixes=("GPT_OSS",),
    names=decoder(_BLOCK, root=""),  # With `model.` before them, ComfyUI would see Qwen2.5.
    ignored=r"output\.weight",
    converter_steps=(SplitGateUpExperts(),),
    read_fixups=(split_fused_qkv,),
    tokenizer=TOKENIZER_JSON,
)

FAMILIES = (GPT_OSS,)
