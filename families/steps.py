"""What llama.cpp's converter does to a language model's weights, in both directions.

Each step is named for what the converter does, and cites its class in llama.cpp's `conversion/`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from ..container import GGUFMetadata
from .editable_weights import EditableWeights


class Step(ABC):
    """One change that the converter makes. A family lists its steps in the converter's order.

    Both methods edit `weights` in place, under llama.cpp's names. A step raises ValueError for a
    shape that cannot be right.
    """

    @abstractmethod
    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        """Make the converter's change. `weights` is dense, and may hold as little as one block."""

    @abstractmethod
    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        """Undo the converter's change, for a whole file's weights, which may be packed."""


class PermuteQK(Step):
    """`LlamaModel.permute` interleaves the two halves of each Q and K head, for ggml's RoPE."""

    def _shapes(
        self, weights: EditableWeights, hparams: GGUFMetadata
    ) -> Iterator[tuple[str, int, int]]:
        """Yield each Q and K tensor's name, its number of heads, and half the size of a head."""
        q_heads = hparams.count("{arch}.attention.head_count")
        k_heads = hparams.count("{arch}.attention.head_count_kv", q_heads)
        for layer, heads in (("attn_q", q_heads), ("attn_k", k_heads)):
            for name, _, _ in weights.layers(layer):
                rows = len(weights[name])
                if rows % (2 * heads):
                    raise ValueError(f"{name} has {rows} rows, which is not {heads} heads")
                yield name, heads, rows // heads // 2

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name, heads, half in self._shapes(weights, hparams):
            weights.regroup_rows(name, heads, 2, half)

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name, heads, half in self._shapes(weights, hparams):
            weights.regroup_rows(name, heads, half, 2)


class AddOneToNorms(Step):
    """llama.cpp stores the RMSNorm weights of Gemma 1 to 3 and Qwen3.5 as w + 1.

    See `modify_tensors` in `GemmaModel` and `Qwen3NextModel`. The result is float32, because a
    narrower type would round away the small values that remain.
    """

    def _add(self, weights: EditableWeights, amount: int) -> None:
        for name in weights.ending_in("norm.weight"):
            if not name.endswith("ssm_norm.weight"):
                weights[name] = weights.dense(name) + amount

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        self._add(weights, 1)

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        self._add(weights, -1)


class ExponentiateALog(Step):
    """`Qwen3NextModel.modify_tensors` stores `A_log` as -exp(A_log)."""

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(".ssm_a"):
            weights[name] = weights.dense(name).exp().neg()

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(".ssm_a"):
            weights[name] = weights.dense(name).neg().log()


@dataclass(frozen=True)
class SqueezeConv1d(Step):
    """A depthwise convolution of [channels, 1, length] is stored without its middle axis.

    See `modify_tensors` in `Qwen3NextModel` and `Gemma4VisionAudioModel`.
    """

    layer: str

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(f".{self.layer}.weight"):
            weights[name] = weights[name].squeeze(1)

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name in weights.ending_in(f".{self.layer}.weight"):
            weights[name] = weights.dense(name).unsqueeze(1)


class ReorderValueHeads(Step):
    """Qwen3.5's linear attention has several V heads for each K head, and keeps them together.

    `_LinearAttentionVReorderBase._reorder_v_heads` stores the first V head of every group, then
    the second of every group, and so on.
    """

    # The last rows of these belong to the V heads: a row for each value, or a row for each head.
    _BY_VALUE = ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight")
    _BY_HEAD = ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias")

    def _blocks(
        self, weights: EditableWeights, hparams: GGUFMetadata
    ) -> Iterator[tuple[str, int, int]]:
        """Yield each block with heads to reorder, its number of groups, and a group's heads."""
        for name in weights.ending_in(".ssm_a"):
            block, heads = name.removesuffix("ssm_a"), len(weights[name])
            groups = hparams.count("{arch}.ssm.group_count")
            if heads % groups or weights[block + "ssm_out.weight"].shape[1] % heads:
                raise ValueError(f"{name} does not have {groups} whole groups of heads")
            # Only Ollama's files have this key.
            if heads > groups and hparams.get("{arch}.ssm.v_head_reordered", True):
                yield block, groups, heads // groups

    def _transpose(self, weights: EditableWeights, block: str, a: int, b: int) -> None:
        """Reorder a block's V heads from [a, b] to [b, a]."""
        values = weights[block + "ssm_out.weight"].shape[1]
        for names, count in ((self._BY_VALUE, values), (self._BY_HEAD, a * b)):
            for name in names:
                kept = len(weights[block + name]) - count
                if kept < 0:
                    raise ValueError(f"{block}{name} has fewer than {count} rows")
                weights.regroup_rows(block + name, 1, a, b, kept)
        weights.regroup_columns(block + "ssm_out.weight", (a, b))

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for block, groups, per_group in self._blocks(weights, hparams):
            self._transpose(weights, block, groups, per_group)

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for block, groups, per_group in self._blocks(weights, hparams):
            self._transpose(weights, block, per_group, groups)


class SplitGateUpExperts(Step):
    """`GptOssModel.modify_tensors` takes the experts' alternating gate and up rows apart."""

    def to_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for name, block, suffix in weights.layers("ffn_gate_up_exps"):
            both = weights.pop(name)
            weights[f"{block}ffn_gate_exps.{suffix}"] = both[:, 0::2]
            weights[f"{block}ffn_up_exps.{suffix}"] = both[:, 1::2]

    def from_gguf(self, weights: EditableWeights, hparams: GGUFMetadata) -> None:
        for gate, block, suffix in weights.layers("ffn_gate_exps"):
            up, both = f"{block}ffn_up_exps.{suffix}", f"{block}ffn_gate_up_exps.{suffix}"
            weights.interleave(gate, up, both)
