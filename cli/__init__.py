"""The `lazygguf` command: assembles the parser from the commands' modules, and runs one.

Each module has a `SUMMARY`, `add_options` and `run`. All are imported for any command, so those
that compute import torch inside `run`.
"""

from __future__ import annotations

import argparse
import importlib
import io
import logging
import sys
from collections.abc import Sequence

from ..errors import VERSION, GGUFError, OutOfMemory, brief, is_out_of_memory, printable
from .arguments import mark_literals

COMMANDS = (
    "inspect",
    "verify",
    "tokenize",
    "detokenize",
    "encode",
    "quantize",
    "export",
    "compare",
    "demo",
    "doctor",
)


def build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top parser, and each command's by its name.

    Abbreviations are off, because each new option would make some of them ambiguous.
    """
    top = argparse.ArgumentParser(
        prog="lazygguf",
        description="Make GGUF files, look inside them and run their text encoders.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"lazygguf {VERSION}")
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        parser = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        parser.set_defaults(run=module.run)
        module.add_options(parser)
    return top, commands.choices


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the arguments, of which options and positionals may alternate.

    argparse allows that only in a parser without subcommands, so the command's own is called.
    """
    arguments = mark_literals(argv)
    top, commands = build_parsers()
    if arguments and arguments[0] in commands:
        return commands[arguments[0]].parse_intermixed_args(arguments[1:])
    return top.parse_args(arguments or ["--help"])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A refusal is printed as one line."""
    args = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    try:
        return args.run(args) or 0
    except BrokenPipeError:  # The output's reader, such as `head`, has had enough.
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
