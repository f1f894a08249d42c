"""What a family or a projector is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..container import GGUFFile


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How one kind of file names its tensors, and what its converter changed.

    names: stored name to original name, for what every such file has. `{}` is a block's number.
        An entry without `.weight` or `.bias` stands for both, of which only the weight must exist.
    extra: the same for what only some models have. What one block has, all must have.
    lacks: whether a file rightly has no such entry in a block (block 0 for entries outside them).
    drop: matches the names of tensors that an encoder has no use for.
    undo: the steps in `transforms.py` that reverse the converter, in order. They see stored names.
    """

    name: str
    names: Mapping[str, str]
    extra: Mapping[str, str] = field(default_factory=dict)
    lacks: Callable[[GGUFFile, str, int], bool] = lambda file, entry, block: False
    drop: str = r"rope_freqs\.weight"
    undo: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Projector(Scheme):
    """A vision or audio tower in an mmproj file.

    output: the tensor, and the axis of it, that is as long as its encoder is wide.
    matches: tells apart towers that share a `projector_type`.
    hosted: whether ComfyUI has this tower.
    """

    projector_type: str
    output: tuple[str, int]
    matches: Callable[[GGUFFile], bool] = lambda file: True
    hosted: bool = True


@dataclass(frozen=True, kw_only=True)
class Family(Scheme):
    """A text encoder as llama.cpp stores it.

    matches: tells apart families that share an architecture.
    host: how the names of ComfyUI's `TEModel`s for this family begin.
    payload: the key under which ComfyUI wants the tokenizer, unless it brings its own.
    tower_prefix: what ComfyUI wants before a projector's names, given the encoder's width.
    """

    architectures: tuple[str, ...]
    host: tuple[str, ...]
    matches: Callable[[GGUFFile], bool] = lambda file: True
    payload: str | None = None
    projectors: tuple[Projector, ...] = ()
    tower_prefix: Callable[[int], str] = lambda width: ""


def under(stored: str, original: str, names: Mapping[str, str]) -> dict[str, str]:
    return {stored + ours: original + theirs for ours, theirs in names.items()}


ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
BLOCK = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", **ATTENTION, **MLP}
HEAD = {"output": "lm_head"}


def blocks(names: Mapping[str, str], root: str = "model.") -> dict[str, str]:
    return under("blk.{}.", root + "layers.{}.", names)


def decoder(block: Mapping[str, str], root: str = "model.") -> dict[str, str]:
    return {
        "token_embd": root + "embed_tokens",
        "output_norm": root + "norm",
        **blocks(block, root),
    }


def cut_to(layers: int) -> Callable[[GGUFFile, str, int], bool]:
    """For a model that is also published cut to its first layers, without the final norm."""
    return lambda file, entry, _: (
        entry == "output_norm" and file.get("{arch}.block_count", 0) == layers
    )
