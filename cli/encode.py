"""`lazygguf encode`: from its arguments to the calls in `encode/`."""

from __future__ import annotations

import argparse
import sys

from tqdm import tqdm

from ..container import read_gguf
from ..encode.encoder import encode_prompts
from ..encode.one_file import refuse_input_or_gguf, require_room_for, save_encodings
from ..encode.prompt_files import read_prompts
from ..errors import GGUFError, printable
from ..families.detect import identify
from ..hf.config import supported_family
from ..storage.atomic import is_stream
from . import bulk
from .devices import device_named
from .progress import stopping_on_sigterm

# By the names that argparse gives them: an option, and one that it has no meaning without.
_NEEDS = {
    "dtype": "output_dir",
    "comfyui": "output_dir",
    "ray": "output_dir",
    "column": "prompt_file",
    "workers": "ray",
    "type": "comfyui",
    "with": "comfyui",
    "mmproj": "comfyui",
    "cache_dir": "comfyui",
    "cache_size": "comfyui",
}


def _check_options(args: argparse.Namespace) -> None:
    for option, needed in _NEEDS.items():
        if getattr(args, option) is not None and getattr(args, needed) is None:
            flag, other = (f"--{name.replace('_', '-')}" for name in (option, needed))
            raise GGUFError(flag, f"this option needs {other}", "Give both, or neither.")
    if args.comfyui is not None and args.chat:
        raise GGUFError("--chat", "ComfyUI wraps each prompt in its own template", "Leave it out.")
    if args.comfyui is not None and not args.type:
        remedy = "Give the one that the loader node has. `lazygguf inspect` says which fit."
        raise GGUFError("--comfyui", "this option needs --type", remedy)


def _to_one_file(args: argparse.Namespace) -> None:
    encoder, device = identify(read_gguf(args.file)), device_named(args.device or "cpu")
    supported_family(encoder)
    prompts, inputs = list(args.prompt), [args.file]
    if args.prompt_file:
        prompts += read_prompts(args.prompt_file, args.column)
        inputs.append(args.prompt_file)
    if not prompts:
        raise GGUFError(inputs[-1], "there is no prompt to encode", "Give one, or --prompt-file.")
    refuse_input_or_gguf(args.output, inputs)
    require_room_for(args.output, prompts)
    layer = -1 if args.layer is None else args.layer
    pending = encode_prompts(encoder, prompts, device, layer, args.chat, args.prompt_file)
    encodings = tqdm(pending, "Encoding", len(prompts), unit="prompt", disable=None)
    save_encodings(args.output, encodings, encoder.file.path, layer, args.chat)
    noun = "encoding" if len(prompts) == 1 else "encodings"
    where = sys.stderr if is_stream(args.output) else sys.stdout
    print(f"Wrote {len(prompts)} {noun} to {printable(args.output)}", file=where)


def run(args: argparse.Namespace) -> int | None:
    _check_options(args)
    with stopping_on_sigterm():
        if args.output_dir is not None:
            return bulk.run(args)
        try:
            _to_one_file(args)
        except KeyboardInterrupt:
            print("lazygguf: Stopped, and nothing was written.", file=sys.stderr)
            raise
    return None
