"""Whether this ComfyUI can run the layers that a GGUF file has in ComfyUI's own quant formats."""

from __future__ import annotations

import comfy.quant_ops

from ...errors import GGUFError, brief
from ...quant.tensor import StateDict
from ...weights.scales import read_comfy_quant_config
from .. import host

_KNOWN_AS = {"int8_tensorwise": "Q8_CR", "convrot_w4a4": "Q4_CR"}


def require_formats(path: str, weights: StateDict) -> None:
    """Refuse a file with a `comfy_quant` config that this ComfyUI cannot run."""
    configs = {
        key: read_comfy_quant_config(stored)
        for key, stored in weights.items()
        if key.endswith(".comfy_quant")
    }
    for key, config in configs.items():
        host.COMFY_QUANTS.require()
        name, rotation = config["format"], host.ROTATED_QUANTS
        if config.get("convrot") and rotation.is_expected:
            rotation.require()
        if name not in comfy.quant_ops.QUANT_ALGOS or (config.get("convrot") and rotation.fault()):
            layer = brief(key.removesuffix(".comfy_quant"))
            found = f"{layer} is {_KNOWN_AS[name]} ({name}), which this ComfyUI cannot run"
            raise GGUFError(path, found, "Update ComfyUI, or use a Q8_0 or Q4_K_M file.")
