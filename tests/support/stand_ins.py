"""Small random models under the names of the files that a template asks for.

This runs inside a test's server, whose ComfyUI needs the shrunken configs too.
"""

from dataclasses import replace

import comfy.sd
import pytest
from safetensors.torch import save_file

from .architectures import ARCHITECTURES, IMAGE, VIDEO, Architecture
from .diffusion import FLUX
from .files import Model
from .server import files_of
from .shrunk import CASES, T5, comfy_encoder, fitted, override, small_clip, wide
from .skipping import SKIPPING_CASES
from .vaes import vae_weights

_patches = pytest.MonkeyPatch()


def _sized(name, fixed=None, read=None):
    model = ARCHITECTURES[name]
    return replace(model, fixed=model.fixed | (fixed or {}), read=model.read | (read or {}))


def _diffusion_model(template):
    """Each takes the conditioning of its stand-in encoder."""
    umt5_width = CASES["umt5-xxl"].configs["t5.T5"]["d_model"]
    context = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 128}}
    sd3 = dict(adm_in_channels=800, context_embedder_config=context)
    sd3 |= dict(num_patches=64 * 64, pos_embed_max_size=64)
    hidream = dict(patch_size=2, in_channels=16, num_layers=1, num_single_layers=1)
    hidream |= dict(num_attention_heads=1, caption_channels=[4096, 32], llama_layers=[0, 1])
    wan = dict(dim=32, ffn_dim=32, num_layers=1)  # The template has 14,040 tokens.
    return {
        "flux": Architecture(
            "FluxSchnell",
            "flux.model.Flux",
            IMAGE,
            0,
            {"num_heads": 2},
            FLUX | {"context_in_dim": 4096},
        ),
        "flux2_klein": _sized("flux.2", read={"context_in_dim": 3 * 2560}),
        "hidream": Architecture(
            "HiDream",
            "hidream.model.HiDreamImageTransformer2DModel",
            IMAGE,
            0,
            hidream | {"text_emb_dim": 800},
        ),
        "lumina2": ARCHITECTURES["lumina2"],
        "qwen_image_edit": _sized("qwen-image", fixed={"joint_attention_dim": 32}),
        "sd3": _sized("sd3.5", read=sd3),
        "wan": Architecture(
            "WAN21_T2V",
            "wan.model.WanModel",
            VIDEO,
            0,
            {"text_dim": umt5_width, "num_heads": 1},
            wan,
        ),
        "z_image": _sized("z-image", read={"cap_feat_dim": 2560}),
    }["z_image" if template.startswith("z_image") else template]


def _write_diffusion_model(template, path):
    weights = _diffusion_model(template).weights(_patches)
    if path.suffix == ".gguf":
        Model.of(weights).quantized().write(path)
    else:
        save_file(weights, path)


def _write_encoder(template, path):
    cases = {"gemma": "gemma2", "Meta": "llama", "umt5": "umt5-xxl", "Qwen2.5": "qwen2.5-vl"}
    cases["Qwen3"] = "klein" if template == "flux2_klein" else "qwen3-4b"
    if path.name.startswith("clip_"):
        save_file(small_clip(_patches, 3 if path.name.startswith("clip_l") else 31), path)
    elif path.name.startswith("t5"):
        override(_patches, comfy_encoder("t5.T5"), T5 | dict(num_layers=24, d_model=4096, d_ff=32))
        wide(4096, mlp=32)(Model.fixture("t5")).with_blocks(24).quantized().write(path)
    elif path.name.startswith("mmproj"):
        path.with_name("mmproj.gguf").replace(path)
    else:
        case = next(case for start, case in cases.items() if path.name.startswith(start))
        SKIPPING_CASES[case].install(path.parent, _patches).replace(path)


def _write_vae(path):
    kinds = {"flux2": "flux2", "wan": "wan", "qwen": "wan"}
    kind = next((kind for start, kind in kinds.items() if path.name.startswith(start)), "taef1")
    save_file({key: weight.half() for key, weight in vae_weights(kind).items()}, path)


def install(template, models):
    """Returns why this ComfyUI cannot run the template, or nothing."""
    _patches.undo()
    tokenize = comfy.sd.CLIP.tokenize
    _patches.setattr(comfy.sd.CLIP, "tokenize", lambda *args, **kw: fitted(tokenize(*args, **kw)))
    try:
        for name, folder in files_of(template).items():
            path = models / folder / name
            if folder == "diffusion_models":
                _write_diffusion_model(template, path)
            elif folder == "text_encoders":
                _write_encoder(template, path)
            elif not path.exists():
                _write_vae(path)
    except pytest.skip.Exception as reason:
        return str(reason)
    return ""
