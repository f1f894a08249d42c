"""The `lazygguf` command. torch is imported only by the commands that compute."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import io
import json
import logging
import re
import sys
from collections.abc import Callable, Sequence

from ..errors import GGUFError, OutOfMemory, brief, is_out_of_memory, printable
from ..reports import report, report_text, tokens

# Marks what follows `--`, which argparse loses track of among mixed options and positionals.
_LITERAL = "\0"

_DTYPES = ("float16", "bfloat16", "float32")


def _path(argument: str) -> str:
    return argument.removeprefix(_LITERAL)


def _text(argument: str) -> str:
    try:
        return _path(argument).encode().decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("the text is not valid UTF-8") from None


def token_id(argument: str) -> int:
    return int(_path(argument))


def _size(argument: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}(?:[.,][0-9]{1,2})?) ?([KMGT])(I?)B?", argument.upper())
    if match is None:
        raise argparse.ArgumentTypeError("give a number and a unit, such as 6GB, 5.5GiB or 800MB")
    number, unit, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    return int(float(number.replace(",", ".")) * base ** (1 + "KMGT".index(unit)))


def _inspect(args: argparse.Namespace) -> None:
    found = report.inspect(args.file)
    if args.json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        print(report_text.report_as_text(found))


def _tokenize(args: argparse.Namespace) -> None:
    tokenizer = tokens.read_tokenizer(args.file)
    found = [
        tokens.describe_tokens(tokenizer, text, tokenizer.encode(text, special=not args.no_special))
        for text in args.text
    ]
    if args.json:
        print(json.dumps([each._asdict() for each in found]))
    else:
        print("\n\n".join(map(tokens.tokens_as_text, found)))


def _detokenize(args: argparse.Namespace) -> None:
    text = tokens.read_tokenizer(args.file).decode(args.id, special=args.special)
    if sys.stdout.isatty():  # A pipe gets the exact text.
        text = "".join(c if c in "\n\t" else printable(c) for c in text)
    print(text)


def _in_module(name: str) -> Callable[[argparse.Namespace], int | None]:
    """The `run` of a module with slow imports, such as torch. It is loaded only when called."""
    return lambda args: importlib.import_module(f".{name}", __name__).run(args)


def _count(argument: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,3}", argument):
        raise argparse.ArgumentTypeError("give a whole number from 1 to 9999")
    return int(argument)


def _add_encode_options(parser: argparse.ArgumentParser) -> None:
    add, either = (
        parser.add_argument,
        parser.add_mutually_exclusive_group(required=True).add_argument,
    )
    add("prompt", metavar="PROMPT", nargs="*", type=_text)
    either("-o", "--output", metavar="OUT", help="the safetensors file to write")
    either("--output-dir", metavar="DIR", help="for many prompts: write shards, and go on if rerun")
    add(
        "-f",
        "--prompt-file",
        metavar="PATH",
        help="a text, CSV or JSON Lines file, or a folder of captions",
    )
    add("--column", metavar="NAME", help="the prompts' heading in CSV, or their key in JSON Lines")
    add("--layer", type=int, help="0 is the embeddings, -1 the final output (default)")
    add("--chat", action="store_true", help="wrap each prompt as a user's turn")
    add(
        "--device",
        help="a torch device (default: cpu, or with --output-dir the GPU if there is one)",
    )
    # Scripts may abbreviate the first options in ways that now fit the later ones too.
    either("--o", "--ou", "--out", "--outp", "--outpu", dest="output", help=argparse.SUPPRESS)
    add("--c", dest="chat", action="store_true", help=argparse.SUPPRESS)
    add("--d", dest="device", help=argparse.SUPPRESS)

    add = parser.add_argument_group("with --output-dir").add_argument
    add("--dtype", choices=_DTYPES, help="what the shards hold (default: float32)")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster, or on a new one with local")
    add("--workers", type=_count, metavar="N", help="on Ray (default: one per GPU, or per machine)")
    add("--comfyui", metavar="PATH", help="run this ComfyUI's encoder, and fill the node's cache")

    add = parser.add_argument_group(
        "with --comfyui, where --layer is CLIP Set Last Layer"
    ).add_argument
    add("--type", help="as in the loader node, such as wan or lumina2")
    add("--with", action="append", metavar="FILE", help="the loader's next file, such as CLIP-L")
    add("--mmproj", metavar="FILE", help="a projector, auto (default) or none")
    add("--cache-dir", metavar="DIR", help="the node's cache, if it is not in its usual place")
    add("--cache-size", type=_size, metavar="SIZE", help="as in the node (default: 10GB)")


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = argparse.ArgumentParser(
        prog="lazygguf",
        description="Make GGUF files, look inside them and run their text encoders.",
    )
    commands = top.add_subparsers(metavar="COMMAND", required=True)

    def command(
        name: str, run: Callable[..., int | None], about: str, file: bool = True
    ) -> Callable[..., object]:
        parser = commands.add_parser(name, help=about, description=about)
        parser.set_defaults(run=run)
        if file:
            parser.add_argument("file", metavar="FILE", type=_path, help="a GGUF file")
        return parser.add_argument

    add = command("inspect", _inspect, "say what a file is, where it goes and what it lacks")
    add("--json", action="store_true", help="print JSON")

    command("verify", _in_module("verify"), "read all of a file for damage, and print its SHA-256")

    add = command("tokenize", _tokenize, "show the tokens of texts")
    add("text", metavar="TEXT", nargs="+", type=_text, help="put -- before one that starts with -")
    add("--json", action="store_true", help="print a list with the tokens of each text")
    add("--no-special", action="store_true", help="add no BOS or EOS")

    add = command("detokenize", _detokenize, "turn ids back into text")
    add("id", metavar="ID", nargs="*", type=token_id)
    add("--special", action="store_true", help="keep control tokens")

    command("encode", _in_module("encode"), "run a text encoder, and save its hidden states")
    _add_encode_options(commands.choices["encode"])

    def add_force(add: Callable[..., object]) -> None:
        add("--force", action="store_true", help="replace the output if it exists")

    def add_model_options(add: Callable[..., object]) -> None:
        add("--like", metavar="MODEL", help="a GGUF file or folder with its config and tokenizer")
        add("--comfyui", metavar="PATH", help="ComfyUI's folder, which has those of most encoders")
        add("--device", help="a torch device (default: the GPU if there is one)")
        add_force(add)

    add = command("quantize", _in_module("quantize"), "make a GGUF file", file=False)
    add("source", metavar="SOURCE", type=_path, help="a model's folder, safetensors or GGUF file")
    add("-o", "--output", required=True, metavar="OUT", help="the GGUF file to write")
    either = commands.choices["quantize"].add_mutually_exclusive_group().add_argument
    either("--type", help="a mix, such as Q8_0, Q6_K, IQ4_XS or Q3_K_M (default: Q4_K_M)")
    either("--size", type=_size, help="take the best mix that fits, such as 6GB")
    either = commands.choices["quantize"].add_mutually_exclusive_group().add_argument
    either("--calibrate", metavar="PROMPTS", help="a file with one prompt per line, or builtin")
    either("--imatrix", metavar="FILE", help="an importance matrix from llama-imatrix")
    add_model_options(add)

    add = command("export", _in_module("export"), "turn a GGUF file into a safetensors file")
    add("-o", "--output", required=True, metavar="OUT", help="the safetensors file to write")
    add(
        "--dtype",
        choices=_DTYPES,
        default="float16",
        help="for quantized weights (default: float16)",
    )
    add("--mmproj", default="auto", help="a projector to include, auto (default) or none")
    add_force(add)

    add = command("compare", _in_module("compare"), "measure what a quant loses", file=False)
    add("a", metavar="A", type=_path, help="the original: a folder, safetensors or GGUF file")
    add("b", metavar="B", type=_path, help="another version of the same model")
    add("--prompts", default="builtin", metavar="PATH", help="a file with one prompt per line")
    add("--plot", metavar="OUT.svg", help="draw the errors")
    add("--json", action="store_true", help="print JSON, with each tensor and prompt")
    add_model_options(add)

    add = command(
        "demo", _in_module("demo"), "quantize t5-base and compare it with the original", file=False
    )
    add("-o", "--output", metavar="OUT", help="keep the GGUF file here")

    add = command(
        "doctor", _in_module("doctor"), "show and check the kernel for each quant type", file=False
    )
    add("--device", help="a torch device (default: the GPU if there is one)")
    return top, commands.choices


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if "--" in arguments:
        end = arguments.index("--")
        arguments[end:] = [_LITERAL + argument for argument in arguments[end + 1 :]]
    top, commands = _parsers()
    if arguments[:1] and arguments[0] in commands:
        args = commands[arguments[0]].parse_intermixed_args(arguments[1:])
    else:
        args = top.parse_args(arguments or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    try:
        return args.run(args) or 0
    except BrokenPipeError:  # Its reader, such as `head`, has had enough.
        return 0
    except (GGUFError, OutOfMemory, OSError) as error:
        print(f"lazygguf: {printable(str(error))}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"lazygguf: Out of memory ({brief(error)}).", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
