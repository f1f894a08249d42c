"""Small VAEs that ComfyUI detects, with random weights."""

import functools

import comfy.sd
import torch

from .originals import seeded

# ComfyUI builds a whole VAE from the few shapes by which it detects one.
_FLUX2 = {
    "decoder.conv_in.weight": (128, 32, 3, 3),
    "decoder.up.3.upsample.conv.weight": (128, 128, 3, 3),
    "bn.running_mean": (128,),
    "post_quant_conv.weight": (32, 32, 1, 1),
}


def _wan(width):
    return {
        "decoder.middle.0.residual.0.gamma": (4 * width, 1, 1, 1),
        "decoder.head.0.gamma": (width, 1, 1, 1),
        "encoder.conv1.weight": (width, 3, 3, 3, 3),
        "decoder.head.2.weight": (3, width, 3, 3, 3),
    }


MARKS = {
    "flux2": _FLUX2,
    "wan": _wan(8),
    "wide wan": _wan(32),
    "taef1": {"taesd_decoder.1.weight": (64, 16, 3, 3)},
}


@functools.lru_cache(maxsize=2)
def vae_weights(name):
    marks = {key: torch.zeros(shape) for key, shape in MARKS[name].items()}
    declared = comfy.sd.VAE(sd=marks).first_stage_model.state_dict()
    weights = {key: seeded(key, tuple(value.shape)) for key, value in declared.items()}
    return {key: w.abs() if "running_var" in key else w for key, w in weights.items()}


def stock_vae(weights):
    return comfy.sd.VAE(sd={key: weight.clone() for key, weight in weights.items()})


def round_trip(vae):
    """A picture's latent and what it decodes to, as one vector."""
    torch.manual_seed(0)
    latent = vae.encode(seeded("picture", (1, 32, 32, 3)).mul(30).sigmoid())
    return torch.cat([latent.flatten(), vae.decode(latent).flatten()])
