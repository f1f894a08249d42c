"""The families' records are found, do not overlap, and lose nothing that was released."""

import re

import pytest

from fixtures.models import MODELS
from lazygguf.container import read_gguf
from lazygguf.families import FAMILIES, detect, original_keys
from lazygguf.families.required_files import REQUIRED_FILES, required_files_of
from lazygguf.quantize.text_encoder import with_comfyui_names
from support.files import Model
from support.originals import FIXTURES, comfy_weights, manifest
from support.records import RUNS, WRITTEN, family_of

# A new family need not be added here. These only keep the derived lists from shrinking.
BY_KEYS = {"t5", "t5-v1.0", "umt5", "pile-t5", "llama", "qwen2", "qwen2-vl", "qwen2.5-vl", "qwen3"}
BY_KEYS |= {"gemma2", "gemma3"}
BY_CONFIG = BY_KEYS | {"mistral"}
ENCODED = BY_CONFIG | {"qwen3-vl", "gemma"}
LOADED = ENCODED | {"ministral", "qwen3.5", "gemma4", "gemma4-12b", "gpt-oss"}


def test_what_was_released_is_still_loaded_run_and_written():
    assert set(MODELS) >= LOADED and set(RUNS) >= ENCODED and set(WRITTEN) >= BY_CONFIG
    assert "mt5" in original_keys.MODEL_TYPES


def test_each_fixture_has_a_record():
    assert {path.stem for path in FIXTURES.glob("*.gguf")} == set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_matches_its_own_family_alone(name):
    assert detect.families_of_file(read_gguf(FIXTURES / f"{name}.gguf")) == [family_of(name)]


def test_a_file_that_two_families_match_is_of_neither(monkeypatch):
    monkeypatch.setattr(detect, "FAMILIES", (family_of("qwen3"), family_of("qwen3")))
    assert detect.identify(read_gguf(FIXTURES / "qwen3.gguf")).family is None


def test_an_ungated_umt5_is_of_one_family(tmp_path):
    file = read_gguf(Model.fixture("umt5").without("ffn_gate").write(tmp_path / "m.gguf"))
    assert detect.families_of_file(file) == [family_of("t5-v1.0")]


def shapes_of(name, names="ComfyUI's"):
    """The fixture's keys, with the embedding at its published shape where that tells."""
    shapes = {key: tuple(shape) for key, shape in manifest(name)["shapes"].items()}
    if names == "ComfyUI's":
        shapes = {key: tuple(weight.shape) for key, weight in comfy_weights(name).items()}
        if tokenizer := family_of(name).tokenizer:
            shapes[tokenizer.key] = (1000,)
    shapes = with_comfyui_names(shapes)
    if published := MODELS[name].published_embedding:
        shapes["shared.weight" if "shared.weight" in shapes else "model.embed_tokens.weight"] = (
            published
        )
    return shapes


@pytest.mark.parametrize("names", ["ComfyUI's", "the original's"])
@pytest.mark.parametrize("name", MODELS)
def test_original_keys_match_their_own_family_or_none(name, names):
    shapes, family = shapes_of(name, names), family_of(name)
    if name in LOADED:
        assert family.matches_keys(shapes) == (name in BY_KEYS)
    expected = [family] if family.matches_keys(shapes) else []
    assert original_keys.families_of_keys(shapes) == expected
    assert not expected or family.hf_model_types


@pytest.mark.parametrize("name", sorted(BY_KEYS))
def test_keys_that_change_nothing_and_keys_that_do(name):
    shapes = shapes_of(name)
    found = original_keys.family_of_keys
    harmless = ("logit_scale", "lm_head.weight", "spiece_model", "vision_tower.head.weight")
    assert found(shapes | dict.fromkeys(harmless, (1,))) is family_of(name)
    cut = {key: shape for key, shape in shapes.items() if not re.search(r"\.2\.|model\.norm", key)}
    assert found(cut) is family_of(name)
    block = "encoder.block.1.layer.0." if "t5" in name else "model.layers.1."
    output = "SelfAttention.o.bias" if "t5" in name else "self_attn.o_proj.bias"
    for extra in (block + "gate.weight", block + output, "model.head.weight", "tekken_model"):
        assert found(shapes | {extra: (32,)}) is None, extra


@pytest.mark.parametrize(
    ("name", "embedding", "is_known"),
    [
        ("llama", (128320, 4096), True),  # llava-llama3
        ("llama", (131072, 5120), False),  # Mistral Small, without its tokenizer
        ("llama", (49152, 576), False),  # SmolLM2
        ("t5", (1510, 1472), False),  # ByT5
        ("t5", (32128, 4096), True),  # T5-XXL v1.1
        ("t5", (250112, 4096), False),  # mT5
    ],
)
def test_the_embedding_tells_models_with_the_same_keys_apart(name, embedding, is_known):
    key = "shared.weight" if name == "t5" else "model.embed_tokens.weight"
    found = original_keys.family_of_keys(shapes_of(name) | {key: embedding})
    assert found is (family_of(name) if is_known else None)


def test_keys_that_two_families_match_are_of_neither(monkeypatch):
    monkeypatch.setattr(original_keys, "FAMILIES", (family_of("qwen3"), family_of("qwen3")))
    assert original_keys.family_of_keys(shapes_of("qwen3")) is None


def test_the_records_agree_with_themselves():
    assert len({family.name for family in FAMILIES}) == len(FAMILIES)
    for family in FAMILIES:
        assert bool(family.clip_types) == bool(family.te_model_prefixes), family.name
        assert family.ollama.tower in (None, *family.projectors), family.name
        sharing = [each for each in FAMILIES if set(each.architectures) & set(family.architectures)]
        assert all(each.ollama == family.ollama for each in sharing), family.name
        for entry in family.clip_types:
            for model in entry.diffusion_models:
                assert model.type in entry.types if model.type else len(entry.types) < 2, model


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ("Flux", {"context_in_dim": 4096}, ("Flux.1", "T5-XXL v1.1 and CLIP-L", "flux", "Dual")),
        ("Flux", {"context_in_dim": 2048}, ("Ovis-Image", "Qwen3 1.7B", "ovis", "")),
        ("Lumina2", {"cap_feat_dim": 2560}, ("Lumina 2 for Gemma 3", "Gemma 3 4B", "lumina2", "")),
        (
            "Lumina2",
            {"cap_feat_dim": 2560, "clip_text_dim": 1024},
            ("NewBie", "Gemma 3 4B and Jina CLIP 2", "newbie", "Dual"),
        ),
        ("WAN22_T2V", {}, ("Wan 2.2 5B", "UMT5-XXL", "wan", "")),
        ("WAN22_S2V", {}, ("Wan", "UMT5-XXL", "wan", "")),
        (
            "HiDream",
            {},
            ("HiDream-I1", "CLIP-L, CLIP-G, T5-XXL v1.1 and Llama 3.1 8B", "", "Quadruple"),
        ),
        ("SDXL", {}, ("SDXL", "CLIP-L and CLIP-G", "sdxl", "Dual")),
    ],
)
def test_required_files_do_not_depend_on_the_order(config, settings, expected, monkeypatch):
    for table in (REQUIRED_FILES, REQUIRED_FILES[::-1]):
        monkeypatch.setattr("lazygguf.families.required_files.REQUIRED_FILES", table)
        found = required_files_of(config, settings)
        loader = found.node.removesuffix("CLIPLoaderGGUF")
        assert (found.model, found.encoder, found.type, loader) == expected
    assert required_files_of(config + "Next", settings) is None or config.startswith("WAN")
