"""Says what a file is when it does not begin as a GGUF file that we read."""

from __future__ import annotations

from ..errors import DOWNLOAD_AGAIN, GGUFError, StrPath

_CONVERT = "Convert the original model again with a current llama.cpp, or download a newer GGUF."


def check_signature(path: StrPath, start: bytes) -> None:
    """Refuse a file whose first kilobyte, `start`, is not that of a GGUF file that we read."""
    if start[:4] == b"GGUF":
        if len(start) >= 8:
            _check_version(path, start[4:8])
        return
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        found, remedy = "the file is empty (0 bytes)", DOWNLOAD_AGAIN
    elif b"GGUF".startswith(start):
        return  # The reader reports it as cut short.
    elif text.startswith(b"<"):
        found = "this is an HTML web page, not a GGUF file"
        remedy = "Download the file itself, with the page's download button."
    elif text.startswith(b"version https://git-lfs"):
        found = "this is a Git LFS pointer, not the GGUF file that it points to"
        remedy = "Run `git lfs pull`, or download the file from the model's page."
    elif start[8:9] == b"{" and start[5:8] == bytes(3):
        found, remedy = "this is a safetensors file, not GGUF", "Rename it to end in .safetensors."
    elif start[:4][::-1] in (b"ggml", b"ggmf", b"ggjt", b"ggla"):
        found, remedy = "this is an old GGML file, from before GGUF", _CONVERT
    else:
        found, remedy = f"this is not a GGUF file: it starts with {start[:8]!r}", DOWNLOAD_AGAIN
    raise GGUFError(path, found, remedy)


def _check_version(path: StrPath, field: bytes) -> None:
    version = int.from_bytes(field, "little")
    if version == 1:
        raise GGUFError(path, "this is GGUF version 1, which llama.cpp has dropped too", _CONVERT)
    if int.from_bytes(field, "big") in (1, 2, 3):
        raise GGUFError(path, "this GGUF file is big-endian", "Download the little-endian file.")
    if version not in (2, 3):
        found = f"this is GGUF version {version}; lazygguf reads versions 2 and 3"
        raise GGUFError(path, found, "Update lazygguf, or download the file again.")
