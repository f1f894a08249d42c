"""Padding and layers that ComfyUI throws away are not computed, and the result is stock's."""

import copy
import functools

import comfy.sd1_clip
import pytest

from lazygguf.errors import GGUFError
from support import marks
from support.encoders import IMAGE, load_for_flux, parts, through_the_model
from support.files import error
from support.originals import seeded
from support.shrunk import PROMPT, comfy_encoder, fitted, generated
from support.skipping import (
    SKIPPING_CASES,
    assert_same_conditioning,
    with_last_layer,
    with_lora,
    with_stock_twin,
    work_done,
)


@pytest.fixture
def twins(encoders, monkeypatch):
    return lambda name: with_stock_twin(name, encoders, monkeypatch)


def encoded(clip, tokens):
    return clip.encode_from_tokens(copy.deepcopy(tokens), return_dict=True)


def tokens_of(clip, text=PROMPT, **options):
    return fitted(clip.tokenize(text, **options))


def rows_of(tokens):
    """Those of the one language model. HiDream and others have tokens for absent encoders too."""
    name = next(key for key in ("llama", "qwen25_7b", "umt5base", *tokens) if key in tokens)
    return tokens[name]


def with_embedding(clip, tokens):
    """As the tokenizer gives `embedding:name`: vectors in place of ids."""
    tokens, wrapper = copy.deepcopy(tokens), parts(clip)
    row, width = rows_of(tokens)[0], wrapper.transformer.get_input_embeddings().weight.shape[1]
    last = max(at for at, (token, _) in enumerate(row) if token != wrapper.special_tokens["pad"])
    row[last - 2 : last] = [(vector, 1.0) for vector in seeded("embedding", (2, width))]
    return tokens


@pytest.mark.parametrize(
    "name", marks.everyday(SKIPPING_CASES, ["t5-base", "gemma2", "qwen3-4b", "qwen3.5", "ovis"])
)
def test_equals_stock(name, twins):
    ours, stock = twins(name)
    tokenized = functools.partial(tokens_of, ours, **SKIPPING_CASES[name].tokenize)
    plain = tokenized(PROMPT)
    prompts = {
        "plain": plain,
        "weights": tokenized("a (red:1.4) fox on a (blue stone:0.6)"),
        "embedding": with_embedding(ours, plain),
        "empty": tokenized(""),
        "longer than the padding": tokenized("a fox " * (len(rows_of(plain)[0]) // 2 + 5)),
    }
    for what, tokens in prompts.items():
        expected = encoded(stock, tokens)
        if what == "weights" and expected["cond"].isnan().any():
            # ComfyUI 0.8 masks every position of the empty prompt that it weighs Qwen's against.
            with pytest.raises(GGUFError, match="NaN"):
                encoded(ours, tokens)
        else:
            assert_same_conditioning(encoded(ours, tokens), expected, what)

    changes = {"LoRA": with_lora}
    for layer in (-1, -2, 0):
        changes[f"layer {layer}"] = functools.partial(with_last_layer, layer=layer)
    for what, change in changes.items():
        changed = change(ours)
        assert_same_conditioning(encoded(changed, plain), encoded(change(stock), plain), what)
        assert what != "LoRA" or changed.patcher.patches


@pytest.mark.parametrize(
    ("name", "layers", "padded_to"),
    [
        pytest.param("umt5-xxl", 24, 512, marks=marks.matrix),
        ("t5-xxl-old", 24, 512),
        ("t5-base", 2, 128),
        pytest.param("pile-t5", 24, 256, marks=marks.matrix),
        ("ovis", 2, 284),
        ("ltx-2", 48, 1024),
        pytest.param("ltx-2.5", 48, 1024, marks=marks.matrix),
    ],
)
def test_padding_is_skipped(name, layers, padded_to, twins):
    ours, _ = twins(name)
    tokens, wrapper = tokens_of(ours), parts(ours)
    ids = [token for token, _ in rows_of(tokens)[0]]
    attended = comfy.sd1_clip.SDClipModel.process_tokens(wrapper, [ids], "cpu")[2][0]
    with work_done() as work:
        encoded(ours, tokens)
    assert len(ids) == padded_to and attended < padded_to / 2
    assert work == {"layers": layers, "positions": attended}


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        pytest.param("klein", 27, marks=marks.matrix),
        ("qwen3-4b", 2),
        ("gemma2", 2),
        ("qwen3.5", 3),
        ("hunyuan-image", 2),
    ],
)
def test_unread_layers_are_skipped_and_padding_that_is_read_is_not(name, layers, twins):
    ours, _ = twins(name)
    tokens = tokens_of(ours)
    with work_done() as work:
        encoded(ours, tokens)
    assert work == {"layers": layers, "positions": len(rows_of(tokens)[0])}


@marks.matrix
def test_fluxs_t5_skips_nothing(encoders, monkeypatch):
    clip = load_for_flux(encoders, monkeypatch)
    with work_done() as work:
        clip.cond_stage_model.t5xxl.encode_token_weights(tokens_of(clip)["t5xxl"])
    assert work == {"layers": 24, "positions": 256}


def test_any_list_of_layers(twins):
    """Other packs set these."""
    clip_models = [parts(clip) for clip in twins("klein")]
    for layers in ([0], [1], [2, 5], [35], [3, 36], [3, -1]):
        for normed in (False, True):
            for clip_model in clip_models:
                clip_model.layer, clip_model.layer_norm_hidden_state = layers, normed
            ours, stock = (clip_model([[5, 6, 7]])[0] for clip_model in clip_models)
            assert ours.shape == stock.shape and error(ours, stock) < 1e-5, (layers, normed)


def test_the_whole_model_is_there_after_an_encode(twins):
    comfy_encoder("llama.BaseGenerate")
    ours, stock = twins("gemma2")
    keys = list(ours.cond_stage_model.state_dict())
    encoded(ours, tokens_of(ours))
    assert list(ours.cond_stage_model.state_dict()) == keys
    assert generated(ours) == generated(stock)
    assert error(*(through_the_model(clip, [2, 9, 20]) for clip in (ours, stock))) < 1e-5


def test_the_whole_model_is_there_after_a_cancelled_encode(twins, monkeypatch):
    ours, stock = twins("gemma2")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts(ours).transformer.model.layers[1], "forward", interrupt)
        encoded(ours, tokens_of(ours))
    assert error(*(through_the_model(clip, [2, 9, 20]) for clip in (ours, stock))) < 1e-5


def interrupt(*args, **options):
    raise KeyboardInterrupt


def test_a_deep_copy_runs_its_own_model(twins):
    ours, stock = twins("t5-base")
    tokens, duplicate = tokens_of(ours), copy.deepcopy(ours.cond_stage_model)
    parts(ours).transformer.encoder.final_layer_norm.weight.data.zero_()
    with work_done() as work:
        found = duplicate.encode_token_weights(tokens)[0]
    assert error(found, encoded(stock, tokens)["cond"]) < 1e-5 and work["positions"] < 50


@pytest.mark.parametrize("name", ["t5-base", "gemma2"])
@pytest.mark.parametrize("means", ["hook", "wrapper", "stack"])
def test_nothing_is_skipped_where_another_pack_may_read_it(name, means, twins, monkeypatch):
    ours, _ = twins(name)
    stack = next(m for m in parts(ours).modules() if hasattr(m, "layers") or hasattr(m, "block"))
    layers = stack.layers if name == "gemma2" else stack.block
    if means == "hook":
        layers[-1].register_forward_hook(lambda *_: None)
    else:
        owner = comfy.sd1_clip.SDClipModel if means == "wrapper" else type(stack)
        forward = owner.forward
        wrapped = functools.wraps(forward)(lambda *args, **options: forward(*args, **options))
        monkeypatch.setattr(owner, "forward", wrapped)
    tokens = tokens_of(ours)
    with work_done() as work:
        encoded(ours, tokens)
    assert work == {"layers": len(layers), "positions": len(rows_of(tokens)[0])}


@marks.matrix
def test_ltx_with_a_pad_token_in_the_prompt(twins):
    """All after it is masked, and so the positions that ComfyUI keeps are masked ones."""
    ours, stock = twins("ltx-2")
    tokens = tokens_of(ours)
    rows_of(tokens)[0][-4] = (0, 1.0)
    assert_same_conditioning(encoded(ours, tokens), encoded(stock, tokens))


@marks.matrix
def test_ltx_with_an_image(twins):
    ours, stock = twins("ltx-2")
    tokens = tokens_of(ours)
    rows_of(tokens)[0][-4] = ({"type": "image", "data": IMAGE}, 1.0)
    assert_same_conditioning(encoded(ours, tokens), encoded(stock, tokens))


@pytest.mark.parametrize("is_masked", marks.everyday([False, True], [False]))
def test_ltx_if_comfyui_kept_the_padding(is_masked, twins, monkeypatch):
    ours, stock = twins("ltx-2")

    def keeping(self, tokens):
        out, pooled, extra = self.gemma3_12b.encode_token_weights(tokens["gemma3_12b"])
        return out * extra["attention_mask"][..., None] if is_masked else out, pooled, extra

    monkeypatch.setattr(comfy_encoder("lt.LTXAVTEModel"), "encode_token_weights", keeping)
    tokens = tokens_of(ours)
    assert_same_conditioning(encoded(ours, tokens), encoded(stock, tokens))
