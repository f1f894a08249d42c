"""Text generation for Qwen2.5-VL, of which ComfyUI has only the parts that an encoder needs."""

from __future__ import annotations

import pkgutil
import weakref
from typing import Any

from ...errors import GGUFError
from .. import host
from ..attributes import temporary_attributes

# <|endoftext|> and <|im_end|>
STOP_TOKENS = [151643, 151645]

_IMAGE_PAD, _IMAGE_PAD_ID = "<|image_pad|>", 151655
_USER_TURN = "<|im_start|>user\n"
_CHAT = "<|im_start|>system\n{}<|im_end|>\n" + _USER_TURN + "{}<|im_end|>\n<|im_start|>assistant\n"
_SYSTEM_PROMPT = "You are a helpful assistant."


def _prompt(text: str, image_count: int, skip_template: bool, system_prompt: str | None) -> str:
    """Return `text` in the chat template, with a placeholder for each image.

    Images for which the text has no place go at the start of the user's last turn.
    """
    if not skip_template and not text.startswith("<|im_start|>"):
        text = _CHAT.format(system_prompt or _SYSTEM_PROMPT, text)
    places = f"<|vision_start|>{_IMAGE_PAD}<|vision_end|>" * (image_count - text.count(_IMAGE_PAD))
    before, turn, after = text.rpartition(_USER_TURN)
    return before + turn + places + after


def tokenize_for_generation_too(tokenizer: Any, path: str) -> None:
    """Make a Qwen2.5-VL tokenizer take TextGenerate's image, and use the chat template for it.

    The encoder's tokenizers take no `image`, and have templates that are meant for diffusion.
    TextGenerate is known by the two arguments that only it gives.
    """
    for_encoding, to_ids = tokenizer.tokenize_with_weights, tokenizer.qwen25_7b.tokenizer.encode

    def tokenize_with_weights(text: str, *args: Any, **options: Any) -> Any:
        if not {"image", "skip_template"} <= options.keys():
            return for_encoding(text, *args, **options)
        if given := [name for name in ("video", "audio") if options.get(name) is not None]:
            found = f"Generate Text cannot give {given[0]} to Qwen2.5-VL"
            raise GGUFError(path, found, "Disconnect it. A few frames can be given as image.")
        images = [] if options["image"] is None else list(options["image"].split(1))
        prompt = _prompt(text, len(images), options["skip_template"], options.get("system_prompt"))
        tokens = []
        for token in to_ids(prompt):
            if token == _IMAGE_PAD_ID and images:
                token = {"type": "image", "data": images.pop(0), "original_type": "image"}
            tokens.append((token, 1.0))
        return {"qwen25_7b": [tokens]}

    tokenizer.tokenize_with_weights = tokenize_with_weights


def generate_with_image_positions(clip_model: Any) -> None:
    """Make an `SDClipModel` number an image's tokens by row and column when it generates.

    `SDClipModel.generate` numbers them like text. It still runs, so that it is ComfyUI which says
    what becomes of the node's options.
    """
    # A cycle would keep the model alive after ComfyUI has dropped it.
    weak_clip_model = weakref.ref(clip_model)

    def generate(*args: Any, **options: Any) -> list[int]:
        host.CAPTIONING.require()
        model: Any = weak_clip_model()
        process, stock, images = model.process_tokens, model.transformer.generate, []

        def noting_images(*args: Any, **options: Any) -> Any:
            processed = process(*args, **options)
            images.extend(processed[3])
            return processed

        def with_positions(embeds: Any, *args: Any, **options: Any) -> list[int]:
            number = pkgutil.resolve_name("comfy.text_encoders.qwen_vl:qwen2vl_mrope_position_ids")
            options["position_ids"] = number(images, embeds.shape[1], embeds.device)
            return stock(embeds, *args, **options)

        with (
            temporary_attributes(model, process_tokens=noting_images),
            temporary_attributes(model.transformer, generate=with_positions),
        ):
            return type(model).generate(model, *args, **options)

    clip_model.generate = generate
