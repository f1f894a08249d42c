"""What a fix for a text encoder is given, and how it is registered.

A fix is one function that runs before or after ComfyUI builds the encoder. It changes the instance,
never ComfyUI's class. It first looks for its cause, so it does nothing on a ComfyUI without that.
`clip_loader.py` runs those of `common_fixes.py`, then of `model_fixes.py`, then of `z_image.py`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.sd

from ..loading.stubs import Stub, set_outside_module_tree
from .state_dicts import EncoderStateDict


@dataclass
class BuildRequest:
    """What `comfy.sd.load_text_encoder_state_dicts` is about to be given."""

    state_dicts: list[EncoderStateDict]
    type_name: str
    model_options: dict[str, Any]

    def detected_as(self, te_model: str) -> list[EncoderStateDict]:
        return [state_dict for state_dict in self.state_dicts if state_dict.te_model == te_model]


@dataclass
class BuiltEncoder:
    """The module of ComfyUI's that one file was loaded into.

    A fix takes the keys that it accounts for out of `missing` and `unexpected`. Any that remain
    are the cause of an error.
    """

    request: BuildRequest
    clip: comfy.sd.CLIP
    state_dict: EncoderStateDict
    root: Any
    missing: set[str]
    unexpected: list[str]

    def leave_out(self, path: str, stand_in: Stub | None) -> None:
        """Replace the module at `path` with `stand_in`, and accept that its keys are missing."""
        self.missing = {key for key in self.missing if not key.startswith(path + ".")}
        set_outside_module_tree(self.root, path, stand_in)

    def ignore(self, pattern: str) -> None:
        """Accept that the model has no use for the file's keys that begin with this pattern."""
        self.unexpected = [key for key in self.unexpected if not re.match(pattern, key)]


FixBefore = Callable[[BuildRequest], None]
FixAfter = Callable[[BuiltEncoder], None]


class Fixes:
    """One module's fixes, in the order in which it defines them. They run in that order."""

    def __init__(self) -> None:
        self.before: list[FixBefore] = []
        self.after: list[FixAfter] = []

    def before_build(self, fix: FixBefore) -> FixBefore:
        self.before.append(fix)
        return fix

    def after_build(self, fix: FixAfter) -> FixAfter:
        self.after.append(fix)
        return fix
