"""`lazygguf tokenize`: prints the tokens that a file's tokenizer makes of texts."""

from __future__ import annotations

import argparse
import json

from ..reports.tokens import describe_tokens, read_tokenizer, tokens_as_text
from . import arguments

SUMMARY = "show the tokens of texts"


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    add = parser.add_argument
    add(
        "text",
        metavar="TEXT",
        nargs="+",
        type=arguments.text,
        help="put -- before one that starts with -",
    )
    add("--json", action="store_true", help="print a list with the tokens of each text")
    add("--no-special", action="store_true", help="add no BOS or EOS")


def run(args: argparse.Namespace) -> None:
    tokenizer = read_tokenizer(args.file)
    found = [
        describe_tokens(tokenizer, text, tokenizer.encode(text, special=not args.no_special))
        for text in args.text
    ]
    if args.json:
        print(json.dumps([tokens._asdict() for tokens in found]))
    else:
        print("\n\n".join(map(tokens_as_text, found)))
