"""T5, UMT5 and Pile-T5.

llama.cpp's converter (`T5Model`, `T5EncoderModel`) renames the tensors and changes no values. One
architecture serves all four families, so their tensors and their tokenizer tell them apart. A file
of a whole model also has the decoder and the head, which an encoder does not use.
"""

from __future__ import annotations

from dataclasses import replace

from ...container import GGUFFile, GGUFMetadata
from ...vocab.tokenizer_files import SPIECE_MODEL
from ..clip_type_entry import ClipTypeEntry, DiffusionModel
from ..configs import Config, ConfigMapping, Shapes, count_keys
from ..readings import Reading
from ..schema import Family, prefixed
from ..vaes import FLUX_VAE, NO_VAE, WAN_VAE

_ATTENTION = "encoder.block.0.layer.0.SelfAttention."
_MLP = "encoder.block.0.layer.1.DenseReluDense."
_PILE_T5_WIDTH, _T5_TOKENS, _BYT5_TOKENS = 2048, 32128, 1510


class T5Mapping(ConfigMapping):
    """The config of any T5, nearly all of which shows in its shapes."""

    def to_gguf(self, config: Config, shapes: Shapes) -> Config:
        buckets, heads = shapes[_ATTENTION + "relative_attention_bias.weight"]
        inner, width = shapes[_ATTENTION + "q.weight"]
        epsilon = float(config.get("layer_norm_epsilon", 1e-6))
        return {
            "context_length": int(config.get("n_positions", 512)),
            "embedding_length": width,
            "feed_forward_length": shapes[_MLP + "wo.weight"][1],
            "block_count": config.get("num_layers") or count_keys(shapes, "SelfAttention.q.weight"),
            "attention.head_count": heads,
            "attention.key_length": inner // heads,
            "attention.value_length": inner // heads,
            "attention.layer_norm_epsilon": epsilon,
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.relative_buckets_count": buckets,
        }

    def from_gguf(self, file: GGUFMetadata, shapes: Shapes) -> Config:
        buckets, heads = shapes[_ATTENTION + "relative_attention_bias.weight"]
        return {
            "vocab_size": shapes["shared.weight"][0],
            "d_model": shapes["shared.weight"][1],
            "d_kv": shapes[_ATTENTION + "q.weight"][0] // heads,
            "d_ff": shapes[_MLP + "wo.weight"][1],
            "num_layers": count_keys(shapes, "SelfAttention.q.weight"),
            "num_heads": heads,
            "relative_attention_num_buckets": buckets,
            "layer_norm_epsilon": file.get("{arch}.attention.layer_norm_rms_epsilon", 1e-6),
            "feed_forward_proj": "relu" if _MLP + "wi.weight" in shapes else "gated-gelu",
        }


def _names(feed_forward: dict[str, str]) -> dict[str, str]:
    attention = {"attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_o": "o"}
    block = {
        **prefixed("", "0.SelfAttention.", attention | {"attn_rel_b": "relative_attention_bias"}),
        **prefixed("", "1.DenseReluDense.", feed_forward | {"ffn_down": "wo"}),
        "attn_norm": "0.layer_norm",
        "ffn_norm": "1.layer_norm",
    }
    outer = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"}
    return outer | prefixed("enc.blk.{}.", "encoder.block.{}.layer.", block)


def _is_gated(file: GGUFFile) -> bool:
    return any(".ffn_gate." in name for name in file.tensors)


def _is_umt5(file: GGUFFile) -> bool:
    """Tell whether each block has a relative position bias. T5 has one in its first block alone."""
    later = (n for n in file.tensors if n.startswith("enc.blk.") and not n.startswith("enc.blk.0."))
    return _is_gated(file) and any("attn_rel_b" in name for name in later)


def _has_llamas_tokenizer(file: GGUFFile) -> bool:
    return file.get("tokenizer.ggml.model", "") == "llama"


def _position_biases(shapes: Shapes) -> int:
    return sum(key.startswith("encoder.") and "attention_bias" in key for key in shapes)


def _has_t5s_keys(shapes: Shapes, mlp_input: str) -> bool:
    """Tell T5 by its one position bias. ByT5 has the same keys, but no tokenizer to convert."""
    is_byt5 = shapes.get("shared.weight", ())[:1] == (_BYT5_TOKENS,)
    return f"{_MLP}{mlp_input}.weight" in shapes and _position_biases(shapes) <= 1 and not is_byt5


def _has_a_known_tokenizer(shapes: Shapes) -> bool:
    """Tell whether T5's tokenizer, or one among the weights, serves. mT5 has its own."""
    return SPIECE_MODEL.key in shapes or shapes.get("shared.weight", ())[:1] <= (_T5_TOKENS,)


def _has_umt5s_keys(shapes: Shapes) -> bool:
    return _MLP + "wi_0.weight" in shapes and _position_biases(shapes) > 1


def _is_as_wide_as_pile_t5(shapes: Shapes) -> bool:
    return shapes.get("shared.weight", ())[1:] == (_PILE_T5_WIDTH,)


_XXL_DOWNLOAD = "city96/t5-v1_1-xxl-encoder-gguf"

T5 = Family(
    name="T5 v1.1",
    readings=(Reading("Flux.1", padded_to=256),),
    architectures=("t5encoder", "t5"),
    matches=lambda file: _is_gated(file) and not _is_umt5(file),
    names=_names({"ffn_gate": "wi_0", "ffn_up": "wi_1"}),
    may_omit=lambda file, entry, block: block > 0 and entry.endswith("attn_rel_b"),
    ignored=r"dec\..*|output\.weight",
    hf_class="T5EncoderModel",
    hf_model_types=("t5", "mt5"),
    hf_config=T5Mapping(),
    matches_keys=lambda shapes: _has_t5s_keys(shapes, "wi_0") and _has_a_known_tokenizer(shapes),
    unused_keys=r"decoder\..*|lm_head\.weight",
    te_model_prefixes=("T5_XXL", "T5_BASE", "BYT5"),
    comfyui_tokenizer="t5_tokenizer",
    clip_types=(
        ClipTypeEntry(
            "Flux.1, SD3",
            "T5-XXL v1.1",
            width=4096,
            types=("flux", "sd3"),
            beside="CLIP-L",
            download=_XXL_DOWNLOAD,
            diffusion_models=(
                DiffusionModel("Flux(Inpaint|Schnell)?", "Flux.1", FLUX_VAE, "flux"),
                DiffusionModel(
                    "SD3",
                    "SD3 or SD3.5",
                    "SD3's",
                    "sd3",
                    encoders="{encoder} and {beside} or CLIP-G",
                ),
            ),
        ),
        ClipTypeEntry(
            "Chroma, PixArt, LTX-Video, Mochi, CogVideoX, HiDream",
            "T5-XXL v1.1",
            width=4096,
            types=("chroma", "pixart", "ltxv", "mochi", "cogvideox", "hidream"),
            download=_XXL_DOWNLOAD,
            diffusion_models=(
                DiffusionModel("Chroma", "Chroma", FLUX_VAE, "chroma"),
                DiffusionModel("ChromaRadiance", "Chroma Radiance", NO_VAE, "chroma"),
                DiffusionModel("PixArtAlpha", "PixArt Alpha", "SD 1.5's", "pixart"),
                DiffusionModel("PixArtSigma", "PixArt Sigma", "SDXL's", "pixart"),
                DiffusionModel("LTXV", "LTX-Video", "that of the same LTX-Video release", "ltxv"),
                DiffusionModel("GenmoMochi", "Mochi", "Mochi's", "mochi"),
                DiffusionModel(r"CogVideoX_\w+", "CogVideoX", "CogVideoX's", "cogvideox"),
            ),
        ),
    ),
)

T5_UNGATED = replace(
    T5,
    name="T5 v1.0",
    matches=lambda file: not _is_gated(file),
    names=_names({"ffn_up": "wi"}),
    matches_keys=lambda shapes: _has_t5s_keys(shapes, "wi"),
    clip_types=(
        ClipTypeEntry(
            "Cosmos",
            "T5-XXL v1.0",
            width=1024,
            types=("cosmos",),
            diffusion_models=(
                DiffusionModel("Cosmos[TI]2V", "Cosmos", "Cosmos' CV8x8x8"),
                DiffusionModel("Cosmos(T2I|I2V)Predict2", "Cosmos Predict2", WAN_VAE),
            ),
        ),
        ClipTypeEntry(
            "Stable Audio",
            "T5-base",
            width=768,
            types=("stable_audio",),
            diffusion_models=(DiffusionModel("StableAudio", "Stable Audio", "Stable Audio's"),),
        ),
    ),
)

UMT5 = replace(
    T5,
    name="UMT5",
    readings=(),
    matches=lambda file: _is_umt5(file) and not _has_llamas_tokenizer(file),
    may_omit=lambda file, entry, block: False,
    hf_class="UMT5EncoderModel",
    hf_model_types=("umt5",),
    matches_keys=lambda shapes: _has_umt5s_keys(shapes) and not _is_as_wide_as_pile_t5(shapes),
    te_model_prefixes=("T5_XXL", "T5_BASE"),
    tokenizer=SPIECE_MODEL,
    comfyui_tokenizer=None,
    clip_types=(
        ClipTypeEntry(
            "Wan",
            "UMT5-XXL",
            width=4096,
            types=("wan",),
            download="city96/umt5-xxl-encoder-gguf",
            diffusion_models=(
                DiffusionModel("WAN22_T2V", "Wan 2.2 5B", "Wan 2.2's (wan2.2_vae.safetensors)"),
                # Wan 2.2's 14B models have Wan 2.1's classes and VAE.
                DiffusionModel(r"(?!WAN22_T2V$)WAN(2[12])?_\w+", "Wan", WAN_VAE),
            ),
        ),
        ClipTypeEntry(
            "ACE-Step",
            "UMT5-base",
            width=768,
            types=("ace",),
            diffusion_models=(DiffusionModel("ACEStep", "ACE-Step", "ACE-Step's"),),
        ),
    ),
)

PILE_T5 = replace(
    UMT5,
    name="Pile-T5",
    readings=(),
    matches=lambda file: _is_umt5(file) and _has_llamas_tokenizer(file),
    matches_keys=lambda shapes: _has_umt5s_keys(shapes) and _is_as_wide_as_pile_t5(shapes),
    te_model_prefixes=("T5_XL",),
    tokenizer=None,
    comfyui_tokenizer="t5_pile_tokenizer",
    clip_types=(
        ClipTypeEntry(
            "AuraFlow",
            "Pile-T5-XL",
            width=_PILE_T5_WIDTH,
            diffusion_models=(DiffusionModel("AuraFlow", "AuraFlow", "SDXL's"),),
        ),
    ),
)
