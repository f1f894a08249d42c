"""`lazygguf encode`: from its arguments to an `EncodeJob`, for one file or for a folder."""

from __future__ import annotations

import argparse
import contextlib
import errno
import functools
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
from tqdm import tqdm

from ..comfyui.bulk.library import start_comfyui
from ..damage.finding import not_finite
from ..encode.bulk import NOT_FINITE, EncodeJob, Encoder, Run, Shard, Writer, encode_here
from ..encode.caption_files import CaptionFiles
from ..encode.encoder import PaddedEncoder, TransformersEncoder
from ..encode.folder import output_folder, stored_settings
from ..encode.one_file import as_metadata, output_file
from ..encode.prompts import files_of, is_plain_list, read_prompt_file
from ..encode.prompts.prompt import Prompt, bad_prompt_error
from ..errors import GGUFError, OutOfMemory, brief, is_out_of_memory, printable, some
from ..families.mmproj import AUTO, NONE
from ..hf.batches import MAX_TOKENS
from ..quantize.from_comfyui import comfyui_around_the_pack
from ..storage.atomic import is_stream
from ..storage.cache import EncodingCache
from ..storage.inputs import InputFiles
from .devices import default_device, device_named
from .table_options import table_options_from


def _transformers_encoder(args: argparse.Namespace, device_name: str) -> TransformersEncoder:
    layer = -1 if args.layer is None else args.layer
    arguments = (args.file, layer, args.chat, device_named(device_name), args.matmul)
    if args.pad_to is None:
        return TransformersEncoder(*arguments)
    if args.pad_to > MAX_TOKENS:
        raise GGUFError("--pad-to", f"encode takes at most {MAX_TOKENS} tokens", "Give fewer.")
    return PaddedEncoder(args.pad_to, not args.no_mask, *arguments)


def _complete_comfyui_options(args: argparse.Namespace) -> None:
    """Fill in where ComfyUI is and how it is to read the prompts, if `--type` asks for it."""
    if args.type is None:
        return
    if args.comfyui is None:
        if (around := comfyui_around_the_pack()) is None:
            found = "this option runs ComfyUI's encoder, and lazygguf is not inside a ComfyUI"
            raise GGUFError("--type", found, "Give --comfyui its folder.")
        args.comfyui = os.fspath(around)
    args.syntax = _syntax(args)


def _encoder(args: argparse.Namespace, device_name: str) -> Encoder:
    if args.comfyui is None:
        return _transformers_encoder(args, device_name)
    device = device_named(device_name)
    start_comfyui(args.comfyui, device)
    from ..comfyui.bulk.encoder import ComfyUIEncoder
    from ..comfyui.caching import default_folder

    paths, mmproj = [args.file, *(getattr(args, "with") or ())], args.mmproj or AUTO
    cache = EncodingCache(Path(args.cache_dir or default_folder()), args.cache_size)
    settings = (args.type, mmproj, args.matmul, args.layer, args.syntax)
    return ComfyUIEncoder(paths, *settings, device, cache)


def _syntax(args: argparse.Namespace) -> str:
    """Return how ComfyUI is to read the prompts: as told, as the folder has, or by their kind."""
    if args.syntax:
        return args.syntax
    has_shards = args.output_dir is not None and not args.per_caption
    if has_shards and (stored := (stored_settings(Path(args.output_dir)) or {}).get("syntax")):
        return str(stored)
    is_list = not args.prompt_file or is_plain_list(args.prompt_file, table_options_from(args))
    return "comfyui" if is_list else "literal"


def _encoder_of_a_worker(args: argparse.Namespace, has_gpu: bool) -> Encoder:
    """Build the encoder in a Ray worker, which Ray shows only its own GPU."""
    return _encoder(args, default_device() if has_gpu else "cpu")


def _on_ray(args: argparse.Namespace, shards: list[Shard], encoder: Encoder) -> Run:
    """Encode the shards on Ray, whose workers build their encoders from the same arguments."""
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


def _prompts(args: argparse.Namespace) -> tuple[list[Prompt], InputFiles]:
    """Return the prompts of the arguments and of the prompt file, and the files that were read."""
    prompts = [Prompt(text, f"argument {number}") for number, text in enumerate(args.prompt, 1)]
    files: list[str] = []
    if args.prompt_file:
        in_file = read_prompt_file(args.prompt_file, table_options_from(args))
        prompts, files = prompts + in_file, files_of(args.prompt_file, in_file)
    if not prompts:
        path = args.prompt_file or args.file
        raise GGUFError(path, "there is no prompt to encode", "Give one, or --prompt-file.")
    return prompts, InputFiles.named(files)


def _is_argument(prompt: Prompt) -> bool:
    return prompt.source.startswith("argument ")


def _say_what_the_syntax_changes(job: EncodeJob, encoder: Encoder) -> None:
    if changed := list(filter(encoder.is_changed_by_syntax, job.by_text)):
        first = printable(job.by_text[changed[0]][0].source)
        print(
            f"lazygguf: ComfyUI's syntax for weights and embeddings changed {len(changed)} of "
            f"{len(job.by_text)} prompts, first {first}. To encode them as they are written, give "
            "--syntax literal and a new output.",
            file=sys.stderr,
        )


def _say_what_is_cut(job: EncodeJob, encoder: PaddedEncoder, shards: list[Shard]) -> None:
    if cut := [text for shard in shards for text in shard if encoder.is_cut(text)]:
        sources = some([prompt.source for text in cut for prompt in job.by_text[text]])
        line = f"lazygguf: --pad-to {encoder.length} cuts off the end of {sources}."
        print(printable(line), file=sys.stderr)


def _what_they_are(args: argparse.Namespace) -> str:
    if args.type is not None:
        return f"They are ComfyUI's conditioning for the type {printable(args.type)}."
    if args.pad_to is None:
        return "They are hidden states, not a diffusion model's conditioning: --type gives that."
    mask = "without" if args.no_mask else "with"
    return (
        f"They are hidden states of {args.pad_to} tokens, {mask} a mask. "
        "--type gives a model's conditioning as ComfyUI makes it."
    )


def _run_job(args: argparse.Namespace, job: EncodeJob, encoder: Encoder) -> None:
    _say_what_the_syntax_changes(job, encoder)
    shards = job.plan(encoder)
    if isinstance(encoder, PaddedEncoder):
        _say_what_is_cut(job, encoder, shards)
    finished = (
        _on_ray(args, shards, encoder) if args.ray and shards else encode_here(encoder, shards)
    )
    bar = tqdm(desc="Encoding", total=sum(map(len, shards)), unit="prompt", disable=None)
    with bar, contextlib.closing(finished):
        for shard, encoded in finished:
            job.store(shard, encoded)
            bar.update(len(shard))
    job.finish()


def _write_one_file(args: argparse.Namespace) -> None:
    def refuse(prompt: Prompt) -> NoReturn:
        """End the job, because the file has no way to say that a prompt is left out."""
        if prompt.problem == NOT_FINITE:
            otherwise = "If it finds nothing, try --device cpu or another conversion."
            raise not_finite([args.file], otherwise)
        path = args.file if _is_argument(prompt) else args.prompt_file
        raise bad_prompt_error(path, prompt)

    prompts, prompt_files = _prompts(args)
    _complete_comfyui_options(args)
    encoder = _encoder(args, args.device or "cpu")
    settings = as_metadata(args.file, encoder.options)
    texts = [prompt.text for prompt in prompts]
    with output_file(
        args.output, texts, settings, encoder.files | prompt_files, args.force
    ) as writer:
        _run_job(args, EncodeJob(prompts, writer, torch.float32, refuse), encoder)
    noun = "encoding" if len(prompts) == 1 else "encodings"
    where = sys.stderr if is_stream(args.output) else sys.stdout
    print(f"Wrote {len(prompts)} {noun} to {printable(args.output)}", file=where)
    print(_what_they_are(args), file=where)


def to_one_file(args: argparse.Namespace) -> int:
    """Run `encode -o`, which writes all of the prompts or nothing."""
    try:
        _write_one_file(args)
    except KeyboardInterrupt:
        print("lazygguf: Stopped, and nothing was written.", file=sys.stderr)
        raise
    return 0


def _folder_writer(
    args: argparse.Namespace, prompts: list[Prompt], settings: dict[str, Any], inputs: InputFiles
) -> contextlib.AbstractContextManager[Writer]:
    arguments = (args.output_dir, prompts, settings, inputs)
    if args.per_caption:
        return contextlib.nullcontext(CaptionFiles(*arguments, args.force))
    return output_folder(*arguments)


def _write_folder(args: argparse.Namespace) -> int:
    (prompts, prompt_files), left_out = _prompts(args), []
    _complete_comfyui_options(args)

    def report(prompt: Prompt) -> None:
        left_out.append(prompt)
        where = prompt.source if _is_argument(prompt) else f"{args.prompt_file}: {prompt.source}"
        tqdm.write(printable(f"lazygguf: {where}: {prompt.problem}. It is left out."), sys.stderr)

    # With Ray, this encoder only checks the files and counts tokens. Its weights stay on the disk.
    encoder = _encoder(args, "cpu" if args.ray else args.device or default_device())
    dtype = args.dtype or "float32"
    settings = {"model": printable(os.path.basename(args.file)), **encoder.settings, "dtype": dtype}
    with _folder_writer(args, prompts, settings, encoder.files | prompt_files) as writer:
        job = EncodeJob(prompts, writer, getattr(torch, dtype), report)
        _run_job(args, job, encoder)
    counts = f"{job.encoded} encoded, {len(job.found)} already there, {len(left_out)} left out"
    print(f"{printable(args.output_dir)}: {counts}.")
    print(_what_they_are(args))
    return int(bool(left_out))


def _say_how_to_go_on(why: str, first: str = "") -> None:
    to_go_on = f"To go on, {first}run the command again."
    print(f"lazygguf: {why}. The finished shards are kept. {to_go_on}", file=sys.stderr)


def to_folder(args: argparse.Namespace) -> int:
    """Run `encode --output-dir`, which leaves out bad prompts and keeps what is finished."""
    try:
        return _write_folder(args)
    except KeyboardInterrupt:
        _say_how_to_go_on("Stopped")
        raise
    except (MemoryError, RuntimeError, OSError) as error:
        if is_out_of_memory(error) and not isinstance(error, OutOfMemory):
            why = f"Out of memory ({brief(str(error) or 'MemoryError')})"
            _say_how_to_go_on(why, "close other programs or choose another --device, and ")
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            folder = os.path.dirname(error.filename or "") or args.output_dir
            _say_how_to_go_on(f"The disk of {printable(folder)} is full", "free some space and ")
        else:
            raise
        return 1
