"""Checks a load for tensors that no layer took."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection

from ...errors import GGUFError, printable, some
from ...families.detect import FileKind, IdentifiedFile
from ...weights.scales import PART_OF_A_WEIGHT

logger = logging.getLogger("lazygguf")

# What a whole checkpoint has besides the diffusion model, what only training reads, and what only
# ComfyUI's detection reads: markers, and the positions that its PixArt computes anew.
_SAFE_TO_IGNORE = re.compile(
    r"(first_stage_model|(audio_)?vae|vocoder|cond_stage_model|conditioner|text_encoders?"
    r"|text_embedding_projection|model_ema)\."
    r"|(sqrt_|log_|posterior_|alphas_cumprod|betas$|logvar$)"
    r"|.*(_extra_state|num_batches_tracked)$|accum_|__\w+__$|pos_embed$"
)


def names_outside(identified: IdentifiedFile, prefix: str) -> list[str]:
    """List the tensors beside a VAE or a ControlNet. Those of a whole checkpoint are expected."""
    if identified.kind == FileKind.DIFFUSION:
        return []
    return [name for name in identified.file.tensors if not name.startswith(prefix)]


def check_unexpected_keys(
    path: str, keys: Collection[str], safe_to_ignore: re.Pattern[str] = _SAFE_TO_IGNORE
) -> None:
    """Warn of keys that no layer took, and refuse the file if its weights depend on them."""
    keys = sorted(key for key in keys if not safe_to_ignore.match(key))
    if parts := [key for key in keys if PART_OF_A_WEIGHT.search(key)]:
        found = f"its weights depend on {some(parts)}, a quantization that cannot be applied"
        raise GGUFError(path, found, "Use a file that was converted from the unquantized model.")
    if keys:
        logger.warning(
            "lazygguf: %s: ComfyUI's model has no place for %s, which may change its results. "
            "Update ComfyUI if the model is new.",
            printable(path),
            some(keys),
        )
