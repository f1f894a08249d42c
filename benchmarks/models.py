"""GGUF files of random valid blocks at real models' shapes."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from lazygguf.quant.samples import random_rows


class Shape(NamedTuple):
    architecture: str
    loader_type: str
    blocks: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    tokens: int


MODELS = {
    "gemma2-2b": Shape("gemma2", "lumina2", 26, 2304, 9216, 8, 4, 256, 256_000),
    "qwen3-4b": Shape("qwen3", "lumina2", 36, 2560, 9728, 32, 8, 128, 151_936),
    "t5-xxl": Shape("t5encoder", "chroma", 24, 4096, 10240, 64, 64, 64, 32_128),
    "umt5-xxl": Shape("t5encoder", "wan", 24, 4096, 10240, 64, 64, 64, 256_384),
}

# ComfyUI's arguments for Flux.1, but for its depth.
FLUX_DEV = dict(in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096)
FLUX_DEV |= dict(hidden_size=3072, mlp_ratio=4.0, num_heads=24, axes_dim=[16, 56, 56], theta=10000)
FLUX_DEV |= dict(patch_size=2, qkv_bias=True, guidance_embed=False, txt_ids_dims=[])

_IQ = {
    "attn_q": "IQ2_XS",
    "attn_k": "IQ3_S",
    "attn_v": "IQ4_XS",
    "ffn_gate": "IQ2_S",
    "ffn_up": "IQ2_XXS",
}


def _qtype(quant: str, part: str, block: int, blocks: int) -> Type:
    if quant == "IQ":
        return Type[_IQ.get(part, "Q6_K" if part == "token_embd" else "IQ3_XXS")]
    if quant != "Q4_K_M":
        return Type[quant]
    # As llama-quantize mixes it: more bits at both ends and in every third block.
    eighth = blocks // 8
    more = block < eighth or block >= 7 * blocks // 8 or (block - eighth) % 3 == 2
    return (
        Type.Q6_K
        if part == "token_embd" or (more and part in ("attn_v", "ffn_down"))
        else Type.Q4_K
    )


def tensor_shapes(s: Shape) -> Iterator[tuple[str, str, int, tuple[int, ...]]]:
    t5, q, kv = s.architecture == "t5encoder", s.heads * s.head_size, s.kv_heads * s.head_size
    root = "enc." if t5 else ""
    block: dict[str, tuple[int, ...]] = {
        "attn_q": (q, s.width),
        "attn_k": (kv, s.width),
        "attn_v": (kv, s.width),
        "attn_o" if t5 else "attn_output": (s.width, q),
        "ffn_gate": (s.mlp, s.width),
        "ffn_up": (s.mlp, s.width),
        "ffn_down": (s.width, s.mlp),
        "attn_norm": (s.width,),
        "ffn_norm": (s.width,),
    }
    if s.architecture == "gemma2":
        block |= {"post_attention_norm": (s.width,), "post_ffw_norm": (s.width,)}
    if s.architecture == "qwen3":
        block |= {"attn_q_norm": (s.head_size,), "attn_k_norm": (s.head_size,)}
    yield "", "token_embd", 0, (s.tokens, s.width)
    yield root, "output_norm", 0, (s.width,)
    for number in range(s.blocks):
        bias = (
            {"attn_rel_b": (32, s.heads)} if t5 and (number == 0 or s.loader_type == "wan") else {}
        )
        yield from (
            (f"{root}blk.{number}.", part, number, size) for part, size in (block | bias).items()
        )


def _add_vocabulary(writer: gguf.GGUFWriter, count: int, kind: str) -> None:
    words = (
        start + "".join(letters)
        for n in range(1, 5)
        for letters in itertools.product(string.ascii_lowercase, repeat=n)
        for start in ("", "\u2581")
    )
    fixed = [
        "<pad>",
        *(("</s>", "<s>") if kind == "t5" else ("<eos>", "<bos>")),
        "<unk>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "\u2581",
    ]
    types = [TokenType.CONTROL] * 3 + [TokenType.UNKNOWN] + [TokenType.BYTE] * 256
    writer.add_tokenizer_model(kind)
    writer.add_token_list([*fixed, *itertools.islice(words, count - len(fixed))])
    writer.add_token_scores([-float(rank) for rank in range(count)])
    writer.add_token_types(types + [TokenType.NORMAL] * (count - len(types)))
    writer.add_pad_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_unk_token_id(3)
    writer.add_add_space_prefix(False)
    writer.add_remove_extra_whitespaces(False)


def write_model(path: Path, shape: Shape, quant: str) -> Path:
    """Write a random model. `quant` is a type's name, Q4_K_M, or IQ for a mix of six IQ types."""
    writer = gguf.GGUFWriter(path, shape.architecture, use_temp_file=True)
    writer.add_block_count(shape.blocks)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_relative_attn_buckets_count(32)
    _add_vocabulary(writer, shape.tokens, "t5" if shape.architecture == "t5encoder" else "llama")
    for seed, (prefix, part, block, size) in enumerate(tensor_shapes(shape)):
        name = f"{prefix}{part}.weight"
        if len(size) == 1 or part == "attn_rel_b":
            writer.add_tensor(
                name, np.random.default_rng(seed).uniform(0.1, 0.5, size).astype(np.float32)
            )
        else:
            qtype = _qtype(quant, part, block, shape.blocks)
            writer.add_tensor(name, random_rows(qtype, size[0], size[1], seed), raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
