"""The text encoder and the VAE that go with each of ComfyUI's diffusion models."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from .node_names import CLIP_LOADER, DUAL_CLIP_LOADER, QUADRUPLE_CLIP_LOADER


class RequiredFiles(NamedTuple):
    """configs: matches the whole names of its classes in `comfy.supported_models`. A subclass does
        not count, because new models inherit from old ones that have other encoders.
    type: the loader's `type`, or "" if it makes no difference.
    setting: an entry of the detected `unet_config`, where models share a class.
    """

    configs: str
    model: str
    encoder: str
    type: str
    vae: str
    node: str = CLIP_LOADER
    setting: tuple[str, int] | None = None


_DUAL = DUAL_CLIP_LOADER
_T5, _QWEN_VL = "T5-XXL v1.1", "Qwen2.5-VL 7B"
_FLUX_VAE, _FLUX2_VAE = "Flux.1's (ae.safetensors)", "Flux.2's (flux2-vae.safetensors)"
_WAN_VAE = "Wan 2.1's (wan_2.1_vae.safetensors)"
_QWEN_VAE = "Qwen-Image's (qwen_image_vae.safetensors)"
_NO_VAE = "none: choose pixel_space in Load VAE"


def _flux2(model: str, encoder: str, width: int) -> RequiredFiles:
    """It reads three of its encoder's layers side by side."""
    setting = ("context_in_dim", 3 * width)
    return RequiredFiles("Flux2", model, encoder, "flux2", _FLUX2_VAE, setting=setting)


def _lumina(model: str, encoder: str, width: int) -> RequiredFiles:
    setting = ("cap_feat_dim", width)
    return RequiredFiles("Lumina2", model, encoder, "lumina2", _FLUX_VAE, setting=setting)


# The first match wins.
REQUIRED_FILES = (
    RequiredFiles("SD15(_instructpix2pix)?", "SD 1.5", "CLIP-L", "stable_diffusion", "SD 1.5's"),
    RequiredFiles("SD20", "SD 2", "CLIP-H", "stable_diffusion", "SD 1.5's"),
    RequiredFiles(
        "SDXL(_instructpix2pix)?|SSD1B", "SDXL", "CLIP-L and CLIP-G", "sdxl", "SDXL's", _DUAL
    ),
    RequiredFiles("SDXLRefiner", "SDXL refiner", "CLIP-G", "stable_diffusion", "SDXL's"),
    RequiredFiles("SD3", "SD3 or SD3.5", f"{_T5} and CLIP-L or CLIP-G", "sd3", "SD3's", _DUAL),
    RequiredFiles(
        "Flux(Schnell)?",
        "Ovis-Image",
        "Qwen3 1.7B",
        "ovis",
        _FLUX_VAE,
        setting=("context_in_dim", 2048),
    ),
    RequiredFiles(
        "Flux(Inpaint|Schnell)?", "Flux.1", f"{_T5} and CLIP-L", "flux", _FLUX_VAE, _DUAL
    ),
    _flux2("Flux.2 dev", "Mistral Small 3 24B", 5120),
    _flux2("Flux.2 Klein 4B", "Qwen3 4B", 2560),
    _flux2("Flux.2 Klein 9B", "Qwen3 8B", 4096),
    RequiredFiles("Chroma", "Chroma", _T5, "chroma", _FLUX_VAE),
    RequiredFiles("ChromaRadiance", "Chroma Radiance", _T5, "chroma", _NO_VAE),
    RequiredFiles("PixArtAlpha", "PixArt Alpha", _T5, "pixart", "SD 1.5's"),
    RequiredFiles("PixArtSigma", "PixArt Sigma", _T5, "pixart", "SDXL's"),
    RequiredFiles("AuraFlow", "AuraFlow", "Pile-T5-XL", "", "SDXL's"),
    RequiredFiles(
        "HiDream",
        "HiDream-I1",
        f"CLIP-L, CLIP-G, {_T5} and Llama 3.1 8B",
        "",
        _FLUX_VAE,
        QUADRUPLE_CLIP_LOADER,
    ),
    RequiredFiles(
        "Lumina2",
        "NewBie",
        "Gemma 3 4B and Jina CLIP 2",
        "newbie",
        _FLUX_VAE,
        _DUAL,
        ("clip_text_dim", 1024),
    ),
    _lumina("Lumina 2", "Gemma 2 2B", 2304),
    _lumina("Lumina 2 for Gemma 3", "Gemma 3 4B", 2560),
    RequiredFiles("ZImage", "Z-Image", "Qwen3 4B", "lumina2", _FLUX_VAE),
    RequiredFiles("PixelDiTT2I", "PixelDiT", "Gemma 2 2B", "pixeldit", _NO_VAE),
    RequiredFiles("QwenImage", "Qwen-Image or Qwen-Image-Edit", _QWEN_VL, "qwen_image", _QWEN_VAE),
    RequiredFiles("LongCatImage", "LongCat-Image", _QWEN_VL, "longcat_image", _FLUX_VAE),
    RequiredFiles("Omnigen2", "OmniGen2", "Qwen2.5-VL 3B", "omnigen2", _FLUX_VAE),
    RequiredFiles("Anima", "Anima", "Qwen3 0.6B", "", _QWEN_VAE),
    RequiredFiles("ErnieImage", "ERNIE-Image", "Ministral 3 3B", "", _FLUX2_VAE),
    RequiredFiles("Krea2", "Krea 2", "Qwen3-VL 4B", "krea2", _QWEN_VAE),
    RequiredFiles("MageFlow", "Mage-Flow", "Qwen3-VL 4B", "mage", "Mage-Flow's"),
    RequiredFiles("Ideogram4", "Ideogram 4", "Qwen3-VL 8B", "ideogram4", _FLUX2_VAE),
    RequiredFiles("Boogu", "Boogu", "Qwen3-VL 8B", "boogu", _FLUX_VAE),
    RequiredFiles("JoyImage", "JoyImage", "Qwen3-VL 8B", "joyimage", _WAN_VAE),
    RequiredFiles("Lens", "Lens", "GPT-OSS 20B", "lens", _FLUX2_VAE),
    RequiredFiles("MiniMaxH3", "MiniMax H3", "Qwen3-VL 32B", "minimax", "MiniMax H3's"),
    # Wan 2.2's 14B models have Wan 2.1's classes and VAE.
    RequiredFiles(
        "WAN22_T2V", "Wan 2.2 5B", "UMT5-XXL", "wan", "Wan 2.2's (wan2.2_vae.safetensors)"
    ),
    RequiredFiles(r"WAN(2[12])?_\w+", "Wan", "UMT5-XXL", "wan", _WAN_VAE),
    RequiredFiles("LTXV", "LTX-Video", _T5, "ltxv", "that of the same LTX-Video release"),
    RequiredFiles(
        "LTXAV",
        "LTX-2",
        "Gemma 3 12B (Gemma 4 12B for LTX-2.5) and LTX's projection",
        "ltxv",
        "the video and audio VAEs of the same LTX-2 release",
        _DUAL,
    ),
    RequiredFiles("GenmoMochi", "Mochi", _T5, "mochi", "Mochi's"),
    RequiredFiles(r"CogVideoX_\w+", "CogVideoX", _T5, "cogvideox", "CogVideoX's"),
    RequiredFiles("Cosmos[TI]2V", "Cosmos", "T5-XXL v1.0", "cosmos", "Cosmos' CV8x8x8"),
    RequiredFiles("Cosmos(T2I|I2V)Predict2", "Cosmos Predict2", "T5-XXL v1.0", "cosmos", _WAN_VAE),
    RequiredFiles(
        "HunyuanVideo((Skyreels)?I2V)?",
        "HunyuanVideo",
        "llava-llama3 and CLIP-L",
        "hunyuan_video",
        "HunyuanVideo's",
        _DUAL,
    ),
    RequiredFiles(
        "HunyuanVideo15(_SR_Distilled)?",
        "HunyuanVideo 1.5",
        f"{_QWEN_VL} and ByT5",
        "hunyuan_video_15",
        "HunyuanVideo 1.5's",
        _DUAL,
    ),
    RequiredFiles(
        "HunyuanImage21",
        "HunyuanImage 2.1",
        f"{_QWEN_VL} and ByT5",
        "hunyuan_image",
        "HunyuanImage 2.1's",
        _DUAL,
    ),
    RequiredFiles(
        "Kandinsky5", "Kandinsky 5", f"{_QWEN_VL} and CLIP-L", "kandinsky5", "HunyuanVideo's", _DUAL
    ),
    RequiredFiles(
        "Kandinsky5Image",
        "Kandinsky 5 Image",
        f"{_QWEN_VL} and CLIP-L",
        "kandinsky5_image",
        _FLUX_VAE,
        _DUAL,
    ),
    RequiredFiles("StableAudio", "Stable Audio", "T5-base", "stable_audio", "Stable Audio's"),
    RequiredFiles("ACEStep", "ACE-Step", "UMT5-base", "ace", "ACE-Step's"),
    RequiredFiles(
        "ACEStep15",
        "ACE-Step 1.5",
        "Qwen3 0.6B Embedding and ACE-Step's language model",
        "ace",
        "ACE-Step 1.5's",
        _DUAL,
    ),
)


def required_files_of(config_name: str, unet_config: Mapping[str, object]) -> RequiredFiles | None:
    for each in REQUIRED_FILES:
        has_setting = each.setting is None or each.setting in unet_config.items()
        if has_setting and re.fullmatch(each.configs, config_name):
            return each
    return None
