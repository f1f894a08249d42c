"""For `encode --type`: what CLIP Text Encode gives after one of our loaders, in batches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import comfy.sd
import comfyui_version
import torch

from ...encode.bulk import MAX_CHARACTERS, Encoded
from ...errors import GGUFError, is_out_of_memory
from ...quant.matmuls import as_setting
from ...storage.cache import EncodingCache
from ...storage.inputs import InputFiles
from .. import host
from ..caching import keys
from ..caching.build_record import NotCacheable, build_record_of
from ..feature import error_summary
from ..loading.reporting import wrap_errors
from ..text_encoders.clip import arguments_of
from ..text_encoders.clip_loader import load_clip
from ..text_encoders.z_image import has_qwen3_vls_tower
from .batches import run_together
from .literal import MAY_BE_SYNTAX, without_prompt_syntax

# As CLIP Text Encode calls `encode_from_tokens`, by way of `encode_from_tokens_scheduled`.
_OPTIONS = {"return_pooled": True, "return_dict": True}


def _token_count(tokens: Any) -> int:
    """Count the tokens in a result of `CLIP.tokenize`, with the padding.

    Each encoder of a CLIP has rows of tokens, and the longest counts.
    """
    if isinstance(tokens, dict):
        return max(map(_token_count, tokens.values()), default=0)
    if isinstance(tokens, list):
        return sum(len(row) if isinstance(row, list) else 1 for row in tokens)
    return 0


def _problem(error: Exception) -> str:
    """Describe why a prompt failed. A lack of memory is raised again: no prompt is to blame."""
    if is_out_of_memory(error):
        raise error
    return (
        error.found if isinstance(error, GGUFError) else f"ComfyUI failed ({error_summary(error)})"
    )


class ComfyUIEncoder:
    """The `encode.bulk.Encoder` that gives ComfyUI's conditioning."""

    cache: EncodingCache | None

    def __init__(
        self,
        paths: Sequence[str],
        type_name: str,
        mmproj: str,
        matmul: str,
        layer: int | None,
        syntax: str,
        device: torch.device,
        cache: EncodingCache,
    ) -> None:
        self.path, self.cache, self._is_literal = paths[0], cache, syntax == "literal"
        host.DISK_CACHE.require()  # Each shard records its prompts' keys.
        if self._is_literal:
            host.LITERAL_PROMPTS.require()
        with torch.inference_mode():
            self.clip = load_clip(
                paths, type_name, "cpu" if device.type == "cpu" else "default", mmproj, matmul
            )
        self.clip.clip_layer(layer)
        try:
            record = build_record_of(self.clip)
            # `file_digests` then checks that they are still as they were loaded.
            self.files = InputFiles.watching(
                path for each in record.known_files() for path in (*each.encoder, *each.projector)
            )
            self._key = keys.encoder_key(self.clip, self.cache.digest_folder)
            files = keys.file_digests(record, self.cache.digest_folder)
        except NotCacheable as why:
            raise GGUFError(self.path, str(why), "Run the command again.") from why
        self.options: dict[str, Any] = {
            "comfyui": comfyui_version.__version__,
            "type": type_name,
            "layer": layer,
            "syntax": syntax,
            **as_setting(matmul),
        }
        # Version 0.1.0 gave other results for these files, so its folders must not be continued.
        if has_qwen3_vls_tower(self.clip):
            self.options["encodes_as"] = "Z-Image"
        self.settings = {"files": files} | self.options

    def _tokens(self, prompt: str) -> Any:
        try:
            with without_prompt_syntax() if self._is_literal else contextlib.nullcontext():
                return self.clip.tokenize(prompt)
        except Exception as error:
            raise GGUFError(self.path, _problem(error)) from error

    def count_tokens(self, prompt: str) -> int:
        return max(1, _token_count(self._tokens(prompt)))

    def is_changed_by_syntax(self, prompt: str) -> bool:
        if self._is_literal or len(prompt) > MAX_CHARACTERS or not MAY_BE_SYNTAX.search(prompt):
            return False
        try:
            host.LITERAL_PROMPTS.require()
            with without_prompt_syntax():
                literal = self.cache_key(prompt)
            return literal != self.cache_key(prompt)
        except GGUFError:  # The job reports a bad prompt.
            return False

    def _cache_key(self, tokens: Any) -> str:
        stock = functools.partial(comfy.sd.CLIP.encode_from_tokens, self.clip)
        return keys.entry_key(self._key, arguments_of(stock, tokens, **_OPTIONS))

    def cache_key(self, prompt: str) -> str:
        return self._cache_key(self._tokens(prompt))

    def _encode_one(self, tokens: Any, key: str) -> Encoded:
        try:
            return Encoded(self.clip.encode_from_tokens(tokens, **_OPTIONS), cache_key=key)
        except Exception as error:
            return Encoded(problem=_problem(error))

    @torch.inference_mode()
    def encode(self, prompts: Sequence[str]) -> list[Encoded]:
        def explain(error: Exception) -> GGUFError:
            remedy = "Check that the type fits, with `lazygguf inspect`."
            return GGUFError(self.path, "ComfyUI could not encode", remedy, error_summary(error))

        all_tokens = list(map(self._tokens, prompts))
        encodes = [functools.partial(self._encode_one, t, self._cache_key(t)) for t in all_tokens]
        with wrap_errors(self.path, explain):
            return run_together(encodes)
