"""Finds a device's integer product for a format, and checks it at its first use."""

from __future__ import annotations

import importlib.util
import logging
import os
import sys
from collections.abc import Iterable

import torch

from ...errors import SAID_ONCE, is_out_of_memory
from ..backends import selection
from ..formats import Format
from ..once import Once
from .interface import Product, Unavailable
from .kitchen import KitchenProduct

logger = logging.getLogger("lazygguf")

_warned: set[torch.device] = set()


def _on_the_cpu(fmt: Format, dtype: torch.dtype) -> Product:
    if importlib.util.find_spec("llvmlite") is None:
        command = f"{sys.executable} -m pip install llvmlite"
        raise Unavailable(f"llvmlite is not installed. Run `{command}`, and start again")
    if os.environ.get(selection.ONLY) == "torch":
        raise Unavailable(f"{selection.ONLY}=torch is set. Start again without it")
    if dtype != torch.float32:
        raise Unavailable(f"the model computes in {dtype}. Run it in float32")
    from .cpu import CpuProduct

    return CpuProduct(fmt)


@Once
def choose(device: torch.device, fmt: Format, dtype: torch.dtype) -> Product | str:
    """Return the product that has passed its check, or else why there is none."""
    try:
        is_cpu = device.type == "cpu"
        product = _on_the_cpu(fmt, dtype) if is_cpu else KitchenProduct(device, fmt, dtype)
        if product.is_right():
            return product
        fault = f"the {product.name} kernel gave wrong sums"
    except Unavailable as why:
        return str(why)
    except Exception as error:  # Compilers and drivers fail in many types of their own.
        # A lack of memory says nothing about the product, so it must not be remembered.
        if is_out_of_memory(error):
            raise
        logger.debug("lazygguf: int8 failed for %s", fmt.name, exc_info=True)
        fault = f"the kernel {selection.failure_text(error)}"
    return f"{fault}. Update torch, comfy-kitchen and llvmlite, and report it if it stays"


def _warn(device: torch.device, why: str, extra: dict[str, bool] | None = None) -> None:
    _warned.add(device)
    message = "lazygguf: matmul is exact on %s and not int8, because %s."
    logger.warning(message, device, why, extra=extra)


def product_for(device: torch.device, fmt: Format, dtype: torch.dtype) -> Product | None:
    """Return the product, or None. The first None for a device comes with a warning."""
    if not isinstance(product := choose(device, fmt, dtype), str):
        return product
    if device not in _warned:
        _warn(device, product, SAID_ONCE)
    return None


def prepare(device: torch.device, formats: Iterable[Format], dtype: torch.dtype) -> None:
    """Check the products of a model that is being loaded, so that its loader gives any warning."""
    device = torch.empty(0, device=device).device  # A tensor's device has its index.
    products = [choose(device, fmt, dtype) for fmt in formats]
    if faults := [each for each in products if isinstance(each, str)]:
        _warn(device, faults[0])
    elif not isinstance(product := products[0], str):
        logger.info("lazygguf: matmul is int8 on %s, by the %s kernel", device, product.name)
