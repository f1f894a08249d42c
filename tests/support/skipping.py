"""Encoders at small sizes with the wrappers that skip work, and a record of the work done."""

import contextlib
import inspect
from dataclasses import replace

import comfy.model_management
import comfy.sd
import comfy.sd1_clip
import pytest
import torch
from safetensors.torch import save_file

from lazygguf.comfyui.text_encoders import encode_progress
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import DualCLIPLoaderGGUF
from lazygguf.ops import GGMLOps

from .encoders import load, parts
from .files import densified
from .originals import seeded
from .shrunk import CASES, LM, VL, VOCABULARY, Case, comfy_encoder, stock_clip, vl_tower, wide
from .versions import comfyui_lacks

DEEP = dict(num_hidden_layers=36, intermediate_size=32)


def deep(width):
    return lambda model: wide(width, mlp=32)(model).with_blocks(36)


# These read all layers and have no padding, or have a forward of their own.
_NOT_SKIPPING = ("gemma3-12b", "gemma4-e2b", "gemma4-12b", "gpt-oss")

SKIPPING_CASES = {name: case for name, case in CASES.items() if name not in _NOT_SKIPPING} | {
    "klein": Case(
        "qwen3",
        "flux2",
        "QWEN3_4B",
        {"llama.Qwen3_4BConfig": LM | DEEP | dict(hidden_size=2560), "flux.KleinTokenizer": {}},
        deep(2560),
    ),
    "ovis": Case(
        "qwen3",
        "ovis",
        "QWEN3_2B",
        {"llama.Ovis25_2BConfig": LM | dict(hidden_size=2048)},
        wide(2048),
    ),
    "hunyuan-image": replace(
        CASES["qwen2.5-vl"],
        type="hunyuan_image",
        configs=CASES["qwen2.5-vl"].configs
        | {
            "llama.Qwen25_7BVLI_Config": LM
            | dict(head_dim=256, rope_dims=[32, 48, 48], num_hidden_layers=4)
        },
        grow=lambda model: CASES["qwen2.5-vl"].grow(model).with_blocks(4),
    ),
    "ideogram4": Case(
        "qwen3-vl",
        "ideogram4",
        "QWEN3VL_8B",
        {"llama.Qwen3VL_8BConfig": VL | DEEP, **vl_tower("qwen3vl_8b")},
        deep(32),
    ),
    "ltx-2": CASES["gemma3-12b"],
    "ltx-2.5": replace(CASES["gemma4-12b"], type="ltxv"),
}


def _ltx_projection():
    if "projection_in_dim" not in inspect.getsource(comfy_encoder("lt.LTXAVTEModel")):
        comfyui_lacks("projection_in_dim, by which LTX-2 is made small")
    key = "text_embedding_projection.aggregate_embed.weight"
    return {key: seeded(key, (3840, 32 * 49))}


def with_stock_twin(name, folder, monkeypatch):
    """Our CLIP, and stock ComfyUI's with the same weights dense."""
    case = SKIPPING_CASES[name]
    # With its tower, ComfyUI's own Gemma 3 4B fails to encode.
    path = case.install(folder, monkeypatch, projector=name != "gemma3-4b")
    weights = [densified(gguf_clip_loader(path))]
    if case.type == "ltxv":
        weights.append(_ltx_projection())
        save_file(weights[1], folder / "projection.safetensors")
        (ours,) = DualCLIPLoaderGGUF().load_clip("model.gguf", "projection.safetensors", "ltxv")
    else:
        ours = load(case.type)
    if name == "ovis":  # It finds no end of its template in folded ids, and would keep only a zero.
        monkeypatch.setattr(
            comfy_encoder("ovis.OvisTEModel").encode_token_weights, "__defaults__", (0,)
        )
    clips = ours, stock_clip(weights, case.type)
    for clip in clips:  # As `fitted` does with the tokens, so that padding is still masked.
        wrapper = parts(clip)
        wrapper.special_tokens = {k: v % VOCABULARY for k, v in wrapper.special_tokens.items()}
    return clips


def with_lora(clip):
    """On every Linear of the attention, in the layers that are read and in those that are not."""
    lora = {}
    for key, weight in clip.cond_stage_model.state_dict().items():
        if key.endswith(("SelfAttention.v.weight", "self_attn.o_proj.weight")):
            name = "text_encoders." + key.removesuffix(".weight")
            lora[f"{name}.lora_up.weight"] = seeded(key + "up", (weight.shape[0], 2)) / 4
            lora[f"{name}.lora_down.weight"] = seeded(key + "down", (2, weight.shape[1]))
    return comfy.sd.load_lora_for_models(None, clip, lora, 0, 0.5)[1]


def with_last_layer(clip, layer):
    clip = clip.clone()
    clip.clip_layer(layer)
    return clip


@contextlib.contextmanager
def work_done():
    """Fills in how many layers of the stack ran, and on how many positions."""
    work, run = {}, GGMLOps.Linear.run

    def recording(layer, x):
        path = layer.patch_key.split(".")
        for name in {"layers", "block"} & set(path):
            work["layers"] = max(work.get("layers", 0), int(path[path.index(name) + 1]) + 1)
            work["positions"] = x.shape[-2]
        return run(layer, x)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(GGMLOps.Linear, "run", recording)
        yield work


def assert_same_conditioning(found, expected, what=""):
    assert found.keys() == expected.keys(), what
    for key, value in expected.items():
        if torch.is_tensor(value):
            assert (found[key].shape, found[key].dtype) == (value.shape, value.dtype), (what, key)
            difference = (found[key].cpu().double() - value.double()).norm()
            assert difference <= 1e-5 * value.double().norm(), (what, key)
        else:
            assert found[key] == value, (what, key)


@contextlib.contextmanager
def encoder_use():
    """Lists each layer that runs, and each move of a model to its device.

    The disk cache would take `work_done` for another pack's patch.
    """
    used, load_models = [], comfy.model_management.load_models_gpu

    def moving(patchers, **options):
        used.extend(patchers)
        return load_models(patchers, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(encode_progress, "reach", used.append)
        monkeypatch.setattr(comfy.model_management, "load_models_gpu", moving)
        yield used
