"""`lazygguf inspect`: prints the report of `reports/report.py`."""

from __future__ import annotations

import argparse
import dataclasses
import json

from ..reports.report import inspect
from ..reports.report_text import report_as_text
from . import arguments

SUMMARY = "say what a file is, where it goes and what it lacks"


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    report = inspect(args.file)
    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        print(report_as_text(report))
