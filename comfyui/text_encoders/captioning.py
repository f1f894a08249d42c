"""Text generation for Qwen2.5-VL, of which ComfyUI has only the parts that an encoder needs."""

from __future__ import annotations

import weakref
from typing import Any

import comfy.text_encoders.qwen_vl

# <|endoftext|> and <|im_end|>
STOP_TOKENS = [151643, 151645]

_IMAGE_PAD, _IMAGE_PAD_ID = "<|image_pad|>", 151655
_USER_TURN = "<|im_start|>user\n"
_CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    + _USER_TURN
    + "{}<|im_end|>\n<|im_start|>assistant\n"
)


def is_possible() -> bool:
    """Say whether this ComfyUI can generate text with an image's positions.

    The first releases that generate text cannot be given positions.
    """
    return hasattr(comfy.text_encoders.qwen_vl, "qwen2vl_mrope_position_ids")


def _prompt(text: str, image_count: int, skip_template: bool) -> str:
    """Return `text` in the chat template, with a placeholder for each image.

    Images for which the text has no place go at the start of the user's last turn.
    """
    if not skip_template and not text.startswith("<|im_start|>"):
        text = _CHAT.format(text)
    places = f"<|vision_start|>{_IMAGE_PAD}<|vision_end|>" * (image_count - text.count(_IMAGE_PAD))
    before, turn, after = text.rpartition(_USER_TURN)
    return before + turn + places + after


def tokenize_for_generation_too(tokenizer: Any) -> None:
    """Make a Qwen2.5-VL tokenizer take TextGenerate's image, and use the chat template for it.

    The encoder's tokenizers take no `image`, and have templates that are meant for diffusion.
    TextGenerate is known by the two arguments that only it gives.
    """
    for_encoding, to_ids = tokenizer.tokenize_with_weights, tokenizer.qwen25_7b.tokenizer.encode

    def tokenize_with_weights(text: str, *args: Any, **options: Any) -> Any:
        if not {"image", "skip_template"} <= options.keys():
            return for_encoding(text, *args, **options)
        images = [] if options["image"] is None else list(options["image"].split(1))
        tokens = []
        for token in to_ids(_prompt(text, len(images), options["skip_template"])):
            if token == _IMAGE_PAD_ID and images:
                token = {"type": "image", "data": images.pop(0), "original_type": "image"}
            tokens.append((token, 1.0))
        return {"qwen25_7b": [tokens]}

    tokenizer.tokenize_with_weights = tokenize_with_weights


def generate_with_image_positions(clip_model: Any) -> None:
    """Make an `SDClipModel` number an image's tokens by row and column when it generates.

    `SDClipModel.generate` numbers them like text.
    """
    # A cycle would keep the model alive after ComfyUI has dropped it.
    weak_clip_model = weakref.ref(clip_model)

    def generate(tokens: Any, **options: Any) -> list[int]:
        model: Any = weak_clip_model()
        rows = next(iter(tokens.values())) if isinstance(tokens, dict) else tokens
        ids = [[entry[0] for entry in row] for row in rows]
        embeds, _, _, images = model.process_tokens(ids, model.execution_device)
        positions = comfy.text_encoders.qwen_vl.qwen2vl_mrope_position_ids(
            images, embeds.shape[1], embeds.device
        )
        return model.transformer.generate(embeds, position_ids=positions, **options)

    clip_model.generate = generate
