"""CLIP Disk Cache (GGUF): keeps a CLIP's results on disk.

`keys.py` says what a key covers, from the `build_record.py` that the loader left. `foreign_code.py`
finds what no key can cover. The folder itself is managed by `storage/cache.py`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths

from ...errors import GGUFError, brief, is_out_of_memory
from ...storage.cache import DEFAULT_LIMIT, EncodingCache
from ...storage.fingerprints import NotData
from .. import host
from .build_record import NotCacheable, build_record_of
from .keys import encoder_key, entry_key

logger = logging.getLogger("lazygguf")

# As a key in extra_model_paths.yaml, it moves the cache.
FOLDER_KEY = "lazygguf_cache"


def default_folder() -> Path:
    chosen, _ = folder_paths.folder_names_and_paths.get(FOLDER_KEY, ([], set()))
    return Path(chosen[0] if chosen else folder_paths.get_system_user_directory(FOLDER_KEY))


def _say_not_cached(why: object) -> None:
    logger.warning("lazygguf: the encoding is not cached, because %s.", why)


def with_cache(clip: comfy.sd.CLIP, gigabytes: float) -> comfy.sd.CLIP:
    """Return a clone of `clip` that uses the disk cache, as its own clones do."""
    if not hasattr(clip, "disk_cache"):
        logger.warning(
            "lazygguf: nothing is cached, because the files of this text encoder are unknown. "
            "Load it with CLIPLoader (GGUF) or one of its siblings. They take safetensors too."
        )
        return clip
    if not host.DISK_CACHE.works():
        return clip
    clone = clip.clone()
    limit = round(gigabytes * 10**9)
    clone.disk_cache = EncodingCache(default_folder(), None if limit == DEFAULT_LIMIT else limit)
    return clone


def _store(clip: comfy.sd.CLIP, cache: EncodingCache, key: str, result: Any) -> None:
    try:
        build_record_of(clip).require_unchanged_files()  # They were read during the encode.
        if not cache.put(key, result):
            _say_not_cached("it is larger than the size limit of the whole cache")
        cache.trim()
    except NotCacheable as why:
        _say_not_cached(why)
    except GGUFError as error:
        _say_not_cached(f"{brief(error.path, 300)} is damaged. {error.remedy.rstrip('.')}")
    except NotData as what:
        _say_not_cached(f"it holds {what}")
    except OSError as error:
        if is_out_of_memory(error):
            raise
        _say_not_cached(f"{brief(cache.folder, 300)} cannot be written ({error.strerror})")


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
    cache: EncodingCache | None = clip.disk_cache
    if cache is None or (key := _key(clip, cache, arguments)) is None:
        return encode()
    result = cache.get(key, comfy.model_management.intermediate_device())
    if result is None:
        result = encode()
        _store(clip, cache, key, result)
    else:
        logger.info("lazygguf: the encoding came from the cache.")
    return result
