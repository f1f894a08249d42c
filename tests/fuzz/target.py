"""What the fuzzer does with a file: every outcome must be a result or a GGUFError."""

import contextlib
import dataclasses
import json

from lazygguf import vocab
from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.reports import report, report_text
from lazygguf.vocab.tokenizer_files import TOKENIZER_FILES

TEXT = "a red fox  猫\n<start_of_turn>ｆ🦙 12\0"


def exercise(path):
    try:
        file = read_gguf(path)
    except GGUFError as refusal:
        assert str(refusal).isprintable()
        return
    with contextlib.suppress(GGUFError):
        found = report.inspect(path)
        assert report_text.report_as_text(found).replace("\n", "").isprintable() and json.dumps(
            dataclasses.asdict(found)
        )
    for tokenizer_file in TOKENIZER_FILES:
        with contextlib.suppress(GGUFError):
            tokenizer_file.rebuild(file)
    with contextlib.suppress(GGUFError):
        tokenizer = vocab.load_tokenizer(file)
        ids = tokenizer.encode(TEXT)
        assert len(tokenizer.pieces(ids)) == len(ids)
        tokenizer.decode([*ids, *range(len(tokenizer.vocab.tokens))], special=True)
