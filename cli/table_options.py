"""The options that say how a table of prompts is read, for each command that takes one."""

from __future__ import annotations

import argparse

from ..encode.prompts.tables import TableOptions


def _delimiter(argument: str) -> str:
    character = "\t" if argument.lower() in ("tab", "\\t") else argument
    if len(character) != 1 or character in '" \r\n':
        raise argparse.ArgumentTypeError("give one character, such as ; or the word tab")
    return character


def add_table_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for a table of prompts").add_argument
    add("--column", metavar="NAME", help="the prompts' heading or number, or key in JSON Lines")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="what parts the cells, such as tab")
    add("--heading", action=argparse.BooleanOptionalAction, help="whether the first row is one")
    add("--quoting", choices=("csv", "none"), help="none if quotation marks are text")


def table_options_from(args: argparse.Namespace) -> TableOptions:
    return TableOptions(args.column, args.delimiter, args.heading, args.quoting)
