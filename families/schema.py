"""What a family or a projector is made of, and the tensor names that most decoders share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..container import GGUFFile
from ..vocab.tokenizer_files import TokenizerFile
from .fixups import Fixup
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
    """

    projector_type: str
    output: tuple[str, int]
    matches: Callable[[GGUFFile], bool] = lambda file: True
    in_comfyui: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class Family(Schema):
    """A text encoder, as llama.cpp stores it.

    architectures: the values of `general.architecture` that it can have.
    te_model_prefixes: how the names of this family's members of `comfy.sd.TEModel` begin.
    matches: tells apart families that share an architecture.
    tokenizer: what ComfyUI wants in the state dict. None if it ships the tokenizer itself.
    mmproj_prefix: what ComfyUI wants before a projector's keys, given the encoder's width.
    mmproj_placeholders: the keys and shapes by which ComfyUI knows the family when there is no
        projector, given the encoder's width. They never run.
    """

    architectures: tuple[str, ...]
    te_model_prefixes: tuple[str, ...]
    matches: Callable[[GGUFFile], bool] = lambda file: True
    tokenizer: TokenizerFile | None = None
    projectors: tuple[Projector, ...] = ()
    mmproj_prefix: Callable[[int], str] = lambda width: ""
    mmproj_placeholders: Callable[[int], Mapping[str, tuple[int, ...]]] = lambda width: {}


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
    """The names of a whole decoder, given those of one block."""
    outside_blocks = {"token_embd": root + "embed_tokens", "output_norm": root + "norm"}
    return outside_blocks | in_each_block(block, root)


def no_final_norm_if_cut_to(block_count: int) -> MayOmit:
    """For a model that is also published cut to its first layers."""

    def may_omit(file: GGUFFile, entry: str, block: int) -> bool:
        return entry == "output_norm" and file.get("{arch}.block_count", 0) == block_count

    return may_omit
