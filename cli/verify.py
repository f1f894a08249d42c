"""`lazygguf verify`: prints what `damage/verify.py` finds in each part of a model."""

from __future__ import annotations

import argparse
import os

from tqdm import tqdm

from ..container import part_paths, read_gguf
from ..damage.verify import verify
from ..errors import printable
from . import arguments

SUMMARY = "read all of a file for damage, and print its SHA-256"


def add_options(parser: argparse.ArgumentParser) -> None:
    arguments.add_file(parser)


def run(args: argparse.Namespace) -> int:
    file, findings = read_gguf(args.file), []
    for path in part_paths(file.path) if file.get("split.count", 1) > 1 else [file.path]:
        size = os.path.getsize(path)
        with tqdm(desc="Reading", total=size, unit="B", unit_scale=True, disable=None) as bar:
            verdict = verify(file, path, bar.update)
        print(f"File:       {printable(os.path.basename(path))}\nSHA-256:    {verdict.sha256}")
        for finding in verdict.findings:
            print(f"{'Damaged:' if finding.is_certain else 'Suspicious:':<12}{finding.text}")
        findings += verdict.findings
    if findings:
        print(
            "If the download page has another SHA-256, download the file again. If it has the "
            "same, the file was published so."
        )
    else:
        print(
            "No zero runs or impossible scales were found. Only the SHA-256 can show that the "
            "file is whole: compare it with the download page's."
        )
    return 1 if findings else 0
