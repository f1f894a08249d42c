"""Has ComfyUI's tokenizers read a caption as it is written."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from unittest import mock

import comfy.sd1_clip

# A text without any of these reads the same with and without ComfyUI's syntax.
MAY_BE_SYNTAX = re.compile(r"[()]|embedding:")

# In place of `embedding:`. Only an escape in JSON Lines could put this into a prompt.
_NEVER_FOUND = "\0\0"


@contextlib.contextmanager
def without_prompt_syntax() -> Iterator[None]:
    """Turn off prompt weights, their escapes and `embedding:` for the block.

    Escaping the text would not do: `embedding:` has no escape, and a tokenizer without weights,
    such as LongCat-Image's, would keep the backslashes. This changes ComfyUI's module, so it is
    only for the command, which has the process to itself.
    """
    module = comfy.sd1_clip
    # A property of the class hides the attribute that each tokenizer has.
    identifier = property(lambda _: _NEVER_FOUND)
    with (
        mock.patch.object(module, "escape_important", lambda text: text),
        mock.patch.object(module, "token_weights", lambda text, weight: [(text, weight)]),
        mock.patch.object(module.SDTokenizer, "embedding_identifier", identifier, create=True),
    ):
        yield
