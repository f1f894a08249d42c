"""Llama and Mistral. Their tensor names are the same, so the tokenizer tells them apart.

llama.cpp's converter (`LlamaModel`) changes them in three ways:

1. It interleaves the two halves of each Q and K head, for ggml's RoPE.
2. It stores Llama 3.1's RoPE scaling as a tensor, `rope_freqs`, in place of keys.
3. It gives Mistral the architecture `llama`. Only Ministral 3 has its own, `mistral3`.
"""

from __future__ import annotations

from ...container import GGUFFile
from ...vocab.tokenizer_files import TEKKEN_MODEL
from ..clip_type_entry import ClipTypeEntry, DiffusionModel
from ..configs import EMBEDDING, Config, DecoderMapping, Shapes, head_size
from ..fixups import split_fused_qkv
from ..node_names import QUADRUPLE_CLIP_LOADER
from ..readings import Reading
from ..schema import BLOCK, LM_HEAD, Family, decoder, first_block_has, no_final_norm_if_cut_to
from ..steps import PermuteQK
from ..vaes import FLUX2_VAE, FLUX_VAE

# The rows of Llama 3's embedding, and of llava-llama3's with its added tokens.
_LLAMA3_ROWS, _LLAVA_ROWS = 128_256, 128_320


class LlamaMapping(DecoderMapping):
    """The config as `LlamaModel` stores it, which always states the size of a head."""

    def to_gguf(self, config: Config, shapes: Shapes) -> Config:
        size = head_size(config, shapes)
        return super().to_gguf(config | {"head_dim": size}, shapes) | {
            "vocab_size": shapes[EMBEDDING][0],
            "rope.dimension_count": size,
        }


def _is_mistral(file: GGUFFile) -> bool:
    return file.architecture == "mistral3" or file.get("tokenizer.ggml.pre", "") in (
        "tekken",
        "pixtral",
    )


def _has_llama3s_keys(shapes: Shapes) -> bool:
    """Tell Llama 3 by the length of its embedding, because many other models have its keys."""
    rows = (shapes.get(EMBEDDING) or (0,))[0]
    return first_block_has("input_layernorm.weight")(shapes) and _LLAMA3_ROWS <= rows <= _LLAVA_ROWS


LLAMA = Family(
    name="Llama",
    readings=(Reading("HiDream", 4096, layers=None),),
    architectures=("llama",),
    matches=lambda file: not _is_mistral(file),
    names=decoder(BLOCK),
    optional_names=LM_HEAD,
    converter_steps=(PermuteQK(),),
    read_fixups=(split_fused_qkv,),
    hf_class="LlamaModel",
    hf_model_types=("llama",),
    hf_config=LlamaMapping(),
    matches_keys=_has_llama3s_keys,
    te_model_prefixes=("LLAMA3",),
    untied_te_models=("LLAMA3_8",),
    comfyui_tokenizer="llama_tokenizer",
    clip_types=(
        ClipTypeEntry(
            "HiDream",
            "Llama 3.1 8B",
            width=4096,
            types=("hidream",),
            download="bartowski/Meta-Llama-3.1-8B-Instruct-GGUF",
            diffusion_models=(
                DiffusionModel(
                    "HiDream",
                    "HiDream-I1",
                    FLUX_VAE,
                    encoders="CLIP-L, CLIP-G, T5-XXL v1.1 and {encoder}",
                    node=QUADRUPLE_CLIP_LOADER,
                ),
            ),
        ),
        ClipTypeEntry(
            "HunyuanVideo",
            "llava-llama3",
            width=4096,
            types=("hunyuan_video",),
            beside="CLIP-L",
            download="city96/llava-llama-3-8b-v1_1-imat-gguf",
            diffusion_models=(
                DiffusionModel("HunyuanVideo((Skyreels)?I2V)?", "HunyuanVideo", "HunyuanVideo's"),
            ),
        ),
    ),
)

_FLUX2 = Reading(
    "Flux.2 dev",
    5120,
    "[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured "
    "responses focusing on object relationships, object\nattribution and actions without "
    "speculation.[/SYSTEM_PROMPT][INST]{}[/INST]",
    layers=(10, 20, 30),
)

# It has no `matches_keys`, because the `tekken_model` in ComfyUI's files cannot be converted.
MISTRAL = Family(
    name="Mistral",
    readings=(_FLUX2,),
    architectures=("llama", "mistral3"),
    matches=_is_mistral,
    names=decoder(BLOCK),
    optional_names=LM_HEAD,
    may_omit=no_final_norm_if_cut_to(30),  # As Flux.2's is.
    converter_steps=(PermuteQK(),),
    read_fixups=(split_fused_qkv,),
    hf_class="LlamaModel",
    hf_model_types=("mistral",),
    hf_config=LlamaMapping(),
    te_model_prefixes=("MISTRAL3", "MINISTRAL"),
    untied_te_models=("MISTRAL3_24B", "MISTRAL3_24B_PRUNED_FLUX2"),
    tokenizer=TEKKEN_MODEL,
    clip_types=(
        ClipTypeEntry(
            "Flux.2 dev",
            "Mistral Small 3 24B",
            width=5120,
            types=("flux2",),
            download="unsloth/Mistral-Small-3.2-24B-Instruct-2506-GGUF",
            diffusion_models=(
                # Flux.2 reads three of its encoder's layers side by side.
                DiffusionModel(
                    "Flux2", "Flux.2 dev", FLUX2_VAE, settings={"context_in_dim": 3 * 5120}
                ),
            ),
        ),
        ClipTypeEntry(
            "ERNIE-Image",
            "Ministral 3 3B",
            width=3072,
            diffusion_models=(DiffusionModel("ErnieImage", "ERNIE-Image", FLUX2_VAE),),
        ),
    ),
)
