"""`lazygguf quantize`: from its arguments to the calls in `quantize/`."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import re
from typing import TYPE_CHECKING

from ..container import is_gguf_name, part_paths
from ..errors import GGUFError, brief, printable
from ..storage.sizes import size_text
from . import arguments
from .model_options import add_model_options, config_sources_from, prompts_from
from .progress import progress_bar, stopping_on_sigterm
from .type_in_name import point_out_another_type, type_in_name, without_types

if TYPE_CHECKING:
    from pathlib import Path

    from ..quantize.model import Model
    from ..quantize.planning import Options
    from ..quantize.types.rules import TensorType

SUMMARY = "make a GGUF file, or a release of several"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        type=arguments.positional,
        help="a model's folder, safetensors or GGUF file",
    )
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("-o", "--output", metavar="OUT", help="the GGUF file to write")
    either("--output-dir", metavar="DIR", help="a folder for a file of each type, and a model card")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--type", help="a mix such as Q8_0 or Q3_K_M, or several (default: OUT's, or Q4_K_M)")
    either("--size", type=arguments.size, help="make the best file that fits, such as 6GB")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--calibrate", metavar="PROMPTS", help="a file with one prompt per line, or builtin")
    either("--imatrix", metavar="FILE", help="an importance matrix, from ComfyUI or another tool")
    repeated = functools.partial(add, action="append", default=[], type=arguments.text)
    repeated("--tensor-type", metavar="REGEX=TYPE", help="give these tensors a type, such as Q8_0")
    repeated("--metadata", metavar="KEY=VALUE", help="set a key, such as general.license=mit")
    add("--split-max-size", type=arguments.size, metavar="SIZE", help="write parts, such as 4G")
    add_model_options(parser)


def _spellings() -> dict[str, str]:
    from ..quantize.types import mixes

    return {name: name for name in mixes.MIXES} | mixes.ALIASES


def _mix_named(argument: str) -> str:
    spellings = _spellings()
    if argument.upper() not in spellings:
        remedy = f"It has {', '.join(dict.fromkeys(spellings.values()))}."
        raise GGUFError(argument, "quantize has no such type", remedy)
    return spellings[argument.upper()]


def mix_in_name(output: str, option: str | None = "--type") -> str | None:
    return type_in_name(output, _spellings(), option)


def require_a_models_name(output: str) -> None:
    """Refuse a name under which the loaders would not find the file."""
    if not is_gguf_name(output):
        raise GGUFError(output, "the loaders list only files that end in .gguf", "Name it so.")
    if len(part_paths(output)) > 1:
        found = "this is the name of one part of a split model"
        raise GGUFError(output, found, "Take the numbers out of it.")


def _mixes_in(args: argparse.Namespace) -> list[str]:
    """Return the mixes that the user has named, if any."""
    if args.type is None:
        is_named = args.output is not None and args.size is None
        return [mix] if is_named and (mix := mix_in_name(args.output)) else []
    mixes = list(dict.fromkeys(map(_mix_named, args.type.replace(",", " ").split() or [""])))
    if len(mixes) > 1 and args.output is not None:
        raise GGUFError("--type", "one file has one type", "For several, give --output-dir.")
    return mixes


def _tensor_type(argument: str) -> TensorType:
    from gguf import GGMLQuantizationType as Type

    from ..quantize.blocks.packing import QUANTIZERS
    from ..quantize.blocks.rows import FLOAT_DTYPES
    from ..quantize.types.rules import TensorType

    pattern, _, name = argument.rpartition("=")
    types = {Type(qtype).name: Type(qtype) for qtype in (*FLOAT_DTYPES, *QUANTIZERS)}
    if not pattern or name.upper() not in types:
        found = f"'{brief(argument)}' is not REGEX=TYPE"
        raise GGUFError("--tensor-type", found, f"TYPE is one of {', '.join(types)}.")
    try:
        return TensorType(re.compile(pattern, re.IGNORECASE), types[name.upper()])
    except re.error as error:
        found = f"'{brief(pattern)}' is no regular expression ({brief(error)})"
        raise GGUFError("--tensor-type", found, "Correct it.") from error


def _is_detected_by(comfyui: Path, model: Model) -> bool:
    from ..comfyui.bulk.library import start_comfyui
    from ..quantize.model import CPU

    start_comfyui(os.fspath(comfyui), CPU)
    from ..comfyui.saving.detection import is_detected

    return is_detected(model)


def _open(args: argparse.Namespace, mixes: list[str]) -> tuple[Model, Options]:
    from ..families.detect import FileKind
    from ..quantize.imatrix import read_imatrix
    from ..quantize.planning import VAE_TYPE, Options
    from ..quantize.sources import open_model
    from ..quantize.user_metadata import with_user_metadata
    from ..storage.inputs import InputFiles
    from .devices import default_device, device_named

    tensor_types = list(map(_tensor_type, args.tensor_type))
    prompts, prompt_files = prompts_from(args, args.calibrate, "calibration")
    device, sources = device_named(args.device or default_device()), config_sources_from(args)
    detector = functools.partial(_is_detected_by, sources.comfyui) if sources.comfyui else None
    model = with_user_metadata(open_model(args.source, sources, detector=detector), args.metadata)
    importance = read_imatrix(args.imatrix, model) if args.imatrix else {}
    mix = next(iter(mixes), VAE_TYPE if model.kind == FileKind.VAE else Options.type)
    options = Options(
        mix, args.size, prompts, importance, device, args.force, tensor_types, args.split_max_size
    )
    return model.also_from(InputFiles.named([*prompt_files, args.imatrix])), options


def _write_mmproj(model: Model, output: str, force: bool) -> None:
    """Write the vision tower beside the file. All the quants in a folder share that one."""
    from ..quantize.planning import Options
    from ..quantize.write import plan_projector, write_plan
    from .output_names import mmproj_name

    tower, planned = plan_projector(model)
    folder, name = os.path.split(output)
    stem = without_types(name[: -len(".gguf")]) or "model"
    path = os.path.join(folder, mmproj_name(stem, planned.mix))
    if os.path.lexists(path) and not force:
        print(printable(f"Kept {path}, which exists. --force writes it anew."))
        return
    with progress_bar("Writing the mmproj") as progress:
        print(printable(write_plan(tower, planned, path, Options(force=force), progress).line))


def _write_one_file(args: argparse.Namespace) -> None:
    from ..quantize.write import quantize
    from ..storage.new_file import refuse_to_replace

    require_a_models_name(args.output)
    model, options = _open(args, _mixes_in(args))
    if options.split_max_size is None:
        refuse_to_replace(args.output, model.files, args.force)
    if args.type:
        point_out_another_type(args.output, _spellings(), options.type)
    with progress_bar("Quantizing") as progress:
        written = quantize(model, args.output, options, progress)
    if args.size is not None:
        point_out_another_type(args.output, _spellings(), written.plan.mix)
    print(printable(written.line))
    if model.projector:
        _write_mmproj(model, args.output, args.force)


def _write_release(args: argparse.Namespace) -> None:
    from ..quantize.projector import float_mix_of
    from ..quantize.release.job import ReleaseJob, release_folder
    from .output_names import file_stem, mmproj_name, model_name

    mixes = _mixes_in(args)
    model, options = _open(args, mixes)
    mixes = mixes or [options.type]
    is_named = any(setting.startswith("general.name=") for setting in args.metadata)
    title = model.hparams.get("general.name", "") if is_named else ""
    name = file_stem(title) if title else model_name(args.source)
    wanted = {f"{name}-{mix}.gguf": dataclasses.replace(options, type=mix) for mix in mixes}
    if args.size is not None:
        wanted = {f"{name}-{size_text(args.size).replace(' ', '')}.gguf": options}
    mmproj = mmproj_name(name, float_mix_of(model.projector)) if model.projector else None
    with stopping_on_sigterm(), release_folder(args.output_dir) as folder:
        for line in ReleaseJob(model, folder, options, progress_bar).run(name, wanted, mmproj):
            print(printable(line), flush=True)


def run(args: argparse.Namespace) -> None:
    if args.output is None:
        _write_release(args)
    else:
        _write_one_file(args)
