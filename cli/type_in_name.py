"""The type that an output's name promises, as in `model-Q8_0.gguf`."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping

from ..errors import GGUFError, printable

logger = logging.getLogger("lazygguf")

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:[IT]?Q\d(?:[-_.]?(?:K(?:[-_.]?(?:XL|[SML]))?|XXS|XS|NL|CR|[01SM]))?"
    r"|MXFP4|NVFP4)(?![A-Z0-9])"
)
_FLOAT = re.compile(r"(?<![A-Z0-9])(?:BF16|F(?:P|LOAT)?(?:16|32)|BFLOAT16|FP8)(?![A-Z0-9])")


def _plain(spelling: str) -> str:
    """Return the one form of `Q4_K_M` and `q4km`, or of `F16`, `fp16` and `float16`."""
    return re.sub(r"[-_.]|(?<=F)(P|LOAT)", "", spelling.upper())


def _spelled_in(path: str, with_quants: bool) -> list[str]:
    """List the types in a file's name. Beside a quant type, a float type is the source's."""
    name = os.path.basename(path).upper()
    return (with_quants and _QUANT.findall(name)) or _FLOAT.findall(name)


def without_types(name: str) -> str:
    """Return a model's name without the types in it, such as `-Q8_0` and `_fp8_e4m3fn_scaled`."""
    types = rf"[-_. ]*(?:{_QUANT.pattern}|{_FLOAT.pattern})(?:[-_.](?:E[45]M[23](?:FN)?|SCALED))*"
    return re.sub(types, "", name, flags=re.IGNORECASE).strip("-_. ")


def _meant(path: str, types: Mapping[str, str], with_quants: bool) -> dict[str, str | None]:
    """Return each type in the name with what it stands for, or None if that cannot be written."""
    known = {_plain(spelling): meant for spelling, meant in types.items()}
    return {each: known.get(_plain(each)) for each in _spelled_in(path, with_quants)}


def type_in_name(
    path: str, types: Mapping[str, str], option: str | None, with_quants: bool = True
) -> str | None:
    """Return the type that the name says, if any. `types` has what each spelling stands for."""
    found = _meant(path, types, with_quants)
    if len(set(found.values())) > 1 or None in found.values():
        why = "several types" if len(found) > 1 else "a type that is not written"
        remedy = f"Name it for one of {', '.join(dict.fromkeys(types.values()))}."
        remedy += f" Or give {option}." if option else ""
        raise GGUFError(path, f"its name says {why} ({', '.join(found)})", remedy)
    return next(iter(found.values()), None)


def point_out_another_type(
    path: str, types: Mapping[str, str], chosen: str, with_quants: bool = True
) -> None:
    """Warn if an option has chosen a type other than the one that the name says."""
    found = _meant(path, types, with_quants)
    if found and chosen not in found.values():
        message = "lazygguf: %s is named for %s, but has the type %s, as the options ask."
        logger.warning(message, printable(path), " and ".join(found), chosen)
