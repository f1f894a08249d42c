"""GPT-OSS, the one family with experts.

llama.cpp's converter (`GptOssModel`) changes it in two ways:

1. It takes the experts' alternating gate and up rows apart, into two tensors.
2. It stores each expert's matrix as [out, in], which is also how ComfyUI wants it.
"""

from __future__ import annotations

from ...vocab.tokenizer_files import TOKENIZER_JSON
from ..clip_type_entry import ClipTypeEntry, DiffusionModel
from ..fixups import split_fused_qkv
from ..schema import ATTENTION, Family, decoder
from ..steps import SplitGateUpExperts
from ..vaes import FLUX2_VAE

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
    names=decoder(_BLOCK, root=""),  # With `model.` before them, ComfyUI would see Qwen2.5.
    ignored=r"output\.weight",
    converter_steps=(SplitGateUpExperts(),),
    read_fixups=(split_fused_qkv,),
    te_model_prefixes=("GPT_OSS",),
    untied_te_models=("GPT_OSS_20B",),
    tokenizer=TOKENIZER_JSON,
    clip_types=(
        ClipTypeEntry(
            "Lens",
            "GPT-OSS 20B",
            width=2880,
            types=("lens",),
            diffusion_models=(DiffusionModel("Lens", "Lens", FLUX2_VAE),),
        ),
    ),
)
