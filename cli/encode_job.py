"""`lazygguf encode --output-dir`: from its arguments to a `bulk.Job`."""

from __future__ import annotations

import argparse
import contextlib
import errno
import functools
import os
import sys

import torch
from tqdm import tqdm

from ..comfyui.bulk.library import start_comfyui
from ..container import read_gguf
from ..encode.bulk import EncodeJob, Encoder, Run, Shard, encode_here
from ..encode.encoder import TransformersEncoder, encode_prompts
from ..encode.folder import OutputFolder
from ..encode.one_file import refuse_input_or_gguf, require_room_for, save_encodings
from ..encode.prompt_files import Prompt, read_prompt_file, read_prompts
from ..errors import GGUFError, OutOfMemory, brief, is_out_of_memory, printable
from ..families.detect import identify
from ..families.mmproj import AUTO, NONE
from ..hf.config import supported_family
from ..storage.atomic import is_stream
from ..storage.cache import DEFAULT_LIMIT
from .devices import default_device, device_named


def _encoder(args: argparse.Namespace, device_name: str) -> Encoder:
    device = device_named(device_name)
    if args.comfyui is None:
        layer = -1 if args.layer is None else args.layer
        return TransformersEncoder(args.file, layer, args.chat, device)
    start_comfyui(args.comfyui, device)
    from ..comfyui.bulk.encoder import ComfyUIEncoder

    paths, limit = [args.file, *(getattr(args, "with") or ())], args.cache_size or DEFAULT_LIMIT
    mmproj = args.mmproj or AUTO
    return ComfyUIEncoder(paths, args.type, mmproj, args.layer, device, args.cache_dir, limit)


def _encoder_of_a_worker(args: argparse.Namespace, has_gpu: bool) -> Encoder:
    """Ray shows each worker only its own GPU."""
    return _encoder(args, default_device() if has_gpu else "cpu")


def _on_ray(args: argparse.Namespace, shards: list[Shard], encoder: Encoder) -> Run:
    from ..encode.ray_job import encode_on_ray

    # The workers start in other folders.
    theirs = argparse.Namespace(**vars(args) | {"run": None, "prompt": []})
    for name in ("file", "comfyui", "cache_dir", "mmproj"):
        if (path := getattr(args, name)) and (name != "mmproj" or path not in (AUTO, NONE)):
            setattr(theirs, name, os.path.abspath(path))
    setattr(theirs, "with", list(map(os.path.abspath, getattr(args, "with") or ())))
    make_encoder = functools.partial(_encoder_of_a_worker, theirs)
    on_gpu = None if args.device is None else args.device != "cpu"
    return encode_on_ray(args.ray, shards, encoder.settings, make_encoder, args.workers, on_gpu)


def _prompts(args: argparse.Namespace) -> list[Prompt]:
    prompts = [Prompt(text, f"argument {number}") for number, text in enumerate(args.prompt, 1)]
    if args.prompt_file:
        prompts += read_prompt_file(args.prompt_file, args.column)
    if not prompts:
        path = args.prompt_file or args.file
        raise GGUFError(path, "there is no prompt to encode", "Give one, or --prompt-file.")
    return prompts


def _encode(args: argparse.Namespace) -> int:
    prompts, left_out = _prompts(args), []

    def report(prompt: Prompt) -> None:
        left_out.append(prompt)
        is_argument = prompt.source.startswith("argument ")
        where = prompt.source if is_argument else f"{args.prompt_file}: {prompt.source}"
        tqdm.write(printable(f"lazygguf: {where}: {prompt.problem}. It is left out."), sys.stderr)

    # With Ray, this one only checks the files and counts tokens. Its weights stay on the disk.
    encoder = _encoder(args, "cpu" if args.ray else args.device or default_device())
    dtype = args.dtype or "float32"
    settings = {"model": printable(os.path.basename(args.file)), **encoder.settings, "dtype": dtype}
    job = EncodeJob(prompts, OutputFolder(args.output_dir, settings), getattr(torch, dtype), report)
    shards = job.plan(encoder)
    finished = (
        _on_ray(args, shards, encoder) if args.ray and shards else encode_here(encoder, shards)
    )
    bar = tqdm(desc="Encoding", total=sum(map(len, shards)), unit="prompt", disable=None)
    with bar, contextlib.closing(finished):
        for shard, encoded in finished:
            job.store(shard, encoded)
            bar.update(len(shard))
    job.finish()
    counts = f"{job.encoded} encoded, {len(job.found)} already there, {len(left_out)} left out"
    print(f"{printable(args.output_dir)}: {counts}.")
    return int(bool(left_out))


def _end(why: str, first: str = "") -> None:
    to_go_on = f"To go on, {first}run the command again."
    print(f"lazygguf: {why}. The finished shards are kept. {to_go_on}", file=sys.stderr)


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


def to_one_file(args: argparse.Namespace) -> int:
    try:
        _to_one_file(args)
    except KeyboardInterrupt:
        print("lazygguf: Stopped, and nothing was written.", file=sys.stderr)
        raise
    return 0


def to_folder(args: argparse.Namespace) -> int:
    try:
        return _encode(args)
    except KeyboardInterrupt:
        _end("Stopped")
        raise
    except (MemoryError, RuntimeError, OSError) as error:
        if is_out_of_memory(error) and not isinstance(error, OutOfMemory):
            why = f"Out of memory ({brief(str(error) or 'MemoryError')})"
            _end(why, "close other programs or choose another --device, and ")
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            folder = os.path.dirname(error.filename or "") or args.output_dir
            _end(f"The disk of {printable(folder)} is full", "free some space and ")
        else:
            raise
        return 1
