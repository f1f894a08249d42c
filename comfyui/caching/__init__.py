"""CLIP Disk Cache (GGUF): keeps a CLIP's results on disk.

`keys.py` says what a key covers, from the `build_record.py` that the loader left. `foreign_code.py`
finds what no key can cover. `status.py` is what the node shows. The folder itself is managed by
`storage/cache.py`.
"""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths

from ...errors import GGUFError, brief, is_out_of_memory
from ...storage.cache import DEFAULT_LIMIT, EncodingCache
from ...storage.fingerprints import NotData
from .. import host
from ..ui import runs
from .build_record import NotCacheable, build_record_of
from .keys import encoder_key, entry_key
from .status import HIT, MISS, NOT_CACHED, CacheStatus

logger = logging.getLogger("lazygguf")

# As a key in extra_model_paths.yaml, it moves the cache.
FOLDER_KEY = "lazygguf_cache"

# How often a node has run with each `max_size_gb`.
_runs_by_size: Counter[float] = Counter()


def default_folder() -> Path:
    chosen, _ = folder_paths.folder_names_and_paths.get(FOLDER_KEY, ([], set()))
    return Path(chosen[0] if chosen else folder_paths.get_system_user_directory(FOLDER_KEY))


def _say_not_cached(why: object) -> None:
    logger.warning("lazygguf: the encoding is not cached, because %s.", why)


@contextlib.contextmanager
def _saying_faults_of(cache: EncodingCache, say: Callable[[str], None]) -> Iterator[None]:
    """End the block at a fault of the folder, and give `say` the cause. No node fails for it."""
    try:
        yield
    except GGUFError as error:
        say(f"{brief(error.path, 300)} is damaged. {error.remedy.rstrip('.')}")
    except OSError as error:
        if is_out_of_memory(error):
            raise
        say(f"{brief(cache.folder, 300)} cannot be written ({error.strerror})")


def times_outgrown(gigabytes: float | None) -> int:
    """Count the runs with a larger size, for `IS_CHANGED`.

    After one of those, a node must run again to trim the folder, though ComfyUI has it cached.
    """
    runs.follow()
    return sum(count for size, count in _runs_by_size.items() if size > (gigabytes or size))


def _say_not_trimmed(why: str) -> None:
    logger.warning("lazygguf: the cache is not kept within its size, because %s.", why)


def with_cache(clip: comfy.sd.CLIP, gigabytes: float) -> comfy.sd.CLIP:
    """Return a clone of `clip` that uses the disk cache, as its own clones do.

    The folder is trimmed now, so that a lower limit does not wait for a miss.
    """
    _runs_by_size[gigabytes] += 1
    if not hasattr(clip, "disk_cache"):
        logger.warning(
            "lazygguf: nothing is cached, because the files of this text encoder are unknown. "
            "Load it with CLIPLoader (GGUF) or one of its siblings. They take safetensors too."
        )
    if not hasattr(clip, "disk_cache") or not host.DISK_CACHE.works():
        runs.status_setter()("Nothing is cached")
        return clip
    limit = round(gigabytes * 10**9)
    cache = EncodingCache(default_folder(), None if limit == DEFAULT_LIMIT else limit)
    with _saying_faults_of(cache, _say_not_trimmed):
        cache.trim()
        limit = cache.limit
    clone = clip.clone()
    clone.disk_cache, clone.cache_status = cache, CacheStatus(limit)
    return clone


def _store(clip: comfy.sd.CLIP, cache: EncodingCache, key: str, result: Any) -> bool:
    """Put a result in the cache, and return whether it is there."""
    size = 0
    try:
        with _saying_faults_of(cache, _say_not_cached):
            build_record_of(clip).require_unchanged_files()  # They were read during the encode.
            if not (size := cache.put(key, result)):
                _say_not_cached("it is larger than the size limit of the whole cache")
            cache.trim()
    except NotCacheable as why:
        _say_not_cached(why)
    except NotData as what:
        _say_not_cached(f"it holds {what}")
    return size > 0


def _key(clip: comfy.sd.CLIP, cache: EncodingCache, arguments: dict[str, Any]) -> str | None:
    try:
        return entry_key(encoder_key(clip, cache.digest_folder), arguments)
    except NotCacheable as why:
        _say_not_cached(why)
        return None


def cached(clip: comfy.sd.CLIP, arguments: dict[str, Any], encode: Callable[[], Any]) -> Any:
    """Return the result of `encode()`, from the CLIP's disk cache if that has it.

    The result must depend on nothing but `clip` and `arguments`.
    """
    cache: EncodingCache = clip.disk_cache
    key = _key(clip, cache, arguments)
    result = cache.get(key, comfy.model_management.intermediate_device()) if key else None
    if result is None:
        result = encode()
        outcome = MISS if key and _store(clip, cache, key, result) else NOT_CACHED
    else:
        outcome = HIT
        logger.info("lazygguf: the encoding came from the cache.")
    if clip.cache_status:
        clip.cache_status.count(outcome)
    return result
