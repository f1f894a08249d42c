"""`lazygguf.hf.from_gguf`, against transformers on the original weights and tokenizers."""

import copy
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers

from lazygguf.dequant import is_quantized
from lazygguf.errors import GGUFError
from lazygguf.hf import from_gguf
from lazygguf.quant.tensor import params_of
from support import marks
from support.files import Model, densified, error
from support.originals import FIXTURES, body_of, original_model
from support.pipelines import PROMPTS, flux_pipeline, picture
from support.records import RUNS
from support.sources import hugging_face_folder, smollm2, t5_base
from support.vocabularies import random_texts


@torch.no_grad()
def states(model, inputs):
    """Those of the prompts' tokens. What a decoder gives for padding on the left is undefined."""
    return model(**inputs).last_hidden_state[inputs["attention_mask"].bool()].float()


def batch(tokenizer):
    if tokenizer.pad_token is None:  # Some fixtures name no special token at all.
        tokenizer.pad_token_id = 0
    return tokenizer(PROMPTS, padding=True, return_tensors="pt")


@pytest.fixture
def t5(tmp_path):
    """The path of a quantized T5, and its dense twin in transformers."""
    path = Model.fixture("t5").quantized().write(tmp_path / "t5.gguf")
    model, _ = from_gguf(path)
    twin = transformers.T5EncoderModel(model.config).eval().requires_grad_(False)
    twin.load_state_dict(densified(model.state_dict()))
    return path, twin


@pytest.mark.parametrize("name", RUNS)
def test_each_family_in_a_padded_batch(name, tmp_path):
    model, tokenizer = from_gguf(FIXTURES / f"{name}.gguf")
    assert isinstance(model, transformers.PreTrainedModel) and not model.training
    assert all(is_quantized(w) == (w.ndim == 2) and not w.requires_grad for w in model.parameters())
    inputs = batch(tokenizer)
    assert not inputs["attention_mask"].all()
    expected = states(body_of(original_model(name, tmp_path)), inputs)
    assert error(states(model, inputs), expected) < 1e-5


def assert_same_ids(ours, original, more=()):
    texts = random_texts(more=more)
    found, expected = ours(texts)["input_ids"], original(texts)["input_ids"]
    assert [text for text, a, b in zip(texts, found, expected, strict=True) if a != b] == []
    decoded = [each.batch_decode(expected, skip_special_tokens=True) for each in (ours, original)]
    assert decoded[0] == decoded[1]


TOKENIZERS = {
    "t5": ("T5Tokenizer", {"extra_ids": 0}),
    "umt5": ("T5Tokenizer", {"extra_ids": 0}),
    "pile-t5": ("LlamaTokenizer", {"add_bos_token": True}),
    "gemma2": ("GemmaTokenizer", {"add_bos_token": True}),
    "llama": ("PreTrainedTokenizerFast", {}),
    "qwen3": ("Qwen2Tokenizer", {}),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_tokenizer_of_each_kind(name, tmp_path):
    class_name, options = TOKENIZERS[name]
    folder = hugging_face_folder(name, tmp_path / name)
    original = getattr(transformers, class_name).from_pretrained(folder, **options)
    _, ours = from_gguf(FIXTURES / f"{name}.gguf")
    assert_same_ids(ours, original, more=original.all_special_tokens)
    ours.save_pretrained(tmp_path / "saved")
    assert_same_ids(transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), ours)


def test_a_files_chat_template_is_not_run(tmp_path):
    model = Model.fixture("qwen3")
    model.metadata["tokenizer.chat_template"] = "{{ 6 * 7 }}"
    _, tokenizer = from_gguf(model.write(tmp_path / "m.gguf"))
    with pytest.raises(ValueError, match="chat_template"):
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dtype_at_load_and_after(dtype, t5):
    path, twin = t5
    (loaded, tokenizer), cast = from_gguf(path, dtype=dtype), from_gguf(path)[0].to(dtype)
    inputs = batch(tokenizer)
    expected = states(twin, inputs)
    limit = 2 * error(states(copy.deepcopy(twin).to(dtype), inputs), expected)
    for model in (loaded, cast):
        assert model.dtype == model(**inputs)[0].dtype == dtype
        assert is_quantized(model.shared.weight) and error(states(model, inputs), expected) < limit
    output_layer = loaded.encoder.block[0].layer[1].DenseReluDense.wo
    assert output_layer.weight.dtype == (torch.float32 if dtype == torch.float16 else dtype)


def test_the_options_are_checked_and_matmul_reaches_the_layers(t5):
    model, _ = from_gguf(t5[0], matmul="int8")
    assert params_of(model.encoder.block[0].layer[0].SelfAttention.q.weight).matmul == "int8"
    for options in ({"dtype": "bfloat16"}, {"matmul": "fast"}):
        with pytest.raises(ValueError, match="Choose"):
            from_gguf(t5[0], **options)
    with pytest.raises(GGUFError, match="GPT-OSS"):
        from_gguf(FIXTURES / "gpt-oss.gguf")


def test_frozen_in_a_training_loop(t5):
    """What is trained lies before the encoder and after it, so gradients pass through."""
    path, twin = t5
    model, tokenizer = from_gguf(path)
    ids, trained = batch(tokenizer)["input_ids"], []
    for encoder in (model, twin):
        torch.manual_seed(0)
        offset, head = torch.nn.Parameter(torch.zeros(32)), torch.nn.Linear(32, 1)
        optimizer = torch.optim.SGD([offset, *head.parameters()], 0.1)
        for _ in range(3):
            embedded = encoder.get_input_embeddings()(ids) + offset
            optimizer.zero_grad()
            head(encoder(inputs_embeds=embedded)[0]).square().mean().backward()
            optimizer.step()
        trained.append(offset.detach())
    assert error(*trained) < 1e-4
    model.encoder.final_layer_norm.weight.mul_(2)  # It is not in the read-only map.
    with pytest.raises(RuntimeError, match="packed GGUF weight, which cannot be trained"):
        model.requires_grad_(True)(ids)


def test_a_copy_and_what_save_pretrained_writes(t5, tmp_path):
    path, twin = t5
    model, tokenizer = from_gguf(path)
    model.save_pretrained(tmp_path / "saved")
    saved, inputs = (
        transformers.T5EncoderModel.from_pretrained(tmp_path / "saved"),
        batch(tokenizer),
    )
    for other in (copy.deepcopy(model), saved):
        assert error(states(other, inputs), states(twin, inputs)) < 1e-5


def test_a_flux_pipeline_makes_the_picture_of_the_dense_twin(t5, tmp_path):
    path, twin = t5
    model, tokenizer = from_gguf(path)
    dense = flux_pipeline(twin, tokenizer)
    dense.save_pretrained(tmp_path / "flux")
    ours = diffusers.FluxPipeline.from_pretrained(
        tmp_path / "flux", text_encoder_2=model, tokenizer_2=tokenizer
    )
    expected = picture(dense)
    assert error(picture(ours.to("cpu")), expected) < 1e-5 and is_quantized(model.shared.weight)
    twin.encoder.final_layer_norm.weight.neg_()
    assert error(picture(dense), expected) > 1e-3


REAL = {"t5-base": t5_base, "smollm2": smollm2}
MEMORY = """
import sys, psutil
from lazygguf.container import read_gguf
from lazygguf.hf import from_gguf, tokenizer

def private():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared

small, path, what = sys.argv[1:]
from_gguf(small)  # A model of the same family, which imports its code.
before = private()
kept = from_gguf(path) if what == "both" else tokenizer.transformers_tokenizer(read_gguf(path))
print(private() - before)
"""


@marks.full_size
@pytest.mark.parametrize("name", REAL)
def test_real_weights(name, command, tmp_path):
    folder, path = REAL[name](), tmp_path / "model.gguf"
    assert command("quantize", folder, "-o", path, "--type", "F32")[0] == 0
    model, tokenizer = from_gguf(path)
    original = type(model).from_pretrained(folder, dtype=torch.float32)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    # transformers 5's GPT2Tokenizer drops the rule for digits that SmolLM2's tokenizer.json has.
    published = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    assert_same_ids(
        tokenizer, published if name == "smollm2" else theirs, theirs.all_special_tokens[:6]
    )
    for options in (
        {"padding": True},
        {"padding": "max_length", "max_length": 8, "truncation": True},
    ):
        inputs, wanted = (
            each(PROMPTS, return_tensors="pt", **options) for each in (tokenizer, theirs)
        )
        assert inputs.keys() == wanted.keys() and all(
            torch.equal(inputs[k], wanted[k]) for k in inputs
        )
        with torch.no_grad():
            assert error(model(**inputs)[0], original(**wanted)[0]) < 1e-4
    if sys.platform == "linux":
        small = FIXTURES / ("t5-v1.0.gguf" if name == "t5-base" else "llama.gguf")
        both, alone = (
            int(
                subprocess.check_output(
                    [sys.executable, "-c", MEMORY, small, path, what], cwd=tmp_path
                )
            )
            for what in ("both", "tokenizer")
        )
        assert both - alone <= path.stat().st_size / 10
