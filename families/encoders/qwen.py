"""Qwen2 to Qwen3.5, and their vision towers.

llama.cpp's converter only renames the language models of Qwen2 and Qwen3: Q and K are not permuted.
It changes Qwen3.5 (`Qwen3NextModel`, `_LinearAttentionVReorderBase`) in five ways:

1. It reorders the linear attention's V heads, from grouped by their K head to tiled.
2. It stores `A_log` as -exp(A_log).
3. It drops the middle axis of the depthwise convolution.
4. It adds 1 to the weight of each norm, but for that of the linear attention.
5. It appends the block for multi-token prediction, which ComfyUI does not run.

In every tower, it cuts the patch embedding's Conv3d into a Conv2d for each frame. It also cuts the
fused QKV of Qwen2-VL and Qwen2.5-VL into three, and numbers each of Qwen3-VL's deepstack mergers by
the layer that it reads.
"""

from __future__ import annotations

from dataclasses import replace

from ...container import GGUFFile
from ..clip_type_entry import ClipTypeEntry, DiffusionModel
from ..configs import Shapes
from ..fixups import (
    join_vision_qkv,
    split_fused_gated_qkv,
    split_fused_qkv,
    split_merged_patch_frames,
    unswap_ffn,
)
from ..readings import Reading
from ..schema import (
    ATTENTION,
    BLOCK,
    LM_HEAD,
    MLP,
    QK_NORMS,
    Family,
    OllamaLayout,
    Projector,
    decoder,
    first_block_has,
    no_final_norm_if_cut_to,
    prefixed,
)
from ..steps import AddOneToNorms, ExponentiateALog, ReorderValueHeads, SqueezeConv1d
from ..vaes import FLUX2_VAE, FLUX_VAE, QWEN_VAE, WAN_VAE
from ..vision_steps import NumberDeepstackByLayer, SplitPatchFrames, SplitVisionQKV
from .qwen_configs import Qwen2Mapping, Qwen3VLMapping, qwen3_tower_keys, qwen25_tower_keys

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
    hf_model_type="qwen2_5_vl",
    hf_config=qwen25_tower_keys,
)
TOWER_2 = replace(
    TOWER_25,
    name="Qwen2-VL vision",
    projector_type="qwen2vl_merger",
    names=_tower(_MERGER_2, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}),
    in_comfyui=False,
    hf_model_type="",
    hf_config=None,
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
    hf_model_type="qwen3_vl",
    hf_config=qwen3_tower_keys,
)


def _tower_placeholders(width: int) -> dict[str, tuple[int, ...]]:
    """Return the two keys without which `comfy.sd.detect_te_model` takes Qwen3-VL for Qwen3."""
    merger_width = 4096 if width == _QWEN3_VL_4B_WIDTH else 4608
    return {
        "visual.deepstack_merger_list.0.norm.weight": (merger_width,),
        "visual.merger.linear_fc2.weight": (width, merger_width),
    }


def _has_tower(shapes: Shapes) -> bool:
    return any(key.startswith("visual.") for key in shapes)


_BIASES = {f"attn_{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}
_has_qwen2s_block = first_block_has("input_layernorm.weight", "self_attn.k_proj.bias")
_VL_7B_DOWNLOAD = "unsloth/Qwen2.5-VL-7B-Instruct-GGUF"

_USER_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_DESCRIBE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n" + _USER_TURN
)
_OMNIGEN2 = Reading(
    "OmniGen2",
    2048,
    "<|im_start|>system\nYou are a helpful assistant that generates high-quality images based on "
    "user instructions.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n",
)
_KLEIN = Reading(
    "Flux.2 Klein",
    template=_USER_TURN + "<think>\n\n</think>\n\n",
    layers=(9, 18, 27),
    padded_to=512,
    pad_token=151643,
    masks_padding=True,
)

QWEN2 = Family(
    name="Qwen2",
    architectures=("qwen2",),
    names=decoder(BLOCK | _BIASES),
    optional_names=LM_HEAD,
    read_fixups=(split_fused_qkv,),
    hf_class="Qwen2Model",
    hf_model_types=("qwen2",),
    hf_config=Qwen2Mapping(qkv_bias=True),
    matches_keys=_has_qwen2s_block,
    te_model_prefixes=("QWEN25",),
    untied_te_models=("QWEN25_7B",),
    comfyui_tokenizer="qwen25_tokenizer",
    clip_types=(ClipTypeEntry("OmniGen2", "Qwen2.5 3B", width=2048, types=("omnigen2",)),),
    readings=(_OMNIGEN2,),
)

# On text alone, the three position axes of a VL model agree, so the plain model runs it.
QWEN2_VL = replace(
    QWEN2,
    name="Qwen2-VL",
    architectures=("qwen2vl",),
    projectors=(TOWER_25, TOWER_2),
    ollama=OllamaLayout(architecture="qwen25vl", tower=TOWER_25),
    hf_model_types=("qwen2_5_vl", "qwen2_vl"),
    matches_keys=lambda shapes: _has_qwen2s_block(shapes) and _has_tower(shapes),
    readings=(_OMNIGEN2, Reading("Qwen-Image", 3584, _DESCRIBE, drops_the_start=True)),
    clip_types=(
        ClipTypeEntry(
            "OmniGen2",
            "Qwen2.5-VL 3B",
            width=2048,
            types=("omnigen2",),
            uses_mmproj=False,
            diffusion_models=(DiffusionModel("Omnigen2", "OmniGen2", FLUX_VAE),),
        ),
        ClipTypeEntry(
            "Qwen-Image, Qwen-Image-Edit, LongCat-Image",
            "Qwen2.5-VL 7B",
            width=3584,
            types=("qwen_image", "longcat_image"),
            download=_VL_7B_DOWNLOAD,
            diffusion_models=(
                DiffusionModel(
                    "QwenImage", "Qwen-Image or Qwen-Image-Edit", QWEN_VAE, "qwen_image"
                ),
                DiffusionModel("LongCatImage", "LongCat-Image", FLUX_VAE, "longcat_image"),
            ),
        ),
        ClipTypeEntry(
            "HunyuanImage, HunyuanVideo 1.5, Kandinsky 5",
            "Qwen2.5-VL 7B",
            width=3584,
            types=("hunyuan_image", "hunyuan_video_15", "kandinsky5", "kandinsky5_image"),
            beside="ByT5 or CLIP-L",
            download=_VL_7B_DOWNLOAD,
            diffusion_models=(
                DiffusionModel(
                    "HunyuanImage21",
                    "HunyuanImage 2.1",
                    "HunyuanImage 2.1's",
                    "hunyuan_image",
                    encoders="{encoder} and ByT5",
                ),
                DiffusionModel(
                    "HunyuanVideo15(_SR_Distilled)?",
                    "HunyuanVideo 1.5",
                    "HunyuanVideo 1.5's",
                    "hunyuan_video_15",
                    encoders="{encoder} and ByT5",
                ),
                DiffusionModel(
                    "Kandinsky5",
                    "Kandinsky 5",
                    "HunyuanVideo's",
                    "kandinsky5",
                    encoders="{encoder} and CLIP-L",
                ),
                DiffusionModel(
                    "Kandinsky5Image",
                    "Kandinsky 5 Image",
                    FLUX_VAE,
                    "kandinsky5_image",
                    encoders="{encoder} and CLIP-L",
                ),
            ),
        ),
    ),
)

QWEN3 = Family(
    name="Qwen3",
    architectures=("qwen3",),
    names=decoder(BLOCK | QK_NORMS),
    optional_names=LM_HEAD,
    read_fixups=(split_fused_qkv,),
    hf_class="Qwen3Model",
    hf_model_types=("qwen3",),
    matches_keys=first_block_has("input_layernorm.weight", "self_attn.q_norm.weight"),
    te_model_prefixes=("QWEN3_",),  # The underscore leaves out QWEN35 and QWEN3VL.
    untied_te_models=("QWEN3_8B",),
    readings=(
        Reading("Z-Image", 2560, _USER_TURN, layers=(-2,)),
        _KLEIN._replace(width=2560),
        _KLEIN._replace(width=4096),
    ),
    comfyui_tokenizer="qwen25_tokenizer",
    clip_types=(
        ClipTypeEntry(
            "Anima",
            "Qwen3 0.6B",
            width=1024,
            diffusion_models=(DiffusionModel("Anima", "Anima", QWEN_VAE),),
        ),
        ClipTypeEntry(
            "ACE-Step 1.5",
            "Qwen3 0.6B Embedding",
            width=1024,
            types=("ace",),
            beside="ACE-Step's language model",
            diffusion_models=(DiffusionModel("ACEStep15", "ACE-Step 1.5", "ACE-Step 1.5's"),),
        ),
        ClipTypeEntry(
            "Ovis-Image",
            "Qwen3 1.7B",
            width=2048,
            types=("ovis",),
            also=("ace",),
            diffusion_models=(
                DiffusionModel(
                    "Flux(Schnell)?", "Ovis-Image", FLUX_VAE, settings={"context_in_dim": 2048}
                ),
            ),
        ),
        ClipTypeEntry(
            "Z-Image, Flux.2 Klein 4B",
            "Qwen3 4B",
            width=2560,
            types=("lumina2", "flux2"),
            also=("ace",),
            download="unsloth/Qwen3-4B-GGUF",
            diffusion_models=(
                DiffusionModel("ZImage", "Z-Image", FLUX_VAE, "lumina2"),
                # Flux.2 reads three of its encoder's layers side by side.
                DiffusionModel(
                    "Flux2", "Flux.2 Klein 4B", FLUX2_VAE, "flux2", {"context_in_dim": 3 * 2560}
                ),
            ),
        ),
        ClipTypeEntry(
            "Flux.2 Klein 9B",
            "Qwen3 8B",
            width=4096,
            types=("flux2",),
            also=("ideogram4",),
            download="unsloth/Qwen3-8B-GGUF",
            diffusion_models=(
                DiffusionModel(
                    "Flux2", "Flux.2 Klein 9B", FLUX2_VAE, settings={"context_in_dim": 3 * 4096}
                ),
            ),
        ),
    ),
)

QWEN3_VL = Family(
    name="Qwen3-VL",
    architectures=("qwen3vl",),
    names=decoder(BLOCK | QK_NORMS),
    optional_names=LM_HEAD,
    may_omit=no_final_norm_if_cut_to(50),  # As MiniMax H3's is.
    read_fixups=(split_fused_qkv,),
    projectors=(TOWER_3,),
    ollama=OllamaLayout(tower=TOWER_3),
    hf_class="Qwen3Model",
    hf_model_types=("qwen3_vl",),
    hf_config=Qwen3VLMapping(),
    readings=(
        Reading("Krea 2", 2560, _DESCRIBE, drops_the_start=True, layers=tuple(range(2, 36, 3))),
        Reading("Ideogram 4", 4096, _USER_TURN, layers=(*range(1, 35, 3), 36)),
    ),
    te_model_prefixes=("QWEN3VL",),
    untied_te_models=("QWEN3VL_8B", "QWEN3VL_32B"),
    # ComfyUI tells the 32B model, MiniMax H3's, by its tower having no prefix.
    mmproj_prefix=lambda width: "" if width == _QWEN3_VL_32B_WIDTH else "model.",
    mmproj_placeholders=_tower_placeholders,
    clip_types=(
        ClipTypeEntry(
            "Krea 2, Mage-Flow",
            "Qwen3-VL 4B",
            width=2560,
            types=("krea2", "mage"),
            also=("flux2",),
            diffusion_models=(
                DiffusionModel("Krea2", "Krea 2", QWEN_VAE, "krea2"),
                DiffusionModel("MageFlow", "Mage-Flow", "Mage-Flow's", "mage"),
            ),
        ),
        ClipTypeEntry("Flux.3", "Qwen3-VL 4B", width=2560, types=("flux3",), uses_mmproj=False),
        ClipTypeEntry("FIBO 2", "Qwen3-VL 4B", width=2560, types=("fibo2",)),
        ClipTypeEntry(
            "Ideogram 4, Boogu, JoyImage",
            "Qwen3-VL 8B",
            width=4096,
            types=("ideogram4", "boogu", "joyimage"),
            also=("flux2",),
            diffusion_models=(
                DiffusionModel("Ideogram4", "Ideogram 4", FLUX2_VAE, "ideogram4"),
                DiffusionModel("Boogu", "Boogu", FLUX_VAE, "boogu"),
                DiffusionModel("JoyImage", "JoyImage", WAN_VAE, "joyimage"),
            ),
        ),
        ClipTypeEntry("Qwen-Image 2.1", "Qwen3-VL 8B", width=4096, types=("qwen_image",)),
        ClipTypeEntry(
            "MiniMax H3",
            "Qwen3-VL 32B",
            width=5120,
            types=("minimax",),
            diffusion_models=(DiffusionModel("MiniMaxH3", "MiniMax H3", "MiniMax H3's"),),
        ),
    ),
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
    """Tell whether an entry is of the attention that the block lacks: the full or the linear."""
    is_linear = any(f"blk.{block}.{name}" in file.tensors for name in ("ssm_a", "ssm_out.weight"))
    other_attention = ATTENTION | QK_NORMS if is_linear else _LINEAR_ATTENTION
    return entry.removeprefix("blk.{}.") in other_attention


QWEN35 = Family(
    name="Qwen3.5",
    architectures=("qwen35",),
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
    ollama=OllamaLayout(tower=TOWER_35, renames={r"^(blk\.\d+\.ssm_dt)$": r"\1.bias"}),
    te_model_prefixes=("QWEN35",),
    untied_te_models=("QWEN35_9B", "QWEN35_27B"),
    mmproj_prefix=lambda width: "model.",
    clip_types=(
        ClipTypeEntry(
            "Text generation", "Qwen3.5 0.8B to 27B", width=(1024, 2048, 2560, 4096, 5120)
        ),
        ClipTypeEntry("MOSS-Image, PAN 2", "Qwen3.5 9B", width=4096, types=("moss_image", "pan2")),
    ),
)
