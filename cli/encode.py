"""`lazygguf encode`: its options. `encode_job.py` does what they ask for."""

from __future__ import annotations

import argparse
import os
import re

from ..errors import GGUFError
from . import arguments
from .progress import stopping_on_sigterm
from .table_options import add_table_options

SUMMARY = "run a text encoder, and save its hidden states or a model's conditioning"

# Each option, and one that it has no meaning without, by the names that argparse gives them.
_NEEDS = {
    "dtype": "output_dir",
    "per_caption": "output_dir",
    "ray": "output_dir",
    **dict.fromkeys(("column", "delimiter", "heading", "quoting"), "prompt_file"),
    "workers": "ray",
    "no_mask": "pad_to",
    **dict.fromkeys(("with", "mmproj", "syntax", "cache_dir", "cache_size"), "type"),
}


def _count(argument: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,3}", argument):
        raise argparse.ArgumentTypeError("give a whole number from 1 to 9999")
    return int(argument)


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="*", type=arguments.text)
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("-o", "--output", metavar="OUT", help="the safetensors file to write")
    either("--output-dir", metavar="DIR", help="for many prompts: write shards, and go on if rerun")
    add(
        "-f",
        "--prompt-file",
        metavar="PATH",
        help="a text, CSV or JSON Lines file, or a folder of captions",
    )
    add("--layer", type=int, help="0 is the embeddings, -1 the final output (default)")
    add("--chat", action="store_true", help="wrap each prompt as a user's turn")
    add("--pad-to", type=_count, metavar="N", help="pad or cut each prompt to N tokens")
    no_mask = "let the encoder attend to that padding, as Flux's T5 does"
    add("--no-mask", action="store_true", default=None, help=no_mask)
    arguments.add_device(parser, "cpu, or with --output-dir the GPU if there is one")
    arguments.add_matmul(parser, "the encoder")
    arguments.add_force(parser)
    add_table_options(parser)

    add = parser.add_argument_group("with --output-dir").add_argument
    add("--dtype", choices=arguments.DTYPES, help="what the shards hold (default: float32)")
    per_caption = "write a file for each caption of a folder, named after it"
    add("--per-caption", action="store_true", default=None, help=per_caption)
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster, or on a new one with local")
    add("--workers", type=_count, metavar="N", help="on Ray (default: one per GPU, or per machine)")

    title = "for a model's conditioning, from ComfyUI's encoder (--layer is CLIP Set Last Layer)"
    add = parser.add_argument_group(title).add_argument
    add("--type", help="as in the loader node, such as wan or lumina2")
    add("--comfyui", metavar="PATH", help="ComfyUI's folder (default: the one around lazygguf)")
    add("--with", action="append", metavar="FILE", help="the loader's next file, such as CLIP-L")
    add("--mmproj", metavar="FILE", help="a projector, auto (default) or none")
    add(
        "--syntax",
        choices=("literal", "comfyui"),
        help="whether (word:1.2) is a weight (default: literal for captions and tables)",
    )
    add("--cache-dir", metavar="DIR", help="the node's cache, if it is not in its usual place")
    add("--cache-size", type=arguments.size, metavar="SIZE", help="the limit to store in the cache")


def _check_options(args: argparse.Namespace) -> None:
    """Refuse options that do not go together."""
    for option, needed in _NEEDS.items():
        if getattr(args, option) is not None and getattr(args, needed) is None:
            flag, other = (f"--{name.replace('_', '-')}" for name in (option, needed))
            raise GGUFError(flag, f"this option needs {other}", "Give both, or neither.")
    if args.force and args.output is None and not args.per_caption:
        raise GGUFError("--force", "this option is only for -o and --per-caption", "Leave it out.")
    if args.per_caption and (args.prompt or not os.path.isdir(args.prompt_file or "")):
        found = "this option names each file after a caption's"
        raise GGUFError(
            "--per-caption", found, "Give -f a folder of captions, and no other prompt."
        )
    if args.type is not None and args.chat:
        raise GGUFError("--chat", "ComfyUI wraps each prompt in its own template", "Leave it out.")
    if args.type is not None and args.pad_to:
        raise GGUFError("--pad-to", "ComfyUI pads each prompt as its model needs", "Leave it out.")
    if args.comfyui is not None and not args.type:
        remedy = "Give the one that the loader node has. `lazygguf inspect` says which fit."
        raise GGUFError("--comfyui", "this option needs --type", remedy)


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    with stopping_on_sigterm():
        from . import encode_job

        if args.output_dir is not None:
            return encode_job.to_folder(args)
        return encode_job.to_one_file(args)
