"""The inverses of what llama.cpp's converter does to weights. Families name them in `undo`.

Each step changes a dict of weights under their stored names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..container import GGUFFile
from ..quant.tensor import is_quantized, with_params
from . import rows
from .rows import dense

Weights = dict[str, Tensor]
Step = Callable[[Weights, GGUFFile], None]

STEPS: dict[str, Step] = {}


def _step(function: Step) -> Step:
    STEPS[function.__name__] = function
    return function


def _named(weights: Weights, part: str) -> Iterator[tuple[str, str, str]]:
    """Each `<block>.<part>.<end>`: its name, its block with the dot, and its end."""
    for name in list(weights):
        block, found, end = name.partition(f".{part}.")
        if found and end in ("weight", "bias"):
            yield name, block + ".", end


def fold_scales(weights: Weights) -> None:
    """NVFP4 has one more scale for the whole tensor. Its input scale is of no use in float."""
    for name in [name for name in weights if name.endswith((".scale", ".input_scale"))]:
        target = name.rpartition(".")[0] + ".weight"
        if target in weights and weights[name].numel() == 1:
            factor, weight = dense(weights.pop(name)).item(), weights[target]
            if name.endswith(".scale"):
                weights[target] = (
                    with_params(weight, factor=factor)
                    if is_quantized(weight)
                    else dense(weight) * factor
                )


def _split_qkv(weights: Weights, queries_per_output: int) -> None:
    for name, block, end in _named(weights, "attn_qkv"):
        if (output := weights.get(f"{block}attn_output.weight")) is not None:
            fused, q = weights.pop(name), output.shape[1] * queries_per_output
            kv, odd = divmod(len(fused) - q, 2)
            if kv < 1 or odd:
                raise ValueError(f"{name} has {len(fused)} rows, of which {q} are queries")
            for part, start, stop in (("q", 0, q), ("k", q, q + kv), ("v", q + kv, None)):
                weights[f"{block}attn_{part}.{end}"] = rows.take(fused, slice(start, stop))


@_step
def split_qkv(weights: Weights, file: GGUFFile) -> None:
    _split_qkv(weights, 1)


@_step
def split_gated_qkv(weights: Weights, file: GGUFFile) -> None:
    """Qwen3.5's queries carry a gate of their own size."""
    _split_qkv(weights, 2)


@_step
def unpermute_qk(weights: Weights, file: GGUFFile) -> None:
    heads = file.count("{arch}.attention.head_count")
    for part, count in (
        ("attn_q", heads),
        ("attn_k", file.count("{arch}.attention.head_count_kv", heads)),
    ):
        for name, _, _ in _named(weights, part):
            size = len(weights[name])
            if size % (2 * count):
                raise ValueError(f"{name} has {size} rows, which is not {count} heads")
            weights[name] = rows.take(weights[name], rows.swapped(size, count, -1, 2))


@_step
def lower_norms(weights: Weights, file: GGUFFile) -> None:
    """In float32: a narrower type would round away the small values that remain."""
    for name in weights:
        if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
            weights[name] = dense(weights[name]) - 1


@_step
def restore_spare_rows(weights: Weights, file: GGUFFile) -> None:
    """Gemma 3's table has 262,208 rows. Some files end at the last one that a token reaches."""
    table = weights["token_embd.weight"]
    if 262_144 <= len(table) < 262_208:
        spare = 262_208 - len(table)
        if is_quantized(table):
            zeros = table._qdata.new_zeros(spare, table._qdata.shape[1])  # type: ignore[attr-defined]
            padding: Tensor = with_params(table, zeros, orig_shape=(spare, table.shape[1]))
        else:
            padding = table.new_zeros(spare, table.shape[1])
        weights["token_embd.weight"] = rows.join([table, padding])


@_step
def restore_linear_attention(weights: Weights, file: GGUFFile) -> None:
    """Qwen3.5. The converter orders value heads by their place in a group, and not by group."""
    for block in [name.removesuffix("ssm_a") for name in weights if name.endswith(".ssm_a")]:
        weights[block + "ssm_a"] = dense(weights[block + "ssm_a"]).neg().log()
        weights[block + "ssm_conv1d.weight"] = dense(weights[block + "ssm_conv1d.weight"])[:, None]
        groups = file.count("{arch}.ssm.group_count")
        per_group, rest = divmod(len(weights[block + "ssm_a"]), groups)
        out = weights[block + "ssm_out.weight"]
        heads, values = groups * per_group, out.shape[1]
        if rest or values % heads:
            raise ValueError(f"{block}ssm_a does not have {groups} whole groups of heads")
        if per_group == 1:
            continue
        last_rows = dict.fromkeys(
            ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"), values
        )
        last_rows |= dict.fromkeys(
            ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), heads
        )
        for name, count in last_rows.items():
            kept = len(weights[block + name]) - count
            order = torch.cat(
                [torch.arange(kept), kept + rows.swapped(count, 1, per_group, groups, -1)]
            )
            weights[block + name] = rows.take(weights[block + name], order)
        # A head can be half a block of columns, so packed columns stay as they are stored.
        weights[block + "ssm_out.weight"] = (
            with_params(out, column_groups=(groups, per_group))
            if is_quantized(out)
            else out[:, rows.swapped(values, 1, per_group, groups, -1)]
        )


@_step
def interleave_experts(weights: Weights, file: GGUFFile) -> None:
    for name, block, end in _named(weights, "ffn_gate_exps"):
        gate, up = weights.pop(name), weights.pop(f"{block}ffn_up_exps.{end}")
        weights[f"{block}ffn_gate_up_exps.{end}"] = rows.interleave(gate, up)


@_step
def unswap_ffn(weights: Weights, file: GGUFFile) -> None:
    """Old projectors have `ffn_up` and `ffn_down` exchanged: their down takes the tower's width."""
    for name, block, end in _named(weights, "ffn_down"):
        shape = weights[name].shape
        if end == "weight" and shape[1] == len(weights[block + "ln1.weight"]) != shape[0]:
            pairs = [
                (f"{block}ffn_up.{end}", f"{block}ffn_down.{end}") for end in ("weight", "bias")
            ]
            other = {**dict(pairs), **{down: up for up, down in pairs}}
            weights.update({other[old]: weights.pop(old) for old in other if old in weights})


@_step
def join_qkv(weights: Weights, file: GGUFFile) -> None:
    for _, block, end in _named(weights, "attn_q"):
        parts = [weights.pop(f"{block}attn_{part}.{end}") for part in "qkv"]
        weights[f"{block}attn_qkv.{end}"] = rows.join(parts)


@_step
def stack_patch_frames(weights: Weights, file: GGUFFile) -> None:
    """A convolution over two frames is stored as two over one."""
    frames = [dense(weights.pop(f"v.patch_embd.weight{end}")) for end in ("", ".1")]
    weights["v.patch_embd.weight"] = torch.stack(frames, dim=2)


@_step
def renumber_deepstack(weights: Weights, file: GGUFFile) -> None:
    """Stored under the tower layer that each reads, and wanted as 0, 1, 2."""
    parts = {name: name.split(".", 3)[2:] for name in weights if name.startswith("v.deepstack.")}
    layers = sorted({int(layer) for layer, _ in parts.values()})
    weights.update(
        {
            f"v.deepstack.{layers.index(int(layer))}.{rest}": weights.pop(name)
            for name, (layer, rest) in parts.items()
        }
    )


@_step
def restore_gemma4_towers(weights: Weights, file: GGUFFile) -> None:
    for name, weight in weights.items():
        if name.endswith(("_min", "_max")):
            weights[name] = weight.reshape(())
        elif name.endswith("per_dim_scale.weight"):  # Stored after softplus.
            weights[name] = dense(weight).double().expm1().log().float()
        elif name.endswith("conv_dw.weight"):
            weights[name] = dense(weight)[:, None]
        elif name == "v.patch_embd.weight":
            weights[name] = dense(weight).permute(0, 2, 3, 1).flatten(1)


@_step
def restore_gemma4_embedder(weights: Weights, file: GGUFFile) -> None:
    """A patch's values are stored colour by colour, and wanted pixel by pixel."""
    weights["v.position_embd.weight"] = (
        dense(weights["v.position_embd.weight"]).transpose(0, 1).contiguous()
    )
    for name in weights.keys() & {
        "v.patch_embd.weight",
        "v.patch_norm.1.weight",
        "v.patch_norm.1.bias",
    }:
        weights[name] = dense(weights[name])[..., rows.swapped(weights[name].shape[-1], 1, 3, -1)]
