"""The fixes for every language model, and for every model with a vision or an audio tower.

`fix_registry.py` says how fixes work.
"""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator

import comfy.model_management
import comfy.sd
import torch
from torch.nn import Module, Parameter

from ...errors import printable
from ...quant.tensor import is_quantized, pack_floats, with_params
from .. import host
from ..layers import GGMLOps, is_near_vocab_size
from ..loading.stubs import Stub, around_each_generation, move_only_to_generate
from .fix_registry import BuiltEncoder, Fixes
from .state_dicts import EncoderStateDict

logger = logging.getLogger("lazygguf")

FIXES = Fixes()


# Every language model.

_OF_THE_HEAD = re.compile(r"(model\.)?lm_head\.(.+)")


@FIXES.after_build
def add_output_head(built: BuiltEncoder) -> None:
    """Add the file's output head to a language model that ComfyUI builds without one.

    It would otherwise generate with the embedding. Most users only encode, so the head stays on
    disk until it is used. Dynamic VRAM does that by itself, but the legacy patcher would load the
    head with the model.
    """
    built.ignore(r"(model\.)?lm_head\.")
    root, matches = built.root, filter(None, map(_OF_THE_HEAD.fullmatch, built.state_dict))
    stored = {match[2]: built.state_dict[match[0]] for match in matches}
    if generates_text(root) and "weight" in stored and not hasattr(root.model, "lm_head"):
        rows, width = len(stored["weight"]), root.model.embed_tokens.embedding_dim
        head = GGMLOps.Linear(width, rows, bias=False, dtype=torch.float32)
        head.load_state_dict(stored | {"weight": pack_floats(stored["weight"])}, assign=True)
        root.model.config.lm_head = True
        if host.is_dynamic(built.clip.patcher):
            root.model.lm_head = head
        else:
            move_only_to_generate(root, head)


@FIXES.after_build
def give_embeddings_the_generation_dtype(built: BuiltEncoder) -> None:
    """Label the packed embeddings and output head with the dtype in which ComfyUI generates.

    `BaseGenerate.logits` keeps a weight packed only in the input's dtype. Encoding is not affected,
    because it asks the embeddings for float32.
    """
    if not generates_text(built.root):
        return
    bf16 = comfy.model_management.should_use_bf16(built.clip.patcher.load_device)
    for name in ("lm_head", "embed_tokens", "embed_tokens_per_layer"):
        layer = getattr(built.root.model, name, None)
        if layer is not None and is_quantized(layer.weight):
            weight = with_params(layer.weight, orig_dtype=torch.bfloat16 if bf16 else torch.float32)
            layer.weight = Parameter(weight, requires_grad=False)


@FIXES.after_build
def stub_missing_output_head(built: BuiltEncoder) -> None:
    """Stub an output head that the model has and the file lacks. Encoding does not need one.

    Where ComfyUI builds no head, it would generate with the embedding, which only a tied model may.
    """
    root = built.root
    is_headless = generates_text(root) and not hasattr(root.model, "lm_head")
    if "model.lm_head.weight" in built.missing or (is_headless and built.state_dict.is_untied):
        root.model.config.lm_head = True
        found = "generating text needs the output head, which this file does not have"
        stub = Stub(built.state_dict.path, found, "Use a GGUF of the whole model.")
        built.leave_out("model.lm_head", stub)


@FIXES.after_build
def read_the_output_head(built: BuiltEncoder) -> None:
    """Make the logits with the output head, where ComfyUI's Qwen3 always takes the embedding."""
    if host.QWEN3_READS_ITS_HEAD or not generates_text(built.root):
        return
    if hasattr(model := built.root.model, "lm_head"):
        built.root.logits = lambda x: model.lm_head(x[:, -1:])


@FIXES.after_build
def generate_with_the_files_rope(built: BuiltEncoder) -> None:
    """Generate text with the file's RoPE base, where ComfyUI's config has a relative's.

    Encoding keeps ComfyUI's, so that the conditioning is that of the same weights in safetensors.
    """
    encoder = built.state_dict.encoder
    if encoder is None or not encoder.family or not generates_text(built.root):
        return
    config = built.root.model.config
    stored = encoder.file.metadata.get(f"{encoder.file.architecture}.rope.freq_base")
    if not isinstance(stored, float) or not isinstance(config.rope_theta, int | float):
        return

    @contextlib.contextmanager
    def own_rope(embeds: torch.Tensor) -> Iterator[None]:
        for_encoding, config.rope_theta = config.rope_theta, stored
        try:
            yield
        finally:
            config.rope_theta = for_encoding

    around_each_generation(built.root, own_rope)


@FIXES.after_build
def guard_embeddings_of_another_length(built: BuiltEncoder) -> None:
    """Make each embedding refuse ids beyond its rows, and warn if it is far from ComfyUI's length.

    An embedding may end at its last token, and a fine-tune may add tokens.
    """
    path = built.state_dict.path
    for layer in built.root.modules():
        if isinstance(layer, GGMLOps.Embedding) and layer.weight is not None:
            rows = layer.refuse_ids_out_of_range(path)
            if not is_near_vocab_size(rows, layer.declared_rows):
                message = "lazygguf: %s has %d tokens, but ComfyUI's tokenizer for it has %d."
                logger.warning(message, printable(path), rows, layer.declared_rows)


def can_generate_text(clip: comfy.sd.CLIP) -> bool:
    return any(map(generates_text, clip.cond_stage_model.modules()))


def output_heads(clip: comfy.sd.CLIP) -> list[Module]:
    """Return the layer by which each language model makes its logits. A tied one has no other."""
    models = (root.model for root in filter(generates_text, clip.cond_stage_model.modules()))
    heads = (model.lm_head if hasattr(model, "lm_head") else model.embed_tokens for model in models)
    return [head for head in heads if isinstance(head, Module)]


def generates_text(root: object) -> bool:
    """Say whether a module is itself one of ComfyUI's language models that can generate."""
    return hasattr(root, "logits") and hasattr(root, "model")


# Every model with a vision or an audio tower.

_TOWERS = {
    "an image": ("visual", "vision_model", "multi_modal_projector"),
    "audio": ("audio_model", "audio_projector"),
}


@FIXES.after_build
def stub_empty_towers(built: BuiltEncoder) -> None:
    """Stub the vision and audio towers that got no weights, because text does not need them.

    ComfyUI builds them for Qwen-VL, Qwen3.5, and Gemma 3 and 4.
    """
    for medium, names in _TOWERS.items():
        towers = [name for name in names if name in built.root._modules]
        if any(_got_no_weights(built, name) for name in towers):
            for name in towers:
                built.leave_out(name, tower_stub(built.state_dict, medium))


@FIXES.after_build
def ignore_towers_that_were_not_built(built: BuiltEncoder) -> None:
    """Ignore the keys of a tower that ComfyUI does not build.

    It builds none for Qwen2.5-VL 3B and others, but a projector may lie in the folder.
    """
    for names in _TOWERS.values():
        for name in names:
            if not hasattr(built.root, name):
                built.ignore(rf"(model\.)?{name}\.")


@FIXES.after_build
def refuse_images_without_a_tower(built: BuiltEncoder) -> None:
    """Make an image an error for a vision model for which ComfyUI builds no tower.

    `SDClipModel.process_tokens` would drop the image without a word.
    """
    family, root = built.state_dict.family, built.root
    has_projectors = family is not None and bool(family.projectors)
    if has_projectors and hasattr(root, "generate") and not hasattr(root, "preprocess_embed"):
        root.preprocess_embed = tower_stub(built.state_dict, "an image")


def _got_no_weights(built: BuiltEncoder, name: str) -> bool:
    declared = {f"{name}.{key}" for key, _ in built.root.get_submodule(name).named_parameters()}
    return declared <= built.missing and any(key.startswith(name + ".") for key in built.missing)


def tower_stub(state_dict: EncoderStateDict, medium: str) -> Stub:
    if state_dict.mmproj and not state_dict.mmproj.projector.in_comfyui:
        found = f"{medium} needs a {state_dict.mmproj.projector.name} tower, which ComfyUI lacks"
        return Stub(state_dict.path, found, "Use the encoder that your model's page names.")
    return Stub(
        state_dict.path,
        f"{medium} needs this encoder's projector (mmproj), and none with that was loaded",
        "Download the mmproj file from the encoder's download page, such as mmproj-F16.gguf, "
        "put it in the same folder, and set the loader's mmproj input to auto or to that file.",
    )
