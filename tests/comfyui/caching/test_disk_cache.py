"""CLIP Disk Cache: a hit is the encoder's own result, and whatever could change that is a miss."""

import copy
import functools
import os
import shutil
import time

import comfy.hooks
import comfy.model_management
import comfy.sd
import comfy.text_encoders.t5
import comfyui_version
import folder_paths
import pytest
import torch
from comfy_extras import nodes_hooks, nodes_model_merging
from safetensors.torch import save_file

from lazygguf.comfyui.caching import keys
from lazygguf.comfyui.source_digest import SourceWasUpdated, digest_of_sources
from lazygguf.comfyui.text_encoders.clip_loader import load_clip
from lazygguf.errors import GGUFError
from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import CLIPCacheGGUF, CLIPLoaderGGUF
from support import marks
from support.diffusion import lora_for
from support.encoders import IMAGE, load, load_for_flux, parts
from support.files import Model, densified
from support.logs import warnings_in
from support.originals import seeded
from support.shrunk import CASES, PROMPT, fitted, stock_clip
from support.skipping import SKIPPING_CASES, encoder_use, with_last_layer, with_stock_twin
from support.versions import comfyui_lacks


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """As `lazygguf_cache:` in extra_model_paths.yaml."""
    path = tmp_path / "cache"
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "lazygguf_cache", ([str(path)], set()))
    return path


@pytest.fixture
def t5(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    return load("stable_audio")


def with_cache(clip, *size):
    return CLIPCacheGGUF().cache(clip, *size)[0]


def tokens_of(clip, text=PROMPT, **options):
    return fitted(clip.tokenize(text, **options))


def attempt(clip, tokens=None, **options):
    """The conditioning through the cache, and whether it was a hit."""
    tokens = copy.deepcopy(tokens or tokens_of(clip))
    with encoder_use() as used:
        conditioning = with_cache(clip).encode_from_tokens_scheduled(tokens, **options)
    return conditioning, not used


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    elif torch.is_tensor(expected):
        assert (found.dtype, found.device) == (expected.dtype, expected.device)
        assert torch.equal(found, expected)
    else:
        assert found == expected


def assert_miss_then_hit(clip, tokens=None, **options):
    tokens = tokens or tokens_of(clip)
    expected = clip.encode_from_tokens_scheduled(copy.deepcopy(tokens), **options)
    for should_hit in (False, True):
        found, was_hit = attempt(clip, tokens, **options)
        assert was_hit == should_hit
        assert_identical(found, expected)


def lora_of(clip, seed=0):
    return lora_for(densified(clip.cond_stage_model.state_dict()), seed, "text_encoders.")


def with_lora(clip, strength=1.0, seed=0):
    return comfy.sd.load_lora_for_models(None, clip, lora_of(clip, seed), 0, strength)[1]


def with_hooks(clip, strengths=(1.0, 0.5), seed=0, scheduled=True, strength=1.0):
    hooks, keyframes = (
        comfy.hooks.create_hook_lora(lora_of(clip, seed), 1, strength),
        comfy.hooks.HookKeyframeGroup(),
    )
    for number, each in enumerate(strengths):
        keyframes.add(comfy.hooks.HookKeyframe(each, number / len(strengths)))
    hooks.set_keyframes_on_hooks(keyframes)
    return nodes_hooks.SetClipHooks().apply_hooks(clip, scheduled, True, hooks)[0]


@pytest.mark.parametrize(
    "name", marks.everyday(SKIPPING_CASES, ["t5-base", "gemma2", "qwen2.5-vl"])
)
def test_a_hit_is_identical_also_after_a_new_load(name, encoders, monkeypatch, caplog):
    ours, _ = with_stock_twin(name, encoders, monkeypatch)
    tokens = tokens_of(ours, **SKIPPING_CASES[name].tokenize)
    caplog.clear()
    first, was_hit = attempt(ours, tokens)
    assert not was_hit and attempt(ours, tokens)[1] and warnings_in(caplog) == []
    again, _ = with_stock_twin(name, encoders, monkeypatch)
    found, was_hit = attempt(again, tokens)
    assert was_hit
    assert_identical(found, first)


def test_each_way_to_call_the_encoder(t5):
    cached, tokens = with_cache(t5), tokens_of(t5)
    calls = [(), (True,), ("unprojected",), (True, True)]
    for should_hit in (False, True):
        for arguments in calls:
            expected = t5.encode_from_tokens(tokens, *arguments)
            with encoder_use() as used:
                assert_identical(cached.encode_from_tokens(tokens, *arguments), expected)
            assert (not used) == should_hit
    ((_, extra),), was_hit = attempt(t5, add_dict={"guidance": 3.5})
    assert was_hit and extra["guidance"] == 3.5
    assert "guidance" not in attempt(t5)[0][0][1]


def test_nodes_after_it_keep_the_cache_and_those_before_it_have_none(t5, folder):
    t5.encode_from_tokens(tokens_of(t5))
    cached = with_cache(t5)
    t5.encode_from_tokens(tokens_of(t5))
    assert not folder.exists()
    with_lora(cached).encode_from_tokens_scheduled(tokens_of(t5))
    assert attempt(with_lora(t5))[1] and not attempt(t5)[1]


def test_each_change_to_the_clip_is_a_miss(t5):
    changes = [
        lambda clip: clip,
        with_lora,
        functools.partial(with_lora, strength=0.999),
        functools.partial(with_lora, seed=1),
        lambda clip: with_lora(with_lora(clip), seed=1),
        functools.partial(with_last_layer, layer=-2),
        functools.partial(with_last_layer, layer=-1),
        with_hooks,
        functools.partial(with_hooks, strengths=(1.0, 0.4)),
        functools.partial(with_hooks, strengths=(1.0, 1.0, 0.5)),
        functools.partial(with_hooks, seed=1),
        functools.partial(with_hooks, strength=0.5),
        functools.partial(with_hooks, scheduled=False),
        functools.partial(with_hooks, scheduled=False, seed=1),
    ]
    for change in changes:
        assert_miss_then_hit(change(t5))
    assert all(attempt(change(t5))[1] for change in changes)
    assert_miss_then_hit(with_hooks(t5), add_dict={"start_percent": 0.7, "strength": 2})


def test_each_change_to_the_tokens_is_a_miss(t5):
    def with_embedding(seed):
        tokens = tokens_of(t5)
        tokens["t5base"][0][1] = (seeded(seed, (32,)), 1.0)
        return tokens

    texts = ["a red fox", "a red cat", "a (red:1.2) fox", "a (red:1.21) fox", ""]
    for tokens in (*(tokens_of(t5, text) for text in texts), *map(with_embedding, "ab")):
        assert_miss_then_hit(t5, tokens)


def test_a_setting_that_another_pack_changes_is_a_miss(t5):
    attempt(t5)
    parts(t5).zero_out_masked = False
    assert_miss_then_hit(t5)
    parts(t5).zero_out_masked = True
    patched = t5.clone()
    patched.patcher.add_object_patch("t5base.enable_attention_masks", False)
    assert_miss_then_hit(patched)
    assert attempt(t5)[1]


def test_another_image_or_projector_is_a_miss(encoders, monkeypatch):
    case = CASES["qwen2.5-vl"]
    case.install(encoders, monkeypatch)
    clip, other = load(case.type), IMAGE.clone()
    other[0, 5, 5, 0] += 0.01
    for image in (IMAGE, other):
        assert_miss_then_hit(clip, tokens_of(clip, images=[image]))
    tower = Model.fixture("mmproj/qwen2.5-vl")
    tower.tensors["mm.0.bias"] += 1
    tower.quantized(only="blk|mm\\.[02]").write(encoders / "other.gguf")
    assert_miss_then_hit(load(case.type, mmproj="other.gguf"), tokens_of(clip, images=[IMAGE]))


def test_another_type_is_a_miss(encoders, monkeypatch):
    SKIPPING_CASES["hunyuan-image"].install(encoders, monkeypatch, projector=False)
    tokens = tokens_of(load("hunyuan_image"))
    for type_name in ("hunyuan_image", "qwen_image"):
        assert_miss_then_hit(load(type_name), tokens)


@marks.matrix
def test_a_file_with_other_contents_is_a_miss(encoders, monkeypatch):
    attempt(load_for_flux(encoders, monkeypatch))
    load_again = load_for_flux(encoders, monkeypatch).patcher.cached_patcher_init[1]
    for name in ("model.gguf", "l.safetensors"):
        path = encoders / name
        before, data = path.stat(), bytearray(path.read_bytes())
        data[-200] ^= 1
        path.unlink()
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert_miss_then_hit(load_clip(*load_again))


@pytest.mark.parametrize("change", ["version", "source", "dtype"])
def test_another_comfyui_is_a_miss(change, t5, encoders, monkeypatch):
    weights = densified(gguf_clip_loader(encoders / "model.gguf"))
    save_file({key: w.clone() for key, w in weights.items()}, encoders / "t5.safetensors")
    attempt(load("stable_audio", "t5.safetensors"))
    assert attempt(load("stable_audio", "t5.safetensors"))[1]
    if change == "version":
        monkeypatch.setattr(comfyui_version, "__version__", "0.99.0")
    elif change == "source":
        ours = keys.code_digests()[1]
        monkeypatch.setattr(keys, "code_digests", lambda: ("another commit", ours))
    else:
        monkeypatch.setattr(comfy.model_management.args, "fp32_text_enc", True)
    assert_miss_then_hit(load("stable_audio", "t5.safetensors"))


def test_source_is_known_by_its_lines(tmp_path):
    def digest(data, age=10**6):
        (tmp_path / "a.py").write_bytes(data)
        os.utime(tmp_path / "a.py", (0, time.time() - age))
        return digest_of_sources(tmp_path, [tmp_path / "a.py"])

    assert digest(b"x = 1\n") == digest(b"x = 1\r\n") != digest(b"x = 2\n")
    with pytest.raises(SourceWasUpdated):
        digest(b"x = 3\n", age=0.001)


def test_a_copy_of_the_cache_serves_a_renamed_file(t5, encoders, folder, tmp_path, monkeypatch):
    attempt(with_lora(t5))
    copied = shutil.copytree(folder, tmp_path / "elsewhere")
    shutil.rmtree(folder)
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "lazygguf_cache", ([copied], set()))
    shutil.copy(encoders / "model.gguf", encoders / "renamed.gguf")
    assert attempt(with_lora(load("stable_audio", "renamed.gguf", device="cpu")))[1]


def test_a_damaged_entry_is_a_miss_and_is_replaced(t5, folder):
    attempt(t5)
    (entry,) = folder.glob("*.safetensors")
    entry.write_bytes(entry.read_bytes()[:-40] + b"\1" * 40)
    assert_miss_then_hit(t5)


def test_the_size_limit(t5, folder, caplog):
    attempt(t5)
    (size,) = (path.stat().st_size for path in folder.glob("*.safetensors"))
    for text in "abcd":
        with_cache(t5, 2.5 * size / 1e9).encode_from_tokens_scheduled(tokens_of(t5, text))
    assert len(list(folder.glob("*.safetensors"))) == 2 and attempt(t5, tokens_of(t5, "d"))[1]
    with_cache(t5, 1e-9).encode_from_tokens(tokens_of(t5))
    assert "larger than the size limit" in warnings_in(caplog)[-1]


def test_nan_is_not_kept(t5, folder):
    tokens = tokens_of(t5)
    tokens["t5base"][0][1] = (torch.full((32,), torch.nan), 1.0)
    with pytest.raises(GGUFError, match="NaN"):
        attempt(t5, tokens)
    assert list(folder.glob("*.safetensors")) == []


def doubled(forward):
    @functools.wraps(forward)
    def twice(*arguments, **options):
        return 2 * forward(*arguments, **options)

    return twice


def last_norm(clip):
    return parts(clip).transformer.encoder.final_layer_norm


def merged(clip, monkeypatch):
    return nodes_model_merging.CLIPMergeSimple().merge(clip, with_lora(clip), 0.5)[0]


def hooked(clip, monkeypatch):
    last_norm(clip).register_forward_hook(lambda module, inputs, output: 2 * output)


def method_replaced(clip, monkeypatch):
    last_norm(clip).forward = doubled(last_norm(clip).forward)


def class_patched(clip, monkeypatch):
    norm = comfy.text_encoders.t5.T5LayerNorm
    monkeypatch.setattr(norm, "forward", doubled(norm.forward))


def function_patched(clip, monkeypatch):
    choose = comfy.text_encoders.t5.optimized_attention_for_device
    other = lambda *arguments, **options: doubled(choose(*arguments, **options))  # noqa: E731
    monkeypatch.setattr(comfy.text_encoders.t5, "optimized_attention_for_device", other)


def module_replaced(clip, monkeypatch):
    parts(clip).transformer.encoder.final_layer_norm = torch.nn.Identity()


def object_patched(clip, monkeypatch):
    path = "t5base.transformer.encoder.final_layer_norm.forward"
    clip.patcher.add_object_patch(path, doubled(last_norm(clip).forward))


def weight_wrapped(clip, monkeypatch):
    key = "t5base.transformer.encoder.block.0.layer.0.SelfAttention.v.weight"
    clip.patcher.add_weight_wrapper(key, lambda weight: 2 * weight)
    comfy.model_management.unload_all_models()


def bypassed(clip, monkeypatch):
    if not hasattr(comfy.sd, "load_bypass_lora_for_models"):
        comfyui_lacks("bypass LoRAs")
    lora = {key: weight for key, weight in lora_of(clip).items() if ".v." in key}
    return comfy.sd.load_bypass_lora_for_models(None, clip, lora, 0, 1)[1]


def weights_loaded(clip, monkeypatch):
    clip.load_sd({"encoder.final_layer_norm.weight": torch.ones(32)})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (merged, "a merge or another pack"),
        (hooked, "test_disk_cache.py"),
        (method_replaced, "test_disk_cache.py"),
        (class_patched, "test_disk_cache.py"),
        (function_patched, "test_disk_cache.py"),
        (module_replaced, "replaced a part"),
        (object_patched, "another pack"),
        (weight_wrapped, "put code into"),
        (bypassed, "a bypass LoRA"),
        (weights_loaded, "weights of its own"),
    ],
)
def test_what_no_key_can_hold_is_not_cached(change, reason, t5, monkeypatch, caplog, folder):
    (((plain, _),), _), clip = attempt(t5), t5.clone()
    clip = change(clip, monkeypatch) or clip
    for _ in range(2):
        caplog.clear()
        ((cond, _),), was_hit = attempt(clip)
        assert not was_hit and not torch.equal(cond, plain)
        (warning,) = warnings_in(caplog)
        assert "not cached" in warning and reason in warning
    assert len(list(folder.glob("*.safetensors"))) == 1


def test_tokens_that_are_no_data_are_not_cached(t5, caplog):
    tokens = tokens_of(t5) | {"options": object()}
    assert not attempt(t5, tokens)[1] and not attempt(t5, tokens)[1]
    assert "its tokens hold a value of the type object" in warnings_in(caplog)[0]


@pytest.mark.skipif(os.name == "nt", reason="a mapped file cannot be replaced")
def test_a_file_that_was_replaced_after_the_load_is_not_cached(t5, encoders, folder, caplog):
    os.replace(shutil.copy(encoders / "model.gguf", encoders / "new"), encoders / "model.gguf")
    assert not attempt(t5)[1] and not folder.exists()
    assert "model.gguf or its projector has changed" in warnings_in(caplog)[0]


def test_multigpus_two_steps(t5, encoders, caplog):
    attempt(t5)
    loader, paths = CLIPLoaderGGUF(), [str(encoders / "model.gguf")]
    clip_type = comfy.sd.CLIPType.STABLE_AUDIO
    assert attempt(loader.load_patcher(paths, clip_type, loader.load_data(paths)))[1]
    (altered,) = loader.load_data(paths)
    altered["encoder.final_layer_norm.weight"] = torch.ones(32)
    for weights in (altered, dict(altered)):
        assert not attempt(loader.load_patcher(paths, clip_type, [weights]))[1]
    assert ["weights of its own" in said for said in warnings_in(caplog)] == [True, True]


def test_another_loaders_clip_passes_with_a_warning(t5, encoders, caplog):
    stock = stock_clip([densified(gguf_clip_loader(encoders / "model.gguf"))], "stable_audio")
    assert with_cache(stock) is stock and "nothing is cached" in warnings_in(caplog)[0]


def test_a_folder_that_cannot_be_written_costs_no_result(t5, folder, caplog):
    folder.write_text("a file")
    assert_identical(attempt(t5)[0], t5.encode_from_tokens_scheduled(tokens_of(t5)))
    assert "cannot be written" in warnings_in(caplog)[0]


def test_an_assigned_weight_gets_no_stale_hit(t5, folder, caplog):
    before = with_cache(t5).encode_from_tokens(tokens_of(t5))
    weight = next(w for name, w in t5.cond_stage_model.named_parameters() if ".v.weight" in name)
    weight.data = weight.data * 2
    assert not torch.equal(with_cache(t5).encode_from_tokens(tokens_of(t5)), before)
    assert "has replaced a weight" in warnings_in(caplog)[-1]


def test_each_matmul_has_entries_of_its_own(t5):
    exact, _ = attempt(t5)
    rounded, was_a_hit = attempt(load("stable_audio", matmul="int8"))
    assert not was_a_hit and not torch.equal(rounded[0][0], exact[0][0])
    for matmul, expected in (("exact", exact), ("int8", rounded)):
        found, was_a_hit = attempt(load("stable_audio", matmul=matmul))
        assert was_a_hit
        assert_identical(found, expected)
