"""The config and tokenizer that ComfyUI has for an encoder whose file has only weights.

They are read from ComfyUI's folder as text, so the command needs none of its requirements.
"""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path
from typing import Any

from ..families import Family
from ..families.configs import EMBEDDING, DecoderMapping, Shapes

_ENCODERS = "comfy/text_encoders"


def is_comfyui(folder: Path) -> bool:
    return (folder / _ENCODERS / "llama.py").is_file()


def comfyui_around_the_pack() -> Path | None:
    """Return the ComfyUI in whose `custom_nodes` the pack lies, if it does."""
    return next(filter(is_comfyui, Path(__file__).absolute().parents), None)


def folders_in(comfyui: Path) -> list[Path]:
    """Return the folders that the configs and the tokenizers are read from."""
    return [comfyui / _ENCODERS, *(comfyui / _ENCODERS).glob("*_tokenizer")]


def _config_classes(comfyui: Path) -> list[dict[str, Any]]:
    """Return the constant fields of each class in `llama.py`, but for subclasses (variants)."""
    classes = []
    for node in ast.parse((comfyui / _ENCODERS / "llama.py").read_bytes()).body:
        if isinstance(node, ast.ClassDef) and not node.bases:
            fields = {}
            for line in node.body:
                if isinstance(line, ast.Assign | ast.AnnAssign) and line.value:
                    target = line.targets[0] if isinstance(line, ast.Assign) else line.target
                    with contextlib.suppress(ValueError):
                        fields[ast.unparse(target)] = ast.literal_eval(line.value)
            classes.append(fields)
    return classes


def config_fields_in(
    comfyui: Path, mapping: DecoderMapping, shapes: Shapes
) -> dict[str, Any] | None:
    """Return the fields of ComfyUI's config class for a decoder of these sizes, if it has one."""
    mlp, width = shapes["model.layers.0.mlp.up_proj.weight"]
    wanted = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "transformer_type": mapping.transformer_type,
        "qkv_bias": mapping.qkv_bias,
    }
    fitting = [each for each in _config_classes(comfyui) if wanted.items() <= each.items()]
    # ACE-Step's language models differ from Qwen3's in the length of their embedding.
    rows, _ = shapes[EMBEDDING]
    return max(fitting, key=lambda each: each.get("vocab_size") == rows, default=None)


def tokenizer_in(comfyui: Path, family: Family, model_type: str) -> Path | None:
    """Return the folder of the tokenizer that ComfyUI ships for this model, if it ships one."""
    if family.comfyui_tokenizer and model_type == family.hf_model_types[0]:
        return comfyui / _ENCODERS / family.comfyui_tokenizer
    return None
