"""Which image, video and audio models use which encoder, and under which loader `type`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..container import GGUFFile
from .encoders.gemma import GEMMA2, GEMMA3
from .encoders.gemma4 import GEMMA4
from .encoders.gpt_oss import GPT_OSS
from .encoders.llama import LLAMA, MISTRAL
from .encoders.qwen import QWEN2, QWEN2_VL, QWEN3, QWEN3_VL, QWEN35
from .encoders.t5 import PILE_T5, T5, T5_UNGATED, UMT5
from .names import embedding_length
from .node_names import CLIP_LOADER, DUAL_CLIP_LOADER
from .schema import Family


class ClipTypeEntry(NamedTuple):
    """One size of one family, as the encoder of some of ComfyUI's models.

    width: the encoder's embedding length, or that of each size.
    types: the loader's `type` for those models. It is empty if ComfyUI goes by the weights alone.
    uses_mmproj: whether ComfyUI runs the family's projector for them, if the family has one.
    also: the types of other models, which ComfyUI lets this encoder serve too.
    """

    models: str
    encoder: str
    family: Family
    width: int | tuple[int, ...]
    types: tuple[str, ...] = ()
    node: str = CLIP_LOADER
    uses_mmproj: bool = True
    also: tuple[str, ...] = ()


USES = (
    ClipTypeEntry(
        "Flux.1, SD3", "T5-XXL v1.1, beside CLIP-L", T5, 4096, ("flux", "sd3"), DUAL_CLIP_LOADER
    ),
    ClipTypeEntry(
        "Chroma, PixArt, LTX-Video, Mochi, CogVideoX, HiDream",
        "T5-XXL v1.1",
        T5,
        4096,
        ("chroma", "pixart", "ltxv", "mochi", "cogvideox", "hidream"),
    ),
    ClipTypeEntry("Cosmos", "T5-XXL v1.0", T5_UNGATED, 1024, ("cosmos",)),
    ClipTypeEntry("Stable Audio", "T5-base", T5_UNGATED, 768, ("stable_audio",)),
    ClipTypeEntry("Wan", "UMT5-XXL", UMT5, 4096, ("wan",)),
    ClipTypeEntry("ACE-Step", "UMT5-base", UMT5, 768, ("ace",)),
    ClipTypeEntry("AuraFlow", "Pile-T5-XL", PILE_T5, 2048),
    ClipTypeEntry("HiDream", "Llama 3.1 8B", LLAMA, 4096, ("hidream",)),
    ClipTypeEntry(
        "HunyuanVideo",
        "llava-llama3, beside CLIP-L",
        LLAMA,
        4096,
        ("hunyuan_video",),
        DUAL_CLIP_LOADER,
    ),
    ClipTypeEntry("Flux.2 dev", "Mistral Small 3 24B", MISTRAL, 5120, ("flux2",)),
    ClipTypeEntry("ERNIE-Image", "Ministral 3 3B", MISTRAL, 3072),
    ClipTypeEntry("OmniGen2", "Qwen2.5 3B", QWEN2, 2048, ("omnigen2",)),
    ClipTypeEntry("OmniGen2", "Qwen2.5-VL 3B", QWEN2_VL, 2048, ("omnigen2",), uses_mmproj=False),
    ClipTypeEntry(
        "Qwen-Image, Qwen-Image-Edit, LongCat-Image",
        "Qwen2.5-VL 7B",
        QWEN2_VL,
        3584,
        ("qwen_image", "longcat_image"),
    ),
    ClipTypeEntry(
        "HunyuanImage, HunyuanVideo 1.5, Kandinsky 5",
        "Qwen2.5-VL 7B, beside ByT5 or CLIP-L",
        QWEN2_VL,
        3584,
        ("hunyuan_image", "hunyuan_video_15", "kandinsky5", "kandinsky5_image"),
        DUAL_CLIP_LOADER,
    ),
    ClipTypeEntry("Anima", "Qwen3 0.6B", QWEN3, 1024),
    ClipTypeEntry(
        "ACE-Step 1.5",
        "Qwen3 0.6B Embedding, beside ACE-Step's language model",
        QWEN3,
        1024,
        ("ace",),
        DUAL_CLIP_LOADER,
    ),
    ClipTypeEntry("Ovis-Image", "Qwen3 1.7B", QWEN3, 2048, ("ovis",), also=("ace",)),
    ClipTypeEntry(
        "Z-Image, Flux.2 Klein 4B", "Qwen3 4B", QWEN3, 2560, ("lumina2", "flux2"), also=("ace",)
    ),
    ClipTypeEntry("Flux.2 Klein 9B", "Qwen3 8B", QWEN3, 4096, ("flux2",), also=("ideogram4",)),
    ClipTypeEntry(
        "Krea 2, Mage-Flow", "Qwen3-VL 4B", QWEN3_VL, 2560, ("krea2", "mage"), also=("flux2",)
    ),
    ClipTypeEntry("Flux.3", "Qwen3-VL 4B", QWEN3_VL, 2560, ("flux3",), uses_mmproj=False),
    ClipTypeEntry("FIBO 2", "Qwen3-VL 4B", QWEN3_VL, 2560, ("fibo2",)),
    ClipTypeEntry(
        "Ideogram 4, Boogu, JoyImage",
        "Qwen3-VL 8B",
        QWEN3_VL,
        4096,
        ("ideogram4", "boogu", "joyimage"),
        also=("flux2",),
    ),
    ClipTypeEntry("Qwen-Image 2.1", "Qwen3-VL 8B", QWEN3_VL, 4096, ("qwen_image",)),
    ClipTypeEntry("MiniMax H3", "Qwen3-VL 32B", QWEN3_VL, 5120, ("minimax",)),
    ClipTypeEntry("Text generation", "Qwen3.5 0.8B to 27B", QWEN35, (1024, 2048, 2560, 4096, 5120)),
    ClipTypeEntry("MOSS-Image, PAN 2", "Qwen3.5 9B", QWEN35, 4096, ("moss_image", "pan2")),
    ClipTypeEntry("Lumina 2, PixelDiT", "Gemma 2 2B", GEMMA2, 2304, ("lumina2", "pixeldit")),
    ClipTypeEntry("NetaLumina, text generation", "Gemma 3 4B", GEMMA3, 2560, ("lumina2",)),
    ClipTypeEntry(
        "NewBie",
        "Gemma 3 4B, beside Jina CLIP 2",
        GEMMA3,
        2560,
        ("newbie",),
        DUAL_CLIP_LOADER,
        uses_mmproj=False,
    ),
    ClipTypeEntry(
        "LTX-2", "Gemma 3 12B, beside LTX's projection", GEMMA3, 3840, ("ltxv",), DUAL_CLIP_LOADER
    ),
    ClipTypeEntry(
        "Text generation", "Gemma 4 E2B, E4B, 12B, 31B", GEMMA4, (1536, 2560, 3840, 5376)
    ),
    ClipTypeEntry(
        "LTX-2.5", "Gemma 4 12B, beside LTX's projection", GEMMA4, 3840, ("ltxv",), DUAL_CLIP_LOADER
    ),
    ClipTypeEntry("Lens", "GPT-OSS 20B", GPT_OSS, 2880, ("lens",)),
)


def uses_of(family: Family, file: GGUFFile) -> list[ClipTypeEntry]:
    width = embedding_length(file)
    return [use for use in uses_at_any_size(family) if width in _widths(use)]


def uses_at_any_size(family: Family) -> list[ClipTypeEntry]:
    return [use for use in USES if use.family is family]


def _widths(use: ClipTypeEntry) -> tuple[int, ...]:
    return use.width if isinstance(use.width, tuple) else (use.width,)


def encoder_names(uses: Iterable[ClipTypeEntry]) -> list[str]:
    """Without the file that stands beside each."""
    return list(dict.fromkeys(use.encoder.partition(", beside")[0] for use in uses))


def size_advice(family: Family) -> str:
    uses = uses_at_any_size(family)
    # A use of several sizes names them all.
    sizes = " or ".join(encoder_names([use for use in uses if len(_widths(use)) > 1] or uses))
    return f"Use {sizes}." if sizes else "Use the text encoder that your model's page names."


def type_names(uses: Iterable[ClipTypeEntry]) -> list[str]:
    return list(dict.fromkeys(name for use in uses for name in use.types))
