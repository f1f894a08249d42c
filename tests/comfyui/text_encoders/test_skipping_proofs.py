"""On an untested source, each sound kind of skipping passes its proof, cheaply and once."""

import copy
import gc
import weakref

import comfy.model_management
import pytest

from lazygguf.comfyui.bulk.batches import run_together
from lazygguf.comfyui.text_encoders.skipping import stand_ins, verdicts
from lazygguf.container import read_gguf
from lazygguf.ops import GGMLOps
from support import marks
from support.encoders import IMAGE, load, parts
from support.holes import overwrite
from support.logs import warnings_in
from support.shrunk import CASES, PROMPT, fitted
from support.skipping import (
    SKIPPING_CASES,
    assert_same_conditioning,
    with_last_layer,
    with_lora,
    with_stock_twin,
    work_done,
)


def restart():
    verdicts.known.cache_clear()


@pytest.fixture(autouse=True)
def untested(monkeypatch, tmp_path):
    monkeypatch.setattr(verdicts, "TESTED_SOURCE", "")
    monkeypatch.setattr(verdicts, "path", lambda: tmp_path / "user/skipping.json")
    restart()
    yield
    restart()


@pytest.fixture
def t5(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    return lambda **options: load("stable_audio", **options)


def encoded(clip, **options):
    tokens = fitted(clip.tokenize(PROMPT, **options))
    return clip.encode_from_tokens(copy.deepcopy(tokens), return_dict=True)


@pytest.mark.parametrize("name", marks.everyday(SKIPPING_CASES, ["t5-base", "gemma2", "ovis"]))
def test_every_encoder_passes(name, encoders, monkeypatch, caplog):
    ours, stock = with_stock_twin(name, encoders, monkeypatch)
    caplog.clear()
    options = SKIPPING_CASES[name].tokenize
    for change in (with_lora, lambda clip: with_last_layer(clip, -2)):
        (found,) = run_together([lambda clip=change(ours): encoded(clip, **options)])  # noqa: B008
        assert_same_conditioning(found, encoded(change(stock), **options))
    assert verdicts.known() and all(verdicts.known().values()) and not warnings_in(caplog)


@pytest.mark.parametrize("matmul", ["exact", "int8"])
def test_a_proof_multiplies_by_no_weight(matmul, t5, monkeypatch):
    clip, layers, run = with_last_layer(t5(matmul=matmul), 0), [], GGMLOps.Linear.run
    monkeypatch.setattr(GGMLOps.Linear, "run", lambda *a: layers.append(a[0]) or run(*a))
    encoded(clip)
    assert list(verdicts.known().values()) == [True, True] and len(layers) == len(set(layers)) == 6


def test_a_file_that_gives_only_zeros_is_not_held_against_comfyui(t5, encoders, caplog):
    table = read_gguf(encoders / "model.gguf").tensors["token_embd.weight"]
    overwrite(encoders / "model.gguf", table.offset, bytes(table.nbytes))
    with work_done() as work:
        encoded(t5())
    assert work["positions"] >= 128 and not verdicts.known()
    assert "ComfyUI has changed" not in caplog.text


def test_each_layer_setting_has_its_own_verdict(t5):
    clip, counts = t5(), []
    for layer in (None, None, 0, -2, 0):
        encoded(with_last_layer(clip, layer))
        counts.append(len(verdicts.known()))
    assert counts == [1, 1, 3, 5, 5]


def test_each_range_of_lengths_has_its_own_verdict(t5):
    clip = t5()
    for length in (100, 128, 129, 192, 70):
        clip.set_tokenizer_option("t5base_min_length", length)
        encoded(clip)
    assert [key.split(" at ")[1] for key in verdicts.known()] == [
        "128 tokens on cpu",
        "192 tokens on cpu",
    ]


def stand_ins_used(clip, monkeypatch):
    """For how many Linears an encode's proofs, which must pass, call a stand-in."""
    numbers, mixed = set(), stand_ins._mixed
    monkeypatch.setattr(stand_ins, "_mixed", lambda *args: numbers.add(args[1]) or mixed(*args))
    encoded(clip)
    assert all(verdicts.known().values())
    return len(numbers)


@marks.matrix
@pytest.mark.parametrize(("name", "linears"), [("t5-xxl-old", 2 * 6), ("klein", 7)])
def test_of_layers_that_are_alike_a_proof_runs_one(name, linears, encoders, monkeypatch):
    """T5's first layer is unlike its other 23, since it makes the bias."""
    ours, _ = with_stock_twin(name, encoders, monkeypatch)
    assert stand_ins_used(ours, monkeypatch) == linears


@marks.matrix
def test_layers_that_know_their_numbers_all_run_and_pass(encoders, monkeypatch):
    ours, _ = with_stock_twin("t5-xxl-old", encoders, monkeypatch)
    for number, layer in enumerate(parts(ours).transformer.encoder.block):
        layer.number = number
    assert stand_ins_used(ours, monkeypatch) == 24 * 6


@marks.matrix
def test_gemma_4_passes_with_its_shared_keys_and_inputs_for_each_layer(encoders, monkeypatch):
    case = CASES["gemma4-e2b"]
    case.install(encoders, monkeypatch)
    clip = load(case.type)
    (found,) = run_together([lambda: encoded(clip)])
    assert_same_conditioning(found, encoded(clip))
    assert list(verdicts.known().values()) == [True]


@marks.matrix
def test_a_prompt_with_an_image_is_not_skipped_in(encoders, monkeypatch):
    ours, stock = with_stock_twin("hunyuan-image", encoders, monkeypatch)
    with work_done() as work:
        encoded(ours)
    assert work["layers"] == 2
    with work_done() as work:
        found = encoded(ours, images=[IMAGE])
    assert work["layers"] == 4
    assert_same_conditioning(found, encoded(stock, images=[IMAGE]))


@pytest.mark.parametrize("contents", [b"", b"[]", b'{"sources": 1}', b"\xff{", None], ids=repr)
def test_a_damaged_or_unwritable_file_of_verdicts_costs_only_a_proof(contents, t5, caplog):
    if contents is None:
        verdicts.path().parent.write_text("a file in the folder's place")
    else:
        verdicts.path().parent.mkdir()
        verdicts.path().write_bytes(contents)
    with work_done() as work:
        encoded(t5())
    assert work["positions"] < 20 and not warnings_in(caplog)
    restart()
    assert len(verdicts.known()) == (contents is not None)


@pytest.mark.parametrize("value", ["off", "0", "False "])
def test_the_switch(value, t5, monkeypatch):
    expected = encoded(with_last_layer(t5(), 0))
    monkeypatch.setenv("LAZYGGUF_SKIPPING", value)
    with work_done() as work:
        assert_same_conditioning(encoded(with_last_layer(t5(), 0)), expected)
    assert work == {"layers": 2, "positions": 128}


def test_a_proof_leaves_no_cycle_that_keeps_the_model(t5):
    clip = with_last_layer(t5(), 0)
    gc.disable()
    try:
        encoded(clip)
        comfy.model_management.unload_all_models()
        model = weakref.ref(clip.cond_stage_model.t5base.transformer.encoder)
        del clip
        assert len(verdicts.known()) == 2 and model() is None
    finally:
        gc.enable()
