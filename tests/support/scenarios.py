"""What `edited.py` runs in a changed ComfyUI.

An outcome is our relative error against that ComfyUI's own dense weights, or our refusal's text.
"""

import asyncio
import contextlib
import copy
import functools
import importlib
import sys
import tempfile
from pathlib import Path

import comfy.model_management
import comfy.sd
import folder_paths
import nodes as comfy_nodes
import pytest
import torch

from lazygguf.comfyui.bulk.batches import run_together
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import NODE_CLASS_MAPPINGS, CLIPCacheGGUF, InspectGGUF, UnetLoaderGGUF

from .diffusion import (
    accept_small_models,
    forward,
    lora_for,
    prompt,
    sample,
    step,
    stock_model,
    weights_of,
)
from .encoders import IMAGE, greedy_without_a_cache, load
from .files import Model, densified, error
from .originals import seeded
from .shrunk import CASES, PROMPT, conditioning, fitted
from .skipping import encoder_use, with_last_layer, with_stock_twin, work_done
from .twins import Subject, patched


def run(scenario, root, arguments):
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for key in ("text_encoders", "diffusion_models"):
            folder_paths.add_model_folder_path(key, folder, is_default=True)
        monkeypatch = pytest.MonkeyPatch()
        accept_small_models(monkeypatch)
        return globals()[scenario](Path(folder), monkeypatch, *arguments)


def _outcome(ours, expected):
    try:
        found = ours()
    except GGUFError as refusal:
        return str(refusal)
    if found.shape != expected.shape:
        return float("inf")
    return error(found, expected)


def _encodes(ours, stock, last_layer):
    """The outcomes for short prompts, one with weights, a long one, and all in one batch."""
    if last_layer is not None:
        ours, stock = with_last_layer(ours, last_layer), with_last_layer(stock, last_layer)
    texts = [
        PROMPT,
        "a (red:1.4) fox lies on a blue stone",
        "a blue stone lies beside a red fox in the deep snow",
        " ".join([PROMPT] * 9),
    ]
    prompts = [fitted(ours.tokenize(text)) for text in texts]
    encodes = [lambda t=tokens: conditioning(ours, copy.deepcopy(t)) for tokens in prompts]
    expected = [conditioning(stock, copy.deepcopy(tokens)) for tokens in prompts]
    outcomes = list(map(_outcome, encodes, expected))
    batch = functools.cache(lambda: run_together(encodes))
    return outcomes + [_outcome(lambda n=n: batch()[n], each) for n, each in enumerate(expected)]


def encoding(folder, monkeypatch, name, last_layer=None):
    """Also what skipping would give without its proof, and how many proofs ran."""
    verdicts = importlib.import_module("lazygguf.comfyui.text_encoders.skipping.verdicts")
    proof = importlib.import_module("lazygguf.comfyui.text_encoders.skipping.proof")
    proofs, holds = [], proof._holds
    monkeypatch.setattr(proof, "_holds", lambda compare: proofs.append(1) or holds(compare))
    try:
        ours, stock = with_stock_twin(name, folder, monkeypatch)
    except GGUFError as refusal:
        return {"outcomes": [str(refusal)]}
    outcomes = _encodes(ours, stock, last_layer)
    with work_done() as work:
        conditioning(ours if last_layer is None else with_last_layer(ours, last_layer))
    monkeypatch.setattr(verdicts, "TESTED_SOURCE", verdicts.source_digest())
    unproved = [float("inf")]
    with contextlib.suppress(RuntimeError, AttributeError, TypeError):
        unproved = _encodes(ours, stock, last_layer)
    return {"outcomes": outcomes, "work": work, "proofs": len(proofs), "unproved": unproved}


def _start_machine(mode, monkeypatch):
    comfy.model_management.unload_all_models()
    return importlib.import_module("support.simulated.machine").Machine(mode, monkeypatch)


def _write_flux(folder):
    model = Model.of(weights_of("flux"), "flux").quantized()
    model.write(folder / "m.gguf")
    return Subject("flux", [None, stock_model(model.dense())])


def _load_flux():
    return UnetLoaderGGUF().load_unet("m.gguf")[0]


def _offloaded(patcher):
    patcher.partially_unload(torch.device("cpu"), 1 << 40)
    return patcher


def patching(folder, monkeypatch, mode=None):
    """A model without patches, with two LoRAs in turn, evicted, and with hooks."""
    flux = _write_flux(folder)
    first, second = (lora_for(weights_of("flux"), seed) for seed in (1, 2))

    def evicted(model, is_ours):
        model = patched(model, flux.lora(3))
        found = step(model, "flux")
        return forward(_offloaded(model), "flux") if is_ours else found

    uses = {
        "plain": lambda model, _: step(model, "flux"),
        "lora": lambda model, _: step(patched(model, first), "flux"),
        "another lora": lambda model, _: step(patched(model, second, strength=0.5), "flux"),
        "evicted": evicted,
        "hooks": lambda model, _: Subject.with_hooks(
            Subject("flux", [model, flux.both[1]]), 0, (1.0, -0.5)
        ),
        "plain again": lambda model, _: sample(model, "flux", [prompt("flux")]),
    }
    expected = {name: use(flux.both[1], False) for name, use in uses.items()}
    if mode:
        _start_machine(mode, monkeypatch)
    try:
        ours = _load_flux()
    except GGUFError as refusal:
        return {"outcomes": dict.fromkeys(uses, str(refusal))}
    outcomes = {
        name: _outcome(lambda use=use: use(ours, True), expected[name])
        for name, use in uses.items()
    }
    return {"outcomes": outcomes, "is_dynamic": ours.is_dynamic()}


def missing_weights(folder, monkeypatch):
    """A diffusion model that lacks a bias, and a whole encoder."""
    Model.of(weights_of("flux"), "flux").quantized().without("img_in.bias").write(folder / "m.gguf")
    CASES["t5-base"].install(folder, monkeypatch)
    loads = (lambda: step(_load_flux(), "flux"), lambda: conditioning(load("stable_audio")))
    return {"outcomes": [_outcome(each, torch.ones(1)) for each in loads]}


def editor(folder, monkeypatch, extras=()):
    """Every node's inputs, a report, and a model and an encoder at work."""
    for name in extras:
        path = Path(comfy_nodes.__file__).parent / "comfy_extras" / name
        assert asyncio.run(comfy_nodes.load_custom_node(str(path), module_parent="comfy_extras"))
    flux, t5 = _write_flux(folder), Subject.of_t5(folder, monkeypatch)
    inputs = {name: node.INPUT_TYPES() for name, node in NODE_CLASS_MAPPINGS.items()}
    NODE_CLASS_MAPPINGS["UnetLoaderGGUF"].IS_CHANGED("m.gguf")
    report = InspectGGUF().inspect("m.gguf")
    outcomes = [
        _outcome(t5.run, t5.run(1)),
        _outcome(lambda: sample(_load_flux(), "flux"), sample(flux.both[1], "flux")),
    ]
    shown = report["ui"] if isinstance(report, dict) else report.ui
    return {"outcomes": outcomes, "inputs": inputs, "report": shown["text"][0]}


def captioning(folder, monkeypatch):
    """What Generate Text gives, and the prompt that it has the model continue."""
    case = CASES["qwen2.5-vl"]
    case.install(folder, monkeypatch)
    clip, prompts = load(case.type), []
    tokenize = clip.tokenize

    def noting(*args, **options):
        tokens = tokenize(*args, **options)
        ids = [token for token, _ in tokens["qwen25_7b"][0] if isinstance(token, int)]
        prompts.append(clip.tokenizer.qwen25_7b.tokenizer.decode(ids))
        return fitted(tokens)

    clip.tokenize, clip.decode = noting, lambda ids: ids
    node = importlib.import_module("comfy_extras.nodes_textgen").TextGenerate
    sampling = {"sampling_mode": "off"}
    ids = node.execute(clip, "What?", 5, sampling, image=IMAGE, system_prompt="Be {brief}.").args[0]
    weights = densified(gguf_clip_loader(folder / "model.gguf"))
    text = prompts[0].replace("<|vision_start|>", "<|vision_start|><|image_pad|>")
    expected = greedy_without_a_cache(weights, text, [IMAGE])
    return {"ids": ids, "expected": expected, "prompt": prompts[0]}


def setting_a_larger_weight(folder, monkeypatch):
    """The shape of a layer's weight that a `set` patch has replaced, and its output's error."""
    _write_flux(folder)
    patcher, new = _load_flux().clone(), seeded("new", (512, 64))
    key = "diffusion_model.txt_in"
    patcher.add_patches({f"{key}.weight": ("set", (new,)), f"{key}.bias": ("set", (new[:, 0],))})
    comfy.model_management.load_models_gpu([patcher], force_full_load=True)
    layer, x = patcher.model.diffusion_model.txt_in, seeded("x", (3, 64))
    return {"shape": tuple(layer.weight.shape), "error": error(layer(x), x @ new.T + new[:, 0])}


def lasting_allocations(folder, monkeypatch):
    """The bytes that a step with two LoRAs leaves on the device, inside and outside the pauses."""
    flux = _write_flux(folder)
    _start_machine("dynamic", monkeypatch)
    state = sys.modules["support.simulated.device"].STATE
    prefetch = sys.modules["comfy.model_prefetch"]
    patcher = patched(_load_flux(), flux.lora(1), flux.lora(2))
    comfy.model_management.load_models_gpu([patcher])
    in_pauses = []

    @contextlib.contextmanager
    def pause_malloc_graph(sync=False):
        before = state.held
        yield
        in_pauses.append(state.held - before)

    monkeypatch.setattr(prefetch, "pause_malloc_graph", pause_malloc_graph)
    before, vbar = state.held, patcher.model.dynamic_vbars[patcher.load_device]
    forward(patcher, "flux")
    buffers = sum(each.size() for each in comfy.model_management.STREAM_AIMDO_CAST_BUFFERS.values())
    lasting = state.held - before - vbar.loaded_size() - buffers
    return {"lasting": lasting, "in_pauses": sum(in_pauses)}


def encoding_without_a_head(folder, monkeypatch):
    case = CASES["qwen3-vl-8b"]
    case.shrink_comfyui(monkeypatch)
    case.model().without(r"^output\.").quantized().write(folder / "model.gguf")
    expected = conditioning(load(case.type))
    _start_machine("dynamic", monkeypatch)
    return {"outcomes": [_outcome(lambda: conditioning(load(case.type)).cpu(), expected)]}


def cache_hits(folder, monkeypatch):
    """Whether each of four encodes, of two prompts in turn, was a hit."""
    CASES["t5-base"].install(folder, monkeypatch)
    (clip,), hits = CLIPCacheGGUF().cache(load("stable_audio")), []
    for text in ("a fox", "a red fox on a stone") * 2:
        with encoder_use() as used:
            conditioning(clip, fitted(clip.tokenize(text)))
        hits.append(not used)
    return {"hits": hits}
