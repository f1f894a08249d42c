"""The argument types and options that several commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

from ..quant.matmuls import EXACT, MATMULS

DTYPES = ("float16", "bfloat16", "float32")

# No real argument can hold this character.
_LITERAL = "\0"


def mark_literals(argv: Sequence[str]) -> list[str]:
    """Drop `--`, and mark each argument after it so that it is not taken for an option.

    argparse loses track of `--` among mixed options and positionals.
    """
    arguments = list(argv)
    if "--" in arguments:
        end = arguments.index("--")
        arguments[end:] = [_LITERAL + argument for argument in arguments[end + 1 :]]
    return arguments


def positional(argument: str) -> str:
    """Return the argument without the mark of `mark_literals`. Each positional needs this."""
    return argument.removeprefix(_LITERAL)


def text(argument: str) -> str:
    """Return a positional argument, or refuse it if it is not valid UTF-8."""
    try:
        return positional(argument).encode().decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("the text is not valid UTF-8") from None


def size(argument: str) -> int:
    """Return the bytes in a size such as 6GB or 5.5GiB."""
    match = re.fullmatch(r"([0-9]{1,12}(?:[.,][0-9]{1,2})?) ?([KMGT])(I?)B?", argument.upper())
    if match is None:
        raise argparse.ArgumentTypeError("give a number and a unit, such as 6GB, 5.5GiB or 800MB")
    number, unit, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    return int(float(number.replace(",", ".")) * base ** (1 + "KMGT".index(unit)))


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=positional, help="a GGUF file")


def add_device(parser: argparse.ArgumentParser, default: str = "the GPU if there is one") -> None:
    parser.add_argument("--device", help=f"a torch device (default: {default})")


def add_matmul(parser: argparse.ArgumentParser, of_what: str) -> None:
    text = f"int8 runs {of_what} faster, in 8 bits and with some more error (default: {EXACT})"
    parser.add_argument("--matmul", choices=MATMULS, default=EXACT, help=text)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
