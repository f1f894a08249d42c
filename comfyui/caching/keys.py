"""The key of a result: a digest of all that can change it, and of nothing about the machine."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.weight_adapter
import comfyui_version

from ...errors import brief
from ...storage.cache import FORMAT_VERSION
from ...storage.fingerprints import NotData, file_digest, fingerprint
from ..source_digest import SourceWasUpdated, digest_of_sources
from ..text_encoders import skipping
from .build_record import BuildRecord, NotCacheable, build_record_of, is_plain, settings_of
from .foreign_code import refuse_foreign_code

_OUR_FOLDER = Path(__file__).resolve().parents[2]


@functools.cache
def code_digests() -> tuple[str, str]:
    """Return a digest of ComfyUI's source and one of lazygguf's."""
    comfy_folder = Path(comfy.sd.__file__).parent
    configs = [*comfy_folder.glob("*.json"), *comfy_folder.glob("text_encoders/*.json")]
    ours = list(_OUR_FOLDER.glob("*.py"))
    for package in _OUR_FOLDER.glob("*/__init__.py"):
        ours += [*package.parent.rglob("*.py"), *package.parent.rglob("*.h")]
    theirs = [*comfy_folder.rglob("*.py"), *configs]
    try:
        return digest_of_sources(comfy_folder, theirs), digest_of_sources(_OUR_FOLDER, ours)
    except SourceWasUpdated as path:
        raise NotCacheable(f"{brief(path, 300)} was updated, and ComfyUI needs a restart") from None


def file_digests(record: BuildRecord, digest_folder: Path) -> list[dict[str, list[str]]]:
    def digest(path: str) -> str:
        may_cancel = comfy.model_management.throw_exception_if_processing_interrupted
        return file_digest(path, digest_folder, lambda _: may_cancel())

    record.require_unchanged_files()
    return [
        {"encoder": list(map(digest, files.encoder)), "mmproj": list(map(digest, files.projector))}
        for files in record.known_files()
    ]


def _adapter_as_data(value: Any) -> object:
    """Return one of ComfyUI's weight adapters, such as a LoRA or a LoKr, as data to digest.

    Any other value is refused, because another pack's class could apply its weights in any way.
    """
    is_adapter = isinstance(value, comfy.weight_adapter.WeightAdapterBase)
    if is_adapter and type(value).__module__.startswith("comfy."):
        return [type(value).__name__, value.weights]
    raise NotData(value)


def _hooks(clip: comfy.sd.CLIP) -> object:
    """Return the CLIP's forced hooks as data to digest.

    ComfyUI applies them whenever it loads the model, with or without a schedule.
    """
    if (hooks := clip.patcher.forced_hooks) is None:
        return None
    return [
        {
            "patches": clip.patcher.hook_patches.get(hook.hook_ref, {}),
            "strength": hook.strength,
            "keyframes": [[at.start_percent, at.strength] for at in hook.hook_keyframe.keyframes],
        }
        for hook in hooks.hooks
    ]


def _settings_of_clip(clip: comfy.sd.CLIP) -> dict[str, Any]:
    """Return the CLIP's plain attributes: `layer_idx`, and any that a later ComfyUI adds.

    The tokenizer's options are left out, because they show in the tokens.
    """
    own = {name: value for name, value in vars(clip).items() if name != "tokenizer_options"}
    return {name: value for name, value in own.items() if value is not None and is_plain(value)}


def _changed_settings(clip: comfy.sd.CLIP, record: BuildRecord) -> dict[str, Any]:
    """Return the modules' settings that have changed since the build.

    Object patches are left out, because the model has them from whichever clone ran last.
    """
    now = settings_of(clip.cond_stage_model)
    patched = {*clip.patcher.object_patches, *clip.patcher.object_patches_backup}
    paths = (now.keys() | record.settings.keys()) - patched
    return {path: now.get(path) for path in paths if now.get(path) != record.settings.get(path)}


def encoder_key(clip: comfy.sd.CLIP, digest_folder: Path) -> str:
    """Return a digest of all that decides a result, apart from the prompt.

    `digest_folder` is where `file_digest` keeps its cached digests.
    """
    record, patcher = build_record_of(clip), clip.patcher
    refuse_foreign_code(clip, record)
    try:
        parts = {
            "format": FORMAT_VERSION,
            "comfyui": comfyui_version.__version__,
            "code": code_digests(),
            "files": file_digests(record, digest_folder),
            "type": record.type_name,
            "matmul": record.matmul,
            "dtype": record.dtype,
            "skipping": skipping.is_switched_on(),
            "clip": _settings_of_clip(clip),
            "patches": patcher.patches,
            "hooks": _hooks(clip),
            "object_patches": patcher.object_patches,
            "model_options": patcher.model_options,
            "settings": _changed_settings(clip, record),
        }
        return fingerprint(parts, _adapter_as_data)
    except NotData as what:
        raise NotCacheable(f"a merge or another pack has patched the encoder with {what}") from what
    except OSError as error:
        raise NotCacheable(f"a file cannot be read ({brief(error, 300)})") from error


def entry_key(of_encoder: str, arguments: dict[str, Any]) -> str:
    """Return the key of one result, from its `encoder_key` and the arguments of the encode.

    `arguments` has the tokens, with their weights, embeddings and images.
    """
    try:
        return fingerprint([of_encoder, arguments])
    except NotData as what:
        raise NotCacheable(f"its tokens hold {what}") from what
