"""One user turn, in the structure that a vocabulary's markers imply.

A file's own chat template is a Jinja program, and so is never run.
"""

from __future__ import annotations

from ..errors import GGUFError
from .vocabulary import Tokenizer

# By a token that only this structure has: what stands before and after the prompt.
TURNS = {
    b"<start_of_turn>": ("<start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n"),
    b"<|turn>": ("<|turn>user\n", "<turn|>\n<|turn>model\n"),
    b"<|im_start|>": ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"),
    b"<|start_header_id|>": (
        "<|start_header_id|>user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    b"[INST]": ("[INST]", "[/INST]"),
}


def as_user_turn(tokenizer: Tokenizer, prompt: str) -> str:
    for marker, (before, after) in TURNS.items():
        if marker in tokenizer.vocab.tokens.raw:
            return before + prompt + after
    found = "the vocabulary has no turn markers that lazygguf knows"
    raise GGUFError(tokenizer.vocab.file.path, found, "Leave out --chat.")
