"""`lazygguf encode`: from its arguments to the calls in `encode/`."""

from __future__ import annotations

import argparse

from tqdm import tqdm

from ..container import read_gguf
from ..encode.config import supported_family
from ..encode.encoder import encode_prompts
from ..encode.output import refuse_to_replace, replacing, save_encodings
from ..encode.prompts import read_prompts
from ..errors import GGUFError, printable
from ..families.detect import identify
from .devices import device_named


def run(args: argparse.Namespace) -> None:
    encoder, device = identify(read_gguf(args.file)), device_named(args.device)
    supported_family(encoder)
    prompts, inputs = list(args.prompt), [args.file]
    if args.prompt_file:
        prompts += read_prompts(args.prompt_file)
        inputs.append(args.prompt_file)
    if not prompts:
        raise GGUFError(inputs[-1], "there is no prompt to encode", "Give one, or --prompt-file.")
    refuse_to_replace(args.output, inputs)
    pending = encode_prompts(encoder, prompts, device, args.layer, args.chat, args.prompt_file)
    with replacing(args.output) as partial:
        encodings = list(tqdm(pending, "Encoding", len(prompts), unit="prompt", disable=None))
        save_encodings(partial, encodings, encoder.file.path, args.layer, args.chat)
    noun = "encoding" if len(prompts) == 1 else "encodings"
    print(f"Wrote {len(prompts)} {noun} to {printable(args.output)}")
