"""What a file is: the text-encoder families as records, and the code that reads those records.

Nothing here imports torch, so that `lazygguf inspect` starts at once.
"""

from __future__ import annotations

import importlib
import pkgutil

from . import encoders
from .schema import Family


def _find_families() -> tuple[Family, ...]:
    """Return every `Family` in the modules of `encoders/`.

    Their order shows in lists, but decides nothing: a file matches one family at most.
    """
    found: list[Family] = []
    for name in sorted(module.name for module in pkgutil.iter_modules(encoders.__path__)):
        module = importlib.import_module(f"{encoders.__name__}.{name}")
        found += [value for value in vars(module).values() if isinstance(value, Family)]
    return tuple(dict.fromkeys(found))  # One module may import another's family.


FAMILIES = _find_families()
