"""The transformers model of a GGUF file, against transformers on the original weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import torch
import transformers
from safetensors.torch import save_file

from lazygguf.container import read_gguf
from lazygguf.dequant import is_quantized
from lazygguf.families.detect import identify
from lazygguf.hf import model
from lazygguf.loader import gguf_clip_loader
from support.files import Model, densified, error, sizes
from support.originals import FIXTURES, body_of, manifest, original_model
from support.records import RUNS
from support.sources import hugging_face_folder

GEMMA = FIXTURES / "gemma2.gguf"
PROMPT = "a photo of the small red fox on a blue stone in the river, at night"


@torch.no_grad()
def reference(original, ids):
    body = body_of(original)
    return body(input_ids=ids[None], output_hidden_states=True)


@pytest.mark.parametrize("name", RUNS)
def test_hidden_states_match_transformers(name, encoded, tmp_path):
    found = encoded(FIXTURES / f"{name}.gguf", PROMPT)
    expected = reference(original_model(name, tmp_path), found["input_ids.0"])
    assert len(found["input_ids.0"]) > 8  # Past the fixture's sliding window.
    assert error(found["hidden_states.0"], expected.last_hidden_state[0]) < 1e-5


def test_gemma3s_two_kinds_of_attention_from_its_published_config(command, encoded, tmp_path):
    """Google's config leaves out all that has its default, and scales only the global layers."""
    text = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=7, vocab_size=416)
    text |= dict(sliding_window=4, rope_scaling={"rope_type": "linear", "factor": 8.0})
    torch.manual_seed(0)
    original = transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**text)).eval()
    folder = hugging_face_folder("gemma3", tmp_path / "gemma3")
    (folder / "config.json").write_text(
        json.dumps({"text_config": text | {"model_type": "gemma3_text"}})
    )
    weights = {f"language_model.model.{key}": w for key, w in original.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    assert command("quantize", folder, "-o", tmp_path / "m.gguf", "--type", "F32")[0] == 0
    found = encoded(tmp_path / "m.gguf", PROMPT)
    expected = reference(original, found["input_ids.0"])
    assert error(found["hidden_states.0"], expected.last_hidden_state[0]) < 1e-5


@pytest.mark.parametrize("layer", [0, 1, -2])
def test_a_chosen_layer(layer, encoded, tmp_path):
    found = encoded(GEMMA, "--layer", layer, PROMPT)
    expected = reference(original_model("gemma2", tmp_path), found["input_ids.0"])
    assert error(found["hidden_states.0"], expected.hidden_states[layer][0]) < 1e-5


@pytest.mark.parametrize(
    ("blocks", "scalar"), [(26, 16), (42, 16), (46, 32 // 4)], ids=["2B", "9B", "27B"]
)
def test_gemma2s_query_scale(blocks, scalar, encoded, tmp_path):
    path = Model.fixture("gemma2").with_blocks(blocks).quantized().write(tmp_path / "m.gguf")
    config = manifest("gemma2")["config"] | {
        "num_hidden_layers": blocks,
        "layer_types": None,
        "query_pre_attn_scalar": scalar,
    }
    original = transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**config, attn_implementation="eager")
    )
    original.load_state_dict(densified(gguf_clip_loader(path)), strict=False)
    found = encoded(path, PROMPT, "--layer", 2)
    assert (
        error(
            found["hidden_states.0"], reference(original, found["input_ids.0"]).hidden_states[2][0]
        )
        < 1e-5
    )


def test_weights_stay_packed_and_no_layer_is_dequantized_whole(tmp_path, monkeypatch):
    grown = Model.fixture("llama").resized(sizes(256, mlp=512)).set(embedding_length=256)
    path = grown.quantized(gguf.GGMLQuantizationType.Q4_K).quantized().write(tmp_path / "m.gguf")
    loaded = model.load_model(identify(read_gguf(path)), torch.device("cpu"))
    assert all(is_quantized(p) for p in loaded.parameters() if p.ndim == 2)
    monkeypatch.setattr("lazygguf.dequant.GGMLLayout.dequantize", None)
    assert model.hidden_states(loaded, [5, 6, 7]).isfinite().all()


def test_building_a_model_leaves_other_threads_their_weights():
    with model._parameters_on_meta(), ThreadPoolExecutor(1) as other_thread:
        ours, theirs = torch.nn.Linear(2, 2), other_thread.submit(torch.nn.Linear, 2, 2).result()
    assert ours.weight.is_meta and not theirs.weight.is_meta
