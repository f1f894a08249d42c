"""Gives a model in diffusers' format the names and the fused layers of ComfyUI's.

Flux and Z-Image come out as from `flux_to_diffusers` and `z_image_to_diffusers` in `comfy.utils`.
ComfyUI has no whole map for Flux.2, and none for Wan. Qwen-Image has diffusers' names in ComfyUI.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import GGUFError, some
from ...families.diffusion_names import prefixes_before
from ..model import Weight

Weights = dict[str, Weight]
# ComfyUI's name for diffusers'. It stands for a whole name, or for one before `.weight` or `.bias`.
Names = Mapping[str, str]


@dataclass(frozen=True)
class DiffusersLayout:
    """One model's names. `{}` is a block's number.

    markers: how some of its names in diffusers begin.
    names: the layers that ComfyUI fuses have one name, and stand in the order of their rows.
    swapped: the layers whose scale and shift are in the other order in diffusers.
    unused: matches the tensors that diffusers has and never reads.
    """

    title: str
    markers: tuple[str, ...]
    names: Names
    swapped: Sequence[str] = field(default_factory=tuple)
    unused: str = ""


def _under(theirs: str, ours: str, names: Names) -> dict[str, str]:
    return {theirs + old: ours + new for old, new in names.items()}


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _embedder(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}.linear_1": f"{ours}.in_layer", f"{theirs}.linear_2": f"{ours}.out_layer"}


def _flux(double: Names, single: Names, outside: Names) -> dict[str, str]:
    """Return what Flux and Flux.2 share, with what each has of its own."""
    attention = {
        **{f"attn.to_{x}": "img_attn.qkv" for x in "qkv"},
        **{f"attn.add_{x}_proj": "txt_attn.qkv" for x in "qkv"},
        "attn.to_out.0": "img_attn.proj",
        "attn.to_add_out": "txt_attn.proj",
    }
    norms = {}
    # As published. Every ComfyUI reads `.scale`, and only newer ones `.weight`.
    for x, norm in (("q", "norm.query_norm.scale"), ("k", "norm.key_norm.scale")):
        attention[f"attn.norm_{x}.weight"] = f"img_attn.{norm}"
        attention[f"attn.norm_added_{x}.weight"] = f"txt_attn.{norm}"
        norms[f"attn.norm_{x}.weight"] = norm
    return {
        "x_embedder": "img_in",
        "context_embedder": "txt_in",
        **outside,
        **_under("transformer_blocks.{}.", "double_blocks.{}.", {**attention, **double}),
        **_under("single_transformer_blocks.{}.", "single_blocks.{}.", {**norms, **single}),
        "norm_out.linear": "final_layer.adaLN_modulation.1",
        "proj_out": "final_layer.linear",
    }


def _mlps(first: str, second: str) -> dict[str, str]:
    layers = {first: "0", second: "2"}
    return _under("ff.", "img_mlp.", layers) | _under("ff_context.", "txt_mlp.", layers)


_FLUX = _flux(
    _mlps("net.0.proj", "net.2")
    | {"norm1.linear": "img_mod.lin", "norm1_context.linear": "txt_mod.lin"},
    dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), "linear1")
    | {"proj_out": "linear2", "norm.linear": "modulation.lin"},
    _embedder("time_text_embed.timestep_embedder", "time_in")
    | _embedder("time_text_embed.guidance_embedder", "guidance_in")
    | _embedder("time_text_embed.text_embedder", "vector_in"),
)
_MODULATIONS = (
    "double_stream_modulation_img",
    "double_stream_modulation_txt",
    "single_stream_modulation",
)
_FLUX2 = _flux(
    _mlps("linear_in", "linear_out"),
    {"attn.to_qkv_mlp_proj": "linear1", "attn.to_out": "linear2"},
    _embedder("time_guidance_embed.timestep_embedder", "time_in")
    | _embedder("time_guidance_embed.guidance_embedder", "guidance_in")
    | {f"{name}.linear": f"{name}.lin" for name in _MODULATIONS},
)

_WAN_ATTENTION = {
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "o",
    **_same("norm_q", "norm_k"),
}
_WAN_IMAGES = {"add_k_proj": "k_img", "add_v_proj": "v_img", "norm_added_k": "norm_k_img"}
_WAN_BLOCK = {
    "scale_shift_table": "modulation",
    **_under("attn1.", "self_attn.", _WAN_ATTENTION),
    **_under("attn2.", "cross_attn.", _WAN_ATTENTION | _WAN_IMAGES),
    "norm2": "norm3",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}
_WAN_CONDITIONS = {
    "time_embedder.linear_1": "time_embedding.0",
    "time_embedder.linear_2": "time_embedding.2",
    "time_proj": "time_projection.1",
    "text_embedder.linear_1": "text_embedding.0",
    "text_embedder.linear_2": "text_embedding.2",
    "image_embedder.pos_embed": "img_emb.emb_pos",
    "image_embedder.norm1": "img_emb.proj.0",
    "image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "image_embedder.ff.net.2": "img_emb.proj.3",
    "image_embedder.norm2": "img_emb.proj.4",
}
_VACE_BLOCK = _WAN_BLOCK | {"proj_in": "before_proj", "proj_out": "after_proj"}
_WAN = {
    **_same("patch_embedding", "vace_patch_embedding"),
    **_under("condition_embedder.", "", _WAN_CONDITIONS),
    **_under("blocks.{}.", "blocks.{}.", _WAN_BLOCK),
    **_under("vace_blocks.{}.", "vace_blocks.{}.", _VACE_BLOCK),
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}

_Z_IMAGE_BLOCK = {
    **{f"attention.to_{x}": "attention.qkv" for x in "qkv"},
    **{f"attention.norm_{x}": f"attention.{x}_norm" for x in "qk"},
    "attention.to_out.0": "attention.out",
    **_same("feed_forward.w1", "feed_forward.w2", "feed_forward.w3", "adaLN_modulation.0"),
    **_same("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"),
}
_Z_IMAGE = {
    "all_x_embedder.2-1": "x_embedder",
    **_same("x_pad_token", "cap_pad_token", "cap_embedder.0", "cap_embedder.1"),
    **_same("t_embedder.mlp.0", "t_embedder.mlp.2"),
    **_under("noise_refiner.{}.", "noise_refiner.{}.", _Z_IMAGE_BLOCK),
    **_under("context_refiner.{}.", "context_refiner.{}.", _Z_IMAGE_BLOCK),
    **_under("layers.{}.", "layers.{}.", _Z_IMAGE_BLOCK),
    **_under("all_final_layer.2-1.", "final_layer.", _same("linear", "adaLN_modulation.1")),
}

_FLUX_BLOCKS = ("single_transformer_blocks.", "x_embedder.weight", "proj_out.")
_LAYOUTS = (
    DiffusersLayout("Flux", ("time_text_embed.", *_FLUX_BLOCKS), _FLUX, ["norm_out.linear"]),
    DiffusersLayout("Flux.2", ("time_guidance_embed.", *_FLUX_BLOCKS), _FLUX2, ["norm_out.linear"]),
    DiffusersLayout(
        "Wan",
        ("condition_embedder.time_proj.", "patch_embedding.", "blocks.0.attn1.", "proj_out."),
        _WAN,
        unused=r"blocks\.\d+\.attn2\.norm_added_q\.weight",
    ),
    DiffusersLayout("Z-Image", ("all_x_embedder.", "all_final_layer."), _Z_IMAGE),
)
CONVERTED = (*(layout.title for layout in _LAYOUTS), "Qwen-Image")

_BLOCK_NUMBER = re.compile(r"^(\w*(?:blocks|layers|refiner)\.)([0-9]+)")


def diffusers_prefixes(names: Collection[str]) -> set[str]:
    """Return the prefix of each model among these names that `from_diffusers` converts."""
    return {prefix for layout in _LAYOUTS for prefix in prefixes_before(names, layout.markers)}


def _entry_of(layout: DiffusersLayout, name: str) -> tuple[str, str] | None:
    """Return the entry of the layout that a tensor is of, and ComfyUI's name for the tensor."""
    block = _BLOCK_NUMBER.match(name)
    pattern = _BLOCK_NUMBER.sub(r"\1{}", name)
    layer, _, ending = pattern.rpartition(".")
    if pattern in layout.names:
        return pattern, layout.names[pattern].format(block and block[2])
    if layer in layout.names and ending in ("weight", "bias"):
        return layer, f"{layout.names[layer].format(block and block[2])}.{ending}"
    return None


def _joined(parts: list[Weight], is_swapped: bool) -> Weight:
    """Return the weight that has the parts' rows. With `is_swapped`, its halves are exchanged."""

    def load() -> Tensor:
        whole, start = torch.empty(shape), 0
        for part in parts:
            whole[start : start + part.shape[0]] = part.values()
            start += part.shape[0]
        return whole.roll(len(whole) // 2, 0) if is_swapped else whole

    first = parts[0]
    shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
    type_name = first.type_name if first.scale is None else "BF16"
    return replace(first, shape=shape, type_name=type_name, load=load, scale=None)


def _convert(path: str, layout: DiffusersLayout, weights: Weights) -> Weights:
    def refusal(what: str) -> GGUFError:
        found = f"it is like {layout.title} in diffusers' format, but {what}"
        return GGUFError(path, found, "Use the model's single file that was made for ComfyUI.")

    parts: dict[str, dict[str, Weight]] = {}
    entries = {n: _entry_of(layout, n) for n in weights if not re.fullmatch(layout.unused, n)}
    if unknown := [name for name, entry in entries.items() if entry is None]:
        raise refusal(f"has the tensors {some(unknown)} too")
    for name, entry in entries.items():
        assert entry
        parts.setdefault(entry[1], {})[entry[0]] = weights[name]
    converted = {}
    for name, found in parts.items():
        first = next(iter(found))
        wanted = [entry for entry, ours in layout.names.items() if ours == layout.names[first]]
        shapes = {weight.shape[1:] if weight.shape else None for weight in found.values()}
        if len(found) != len(wanted) or len(shapes) > 1 or None in shapes:
            raise refusal(f"a part of {some([name])} is missing or misshapen")
        is_changed = len(wanted) > 1 or first in layout.swapped
        in_order = [found[entry] for entry in wanted]
        converted[name] = _joined(in_order, first in layout.swapped) if is_changed else found[first]
    return converted


def from_diffusers(path: str, weights: Weights, config: Mapping[str, Any]) -> Weights:
    """Return a model's weights as ComfyUI has them. Those of any other format stay as they are.

    `config` is the folder's, if it has one.
    """
    for layout in _LAYOUTS:
        if "" in prefixes_before(weights, layout.markers):
            return _convert(path, layout, weights)
    if config.get("zero_cond_t"):
        # ComfyUI knows Qwen-Image-Edit-2511, which has no weight of its own, by this tensor.
        return weights | {"__index_timestep_zero__": Weight.of(torch.empty(0))}
    return weights
