"""What a family or a projector is made of, and the tensor names that most decoders share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..container import GGUFFile
from ..vocab.tokenizer_files import TokenizerFile
from .clip_type_entry import ClipTypeEntry
from .configs import Config, ConfigMapping, DecoderMapping, Shapes
from .fixups import Fixup
from .readings import Reading
from .steps import Step

# Given a file, an entry of a name table and a block's number (0 for an entry outside the blocks).
MayOmit = Callable[[GGUFFile, str, int], bool]


@dataclass(frozen=True, kw_only=True, eq=False)
class Schema:
    """How one kind of file names its tensors, and what llama.cpp's converter did to them.

    names: llama.cpp's name to ComfyUI's, for what every such file has. `{}` is a block's number.
        An entry without `.weight` or `.bias` stands for both, of which only the weight must exist.
    optional_names: the same for what only some models have. What one block has, all must have.
    may_omit: whether a file is right not to have an entry.
    ignored: matches the names of the tensors that an encoder has no use for.
    converter_steps: the converter's changes, in its order. Reading undoes them from the last.
    read_fixups: repairs of variant files, which reading makes before that.
    """

    name: str
    names: Mapping[str, str]
    optional_names: Mapping[str, str] = field(default_factory=dict)
    may_omit: MayOmit = lambda file, entry, block: False
    ignored: str = r"rope_freqs\.weight"
    converter_steps: tuple[Step, ...] = ()
    read_fixups: tuple[Fixup, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Projector(Schema):
    """A vision or audio tower, as an mmproj file stores it.

    projector_type: the value of the file's `clip.projector_type`.
    output: the tensor, and the axis of it, that is as long as its encoder is wide.
    matches: tells apart towers that share a `projector_type`.
    in_comfyui: whether ComfyUI has a model of this tower.
    hf_model_type: that of the Hugging Face folders whose tower `quantize` writes as this one.
    hf_config: gives the file's keys, from such a folder's config and that of its processor.
    """

    projector_type: str
    output: tuple[str, int]
    matches: Callable[[GGUFFile], bool] = lambda file: True
    in_comfyui: bool = True
    hf_model_type: str = ""
    hf_config: Callable[[Config, Config], Config] | None = None


class OllamaLayout(NamedTuple):
    """Where Ollama's file of a family differs from llama.cpp's.

    architecture: Ollama's value of `general.architecture`, if it is another.
    tower: the tower that the file holds, if it can be mapped.
    renames: for tensors of the language model, a pattern and what replaces it.
    merges_model: llama.cpp's `tokenizer.ggml.model` for a vocabulary with merges, if it is another.
    """

    architecture: str | None = None
    tower: Projector | None = None
    renames: Mapping[str, str] = {}
    merges_model: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Family(Schema):
    """All that is particular to one kind of text encoder. The other tables follow from these.

    In a GGUF file:
    architectures: the values of `general.architecture` that it can have. The first is written.
    matches: tells apart families that share an architecture. No file may match two.
    trims_embedding: whether the converter may drop the embedding's rows that have no token.

    In ComfyUI:
    te_model_prefixes: how the names of this family's members of `comfy.sd.TEModel` begin.
    untied_te_models: those of the members whose output head is not their embedding.
    clip_types: the models that use it.
    readings: how those run it, where that is not the bare prompt through all layers.
    tokenizer: what ComfyUI wants in the state dict. None if it ships the tokenizer itself.
    comfyui_tokenizer: the folder in `comfy/text_encoders` with the tokenizer that it ships. That
        is the tokenizer of the first of `hf_model_types`.
    mmproj_prefix: what ComfyUI wants before a projector's keys, given the encoder's width.
    mmproj_placeholders: the keys and shapes by which ComfyUI knows the family when there is no
        projector, given the encoder's width. They never run.

    As the original model:
    hf_class: the transformers model that `encode`, `compare` and calibration run, if any. Each
        converter step must then work on one tensor alone.
    hf_model_types: the values of a config's `model_type` that `quantize` converts to this family.
    hf_config: that config as llama.cpp's keys, and back.
    matches_keys: whether weights without a config are of this family, and so are converted. The
        family must also account for every key. Weights that match no family keep their names.
    unused_keys: matches the original weights that the converter leaves out, such as a tied head.
    """

    architectures: tuple[str, ...]
    matches: Callable[[GGUFFile], bool] = lambda file: True
    trims_embedding: bool = False
    projectors: tuple[Projector, ...] = ()
    ollama: OllamaLayout = field(default_factory=OllamaLayout)

    te_model_prefixes: tuple[str, ...]
    untied_te_models: tuple[str, ...] = ()
    clip_types: tuple[ClipTypeEntry, ...] = ()
    readings: tuple[Reading, ...] = ()
    tokenizer: TokenizerFile | None = None
    comfyui_tokenizer: str | None = None
    mmproj_prefix: Callable[[int], str] = lambda width: ""
    mmproj_placeholders: Callable[[int], Mapping[str, tuple[int, ...]]] = lambda width: {}

    hf_class: str | None = None
    hf_model_types: tuple[str, ...] = ()
    hf_config: ConfigMapping = field(default_factory=DecoderMapping)
    matches_keys: Callable[[Shapes], bool] = lambda shapes: False
    unused_keys: str = ""


def prefixed(gguf_prefix: str, comfyui_prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {gguf_prefix + stored: comfyui_prefix + key for stored, key in names.items()}


ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
BLOCK = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", **ATTENTION, **MLP}
LM_HEAD = {"output": "lm_head"}


def in_each_block(names: Mapping[str, str], root: str = "model.") -> dict[str, str]:
    return prefixed("blk.{}.", root + "layers.{}.", names)


def decoder(block: Mapping[str, str], root: str = "model.") -> dict[str, str]:
    """Return the names of a whole decoder, given those of one block."""
    outside_blocks = {"token_embd": root + "embed_tokens", "output_norm": root + "norm"}
    return outside_blocks | in_each_block(block, root)


def no_final_norm_if_cut_to(block_count: int) -> MayOmit:
    """Return the `may_omit` of a model that is also published cut to its first layers."""

    def may_omit(file: GGUFFile, entry: str, block: int) -> bool:
        return entry == "output_norm" and file.get("{arch}.block_count", 0) == block_count

    return may_omit


def first_block_has(*keys: str) -> Callable[[Shapes], bool]:
    """Return the `matches_keys` of a decoder with a gated MLP and these keys in its blocks."""
    wanted = [
        f"model.layers.0.{key}" for key in ("mlp.gate_proj.weight", "mlp.up_proj.weight", *keys)
    ]
    return lambda shapes: all(key in shapes for key in wanted)
