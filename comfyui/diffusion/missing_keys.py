"""Checks a diffusion model, a VAE or a ControlNet for layers that got no weight."""

from __future__ import annotations

import logging
import re

from torch.nn import Module

from ...errors import ANOTHER_CONVERSION, GGUFError, printable, some
from ..loading.stubs import Stub, set_outside_module_tree

logger = logging.getLogger("lazygguf")

# The buffers that ComfyUI computes (SVD, Wan Animate, SeedVR2) or never reads (PixArt, SAM 3).
# Any other may hold only what was in memory, as a parameter does.
_OPTIONAL_BUFFER = re.compile(r"(.*\.)?(mix_factor|kernel|rope\.freqs|y_embedding|no_mem_pos_enc)")


def _optional_buffers(model: Module) -> set[str]:
    """Return the keys that a file need not have. An empty buffer only marks a kind of model."""
    return {
        key
        for key, buffer in model.named_buffers(remove_duplicate=False)
        if buffer.numel() == 0 or _OPTIONAL_BUFFER.fullmatch(key)
    }


def _absent_modules(model: Module, missing: set[str], path: str = "") -> list[str]:
    """Return the paths of the outermost modules that got no weight at all.

    A numbered block is never among them, because it always runs.
    """
    found = []
    for name, child in model.named_children():
        prefix = f"{path}{name}."
        if name.isdigit() or not any(key.startswith(prefix) for key in missing):
            continue
        if {prefix + key for key, _ in child.named_parameters()} <= missing:
            found.append(path + name)
        else:
            found += _absent_modules(child, missing, prefix)
    return found


def check_missing_keys(path: str, model: Module, name: str, missing: set[str]) -> list[str]:
    """Refuse a model with missing keys, unless they make up whole modules.

    Such a module may never run, so it is replaced by a stub. Return the paths of those modules.
    """
    missing = missing - _optional_buffers(model)
    absent = _absent_modules(model, missing)
    prefixes = tuple(f"{module}." for module in absent)
    if rest := sorted(key for key in missing if not key.startswith(prefixes)):
        raise GGUFError(path, f"this {name} file is missing the weights {some(rest)}")
    for module in absent:
        found = f"this {name} file is missing the weights of {module}, which this workflow runs"
        remedy = ANOTHER_CONVERSION
        if module.endswith("_embeddings_connector"):
            remedy = "Give the text encoder's loader a second file that has LTX-2's connectors."
        set_outside_module_tree(model, module, Stub(path, found, remedy))
    if absent:
        message = "lazygguf: %s has no weights for %s. That is an error only if they are used."
        logger.warning(message, printable(path), some(absent))
    return absent
