"""How a diffusion model runs its text encoder, which decides the error that it sees in a quant."""

from __future__ import annotations

from typing import NamedTuple

LAST = -1


class Reading(NamedTuple):
    """One model's way to run an encoder, as in its module in `comfy/text_encoders`.

    width: that of the encoder which the model takes. With None, it holds for any size.
    template: has the prompt at `{}`.
    drops_the_start: whether the states of the template's start are cut off.
    layers: those that it reads, numbered as transformers' `hidden_states`, or None for all. Only
        the last has been through the final norm.
    padded_to: the length to which `pad_token` fills the prompt, if the model reads those states.
    masks_padding: whether the tokens are kept from attending to the padding.
    """

    model: str
    width: int | None = None
    template: str = "{}"
    drops_the_start: bool = False
    layers: tuple[int, ...] | None = (LAST,)
    padded_to: int = 0
    pad_token: int = 0
    masks_padding: bool = False


# The last hidden states of the prompt alone, as Wan, Stable Audio and others read them.
BARE = Reading("")
