"""No conditioning and no latent comes from a damaged file without a message that names it."""

import pytest
from gguf import GGMLQuantizationType as Type

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.nodes import UnetLoaderGGUF
from support.diffusion import sample, weights_of
from support.encoders import load
from support.files import Model
from support.holes import overwrite, put_nan, zero_tail
from support.shrunk import CASES, conditioning, fitted

DAMAGED = r"model\.gguf: the file is damaged or unfinished"


@pytest.mark.parametrize(
    ("name", "tensor", "block_bytes"),
    [
        ("t5-base", "enc.blk.1.ffn_up.weight", 34),
        ("t5-base", "enc.output_norm.weight", 2),
        ("llama", "blk.0.attn_k.weight", 34),
        ("gemma2", "blk.0.attn_norm.weight", 2),
        ("gpt-oss", "blk.3.ffn_up_exps.weight", 34),
    ],
)
def test_nan_in_an_encoder(name, tensor, block_bytes, encoders, monkeypatch):
    path = put_nan(CASES[name].install(encoders, monkeypatch), tensor, block_bytes)
    if block_bytes == 2:
        overwrite(path, read_gguf(path).tensors[tensor].offset, b"\xff" * 4)
    tokens = {"gpt_oss": [[(n, 1.0) for n in range(110)]]} if name == "gpt-oss" else None
    with pytest.raises(GGUFError, match=f"{DAMAGED}: {tensor}"):
        conditioning(load(CASES[name].type), tokens)


@pytest.mark.parametrize("method", ["encode_from_tokens", "encode_from_tokens_scheduled"])
def test_an_output_that_is_not_finite_names_the_files(method, encoders, monkeypatch):
    """The rows of a table are too many to check beforehand."""
    path = CASES["qwen2.5-vl"].install(encoders, monkeypatch)
    for row in range(128):
        put_nan(path, "token_embd.weight", block=row)
    clip = load("qwen_image").clone()
    with pytest.raises(GGUFError, match=r"model\.gguf: .*mmproj\.gguf.* NaN or infinite"):
        getattr(clip, method)(fitted(clip.tokenize("a cat")))


def with_hole(path):
    return overwrite(path, path.stat().st_size // 3, bytes(4 << 20))


@pytest.mark.parametrize(
    ("name", "qtype", "damage"),
    [
        ("flux", Type.Q8_0, lambda path: zero_tail(path, 0.05)),
        ("flux", Type.F32, with_hole),
        ("flux", Type.F16, with_hole),
        ("flux", Type.Q8_0, lambda path: put_nan(path, "single_blocks.0.linear2.weight")),
        ("flux", Type.F16, lambda path: put_nan(path, "single_blocks.0.linear2.weight")),
        ("sdxl", Type.F16, lambda path: put_nan(path, "middle_block.0.in_layers.2.weight")),
        (
            "sdxl",
            Type.F32,
            lambda path: overwrite(
                path, read_gguf(path).tensors["label_emb.0.0.weight"].offset + 4000, b"\xff" * 4
            ),
        ),
    ],
)
def test_a_diffusion_model(name, qtype, damage, unets):
    model = Model.of(weights_of(name), name)
    if qtype == Type.F16:
        model.tensors = {key: tensor.astype("f2") for key, tensor in model.tensors.items()}
    damage(model.quantized(qtype).write(unets / "model.gguf"))
    with pytest.raises(GGUFError, match=DAMAGED):
        sample(UnetLoaderGGUF().load_unet("model.gguf")[0], name)
