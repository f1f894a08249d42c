"""Explains the error that a diffusion model raises for another model's text encoder."""

from __future__ import annotations

import functools
import re
from typing import Any

import comfy.patcher_extension
from comfy.model_patcher import ModelPatcher

from ...errors import GGUFError, brief
from ...families.node_names import TITLES
from ...families.required_files import RequiredFiles, required_files_of
from .. import host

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


def _widths(executor: Any) -> set[int]:
    conds = executor.class_obj.conds.values()
    prompts = (cond.get("cross_attn") for each in conds for cond in each)
    return {prompt.shape[-1] for prompt in prompts if hasattr(prompt, "shape")}


def _sample(path: str, executor: Any, *args: Any, **options: Any) -> Any:
    advice = host.WRONG_ENCODER_ADVICE
    widths = advice.attempt(_widths, executor) or set()
    try:
        return executor(*args, **options)
    except RuntimeError as error:
        for pattern in _WRONG_WIDTH:
            match = re.search(pattern, str(error))
            if not match or int(match["given"]) not in widths - {int(match["wanted"])}:
                continue
            if remedy := advice.attempt(lambda: _remedy(executor.class_obj.model_patcher.model)):
                raise GGUFError(
                    path,
                    "the text encoder does not fit this model",
                    remedy,
                    f"the prompt's conditioning is {match['given']} wide, and the model takes "
                    f"{match['wanted']} ({brief(error)})",
                ) from error
        raise


def explain_wrong_encoder(patcher: ModelPatcher, path: str) -> None:
    """Add the sampling wrapper that explains the error for a wrong encoder.

    The wrapper stands around the whole sampling, so it costs no step anything.
    """
    wrapper = functools.partial(_sample, path)
    kind = comfy.patcher_extension.WrappersMP.OUTER_SAMPLE
    patcher.add_wrapper_with_key(kind, "lazygguf", wrapper)
