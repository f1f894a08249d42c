"""The error that `compare` gives for a model is that of the conditioning which ComfyUI gives it."""

from dataclasses import replace

import pytest
import torch

from lazygguf.families import FAMILIES
from lazygguf.quantize.conditioning import conditioning_error
from lazygguf.quantize.model import Weight
from lazygguf.quantize.sources import open_model
from lazygguf.vocab.write import tokenizer_metadata
from support import marks
from support.files import Model
from support.originals import seeded
from support.shrunk import TOKENIZERS, comfy_encoder, override

PROMPT = "A red fox asleep on a mossy stone"
READINGS = {reading.model: reading for family in FAMILIES for reading in family.readings}
SIZES = dict(hidden_size=32, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2)

# The fixture, and ComfyUI's tokenizer, the factory of its encoder and that one's config.
QWEN = {
    "Z-Image": ("qwen3", "z_image.ZImageTokenizer", "z_image.te", "Qwen3_4BConfig"),
    "Flux.2 Klein": ("qwen3", "flux.KleinTokenizer", "flux.klein_te", "Qwen3_4BConfig"),
    "OmniGen2": ("qwen2", "omnigen2.Omnigen2Tokenizer", "omnigen2.te", "Qwen25_3BConfig"),
    "Qwen-Image": (
        "qwen2",
        "qwen_image.QwenImageTokenizer",
        "qwen_image.te",
        "Qwen25_7BVLI_Config",
    ),
}


def with_noise(model):
    noisy = {
        key: Weight.of(weight.values() * (1 + seeded(key, weight.shape) / 10))
        for key, weight in model.weights.items()
    }
    return replace(model, weights=noisy)


def assert_as_comfyui(model, reading, encoder, tokenizer):
    tokens, states = tokenizer.tokenize_with_weights(PROMPT), []
    for each in (model, with_noise(model)):
        encoder.load_sd({key: weight.values() for key, weight in each.weights.items()})
        states.append(encoder.encode_token_weights(tokens)[0].reshape(-1, 32))
    x, y = states
    scales = 1 if reading.layers == (-1,) else x.norm(dim=1, keepdim=True)
    expected = ((y - x) / scales).norm() / (x / scales).norm()
    found = conditioning_error(model, with_noise(model), [PROMPT], reading=reading).error
    assert found == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("name", marks.everyday(QWEN, []))
def test_qwen(name, monkeypatch, tmp_path):
    fixture, tokenizer, factory, config = QWEN[name]
    rows, head = 151_936, 16 if fixture == "qwen3" else 8
    grown = Model.fixture(fixture).with_blocks(28).set(block_count=28)
    grown = grown.resized({"token_embd": lambda shape: (rows, 32)})
    model = open_model(grown.write(tmp_path / "m.gguf"))
    own = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer.")}
    model = replace(model, metadata=own | tokenizer_metadata(TOKENIZERS / "qwen25_tokenizer", rows))
    fields = SIZES | dict(num_hidden_layers=28, vocab_size=rows, head_dim=head, rope_dims=None)
    override(monkeypatch, comfy_encoder(f"llama.{config}"), fields)
    tower = dict(hidden_size=16, intermediate_size=16, num_heads=2, num_layers=1)
    override(monkeypatch, comfy_encoder("qwen_vl.Qwen2VLVisionTransformer"), tower)
    encoder = comfy_encoder(factory)()(dtype=torch.float32)
    assert_as_comfyui(model, READINGS[name], encoder, comfy_encoder(tokenizer)())


@pytest.mark.parametrize(
    ("name", "template", "layers"),
    [
        ("Krea 2", "krea2.KREA2_TEMPLATE", "krea2.KREA2_TAP_LAYERS"),
        ("Ideogram 4", None, "ideogram4.IDEOGRAM4_TAP_LAYERS"),
    ],
)
def test_qwen3_vl_has_comfyuis_layers_and_template(name, template, layers):
    assert list(READINGS[name].layers) == comfy_encoder(layers)
    assert template is None or READINGS[name].template == comfy_encoder(template)


def test_flux_pads_t5_as_comfyui_does():
    ((*tokens,),) = comfy_encoder("flux.T5XXLTokenizer")().tokenize_with_weights(PROMPT)
    reading = READINGS["Flux.1"]
    assert (len(tokens), tokens[-1][0]) == (reading.padded_to, reading.pad_token)
