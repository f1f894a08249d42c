"""The `config` key of an LTX-2 model, for a file whose converter left it out.

ComfyUI builds these models from that key. Its defaults are not the published models' settings.
"""

from __future__ import annotations

import json
import logging
import re
from typing import Any

from ..container import GGUFFile
from ..errors import printable
from ..quant.tensor import StateDict

logger = logging.getLogger("lazygguf")

# What leaves no trace in the weights. It is the same in Lightricks' LTX-2, 2.3 and 2.5.
_PUBLISHED_BLOCKS = 48
_PUBLISHED_SETTINGS = {
    "rope_type": "split",
    "frequencies_precision": "float64",
    "causal_temporal_positioning": True,
    "use_middle_indices_grid": True,
    "av_ca_timestep_scale_multiplier": 1000.0,
}


def missing_metadata(file: GGUFFile, weights: StateDict) -> dict[str, str]:
    """Return the `config` key for an LTX-2 that lacks it, and nothing for any other model."""
    marks = ("audio_adaln_single.linear.weight", "transformer_blocks.0.scale_shift_table")
    if "config" in file.metadata or not all(key in weights for key in marks):
        return {}
    config, settings = _config_of_weights(weights), "ComfyUI's defaults"
    if _count_blocks(weights, "transformer_blocks") == _PUBLISHED_BLOCKS:
        config, settings = config | _PUBLISHED_SETTINGS, "the published model's"
    logger.warning(
        "lazygguf: %s lacks LTX-2's config key. Its sizes are taken from the weights, and its "
        "other settings are %s. If results look wrong, use a conversion that has the key.",
        printable(file.path),
        settings,
    )
    return {"config": json.dumps({"transformer": config})}


def _count_blocks(weights: StateDict, prefix: str) -> int:
    matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", key) for key in weights)
    return len({match[1] for match in matches if match})


def _config_of_weights(weights: StateDict) -> dict[str, Any]:
    """Derive the arguments of ComfyUI's `LTXAVModel` from the weights."""
    block = "transformer_blocks.0."
    config: dict[str, Any] = {
        "cross_attention_adaln": len(weights[block + "scale_shift_table"]) == 9,
        "use_prompt_adaln_single": "prompt_adaln_single.linear.weight" in weights,
        "apply_gated_attention": block + "attn1.to_gate_logits.weight" in weights,
        "ff_bias": block + "ff.net.2.bias" in weights,
        "audio_ff_bias": block + "audio_ff.net.2.bias" in weights,
        "caption_proj_before_connector": "caption_projection.linear_2.weight" not in weights,
        "caption_projection_first_linear": "caption_projection.linear_1.weight" in weights,
    }
    for name, option in (("video", "connector"), ("audio", "audio_connector")):
        connector = f"{name}_embeddings_connector."
        if (registers := weights.get(connector + "learnable_registers")) is None:
            continue
        # From LTX-2.3 on, each head has a gate. Before that, heads were 128 wide.
        gates = weights.get(connector + "transformer_1d_blocks.0.attn1.to_gate_logits.weight")
        heads = max(registers.shape[-1] // 128, 1) if gates is None else len(gates)
        config |= {
            f"{option}_num_attention_heads": heads,
            f"{option}_attention_head_dim": registers.shape[-1] // heads,
            "connector_num_layers": _count_blocks(weights, connector + "transformer_1d_blocks"),
            "connector_apply_gated_attention": gates is not None,
        }
    return config
