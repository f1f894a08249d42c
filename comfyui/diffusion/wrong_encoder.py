"""Explains the error that a diffusion model raises for another model's text encoder."""

from __future__ import annotations

import functools
import re
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...errors import GGUFError, brief
from ...families.node_names import TITLES
from ...families.required_files import RequiredFiles, required_files_of

# The first layer that reads the conditioning is a packed Linear, a dense one or a norm. Each says
# in its own words which width it was given, and which it wanted.
_WRONG_WIDTH = (
    r"cannot multiply \(\d+, (?P<given>\d+)\) .* weight of \(\d+, (?P<wanted>\d+)\)",
    r"shapes cannot be multiplied \(\d+x(?P<given>\d+) and (?P<wanted>\d+)x\d+\)",
    r"normalized_shape=\[(?P<wanted>\d+)\].* size ?\[[\d, ]*?(?P<given>\d+)\]",
)


def required_files_for(model: Any) -> RequiredFiles | None:
    """Return the encoders and the VAE that go with a `comfy.model_base.BaseModel`, if known."""
    return required_files_of(type(model.model_config).__name__, model.model_config.unet_config)


def _remedy(model: Any) -> str:
    known = required_files_for(model)
    if known is None:
        return "Load the text encoder that the model's page names, and check the loader's type."
    with_type = f", with the type {known.type}" if known.type else ""
    return f"For {known.model}, load {known.encoder} in {TITLES[known.node]}{with_type}."


def _sample(path: str, executor: Any, *args: Any, **options: Any) -> Any:
    guider = executor.class_obj
    prompts = (cond.get("cross_attn") for conds in guider.conds.values() for cond in conds)
    widths = {prompt.shape[-1] for prompt in prompts if hasattr(prompt, "shape")}
    try:
        return executor(*args, **options)
    except RuntimeError as error:
        for pattern in _WRONG_WIDTH:
            match = re.search(pattern, str(error))
            if match and int(match["given"]) in widths - {int(match["wanted"])}:
                raise GGUFError(
                    path,
                    "the text encoder does not fit this model",
                    _remedy(guider.model_patcher.model),
                    f"the prompt's conditioning is {match['given']} wide, and the model takes "
                    f"{match['wanted']} ({brief(error)})",
                ) from error
        raise


def explain_wrong_encoder(patcher: ModelPatcher, path: str) -> None:
    """Add the sampling wrapper that explains the error for a wrong encoder.

    The wrapper stands around the whole sampling, so it costs no step anything.
    """
    wrapper = functools.partial(_sample, path)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "lazygguf", wrapper)
