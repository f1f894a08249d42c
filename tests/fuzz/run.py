"""Fuzzes the reader and the tokenizer rebuilds with atheris: run.py CORPUS [LIBFUZZER OPTIONS]"""

import logging
import resource
import sys
import tempfile
from pathlib import Path

import atheris

sys.path[0] = str(Path(__file__).parents[1])
from support.pack import import_pack  # noqa: E402

import_pack()
with atheris.instrument_imports(include=["lazygguf"]):
    from fuzz.target import exercise

if len(sys.argv) < 2:
    raise SystemExit(__doc__)
if not Path(sys.argv[1]).exists():
    from fuzz.seeds import write_seeds

    write_seeds(Path(sys.argv[1]))
    raise SystemExit(
        "Wrote the seeds. Run the same command again, which then starts without torch."
    )

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
logging.disable()
with tempfile.TemporaryDirectory() as folder:

    def one(data):
        Path(folder, "input.gguf").write_bytes(data)
        exercise(Path(folder, "input.gguf"))

    atheris.Setup([sys.argv[0], "-rss_limit_mb=1024", "-timeout=5", *sys.argv[1:]], one)
    atheris.Fuzz()
