"""`lazygguf detokenize`: prints the text of token ids."""

from __future__ import annotations

import argparse
import sys

from ..errors import printable
from ..reports.tokens import read_tokenizer
from . import arguments

SUMMARY = "turn ids back into text"


def token_id(argument: str) -> int:
    """Parse a token id. argparse's message for a bad one has this function's name."""
    return int(arguments.positional(argument))


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    parser.add_argument("id", metavar="ID", nargs="*", type=token_id)
    parser.add_argument("--special", action="store_true", help="keep control tokens")


def run(args: argparse.Namespace) -> None:
    text = read_tokenizer(args.file).decode(args.id, special=args.special)
    if sys.stdout.isatty():  # A pipe gets the exact text.
        text = "".join(c if c in "\n\t" else printable(c) for c in text)
    print(text)
