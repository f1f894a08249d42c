import logging
import shutil

import pytest
import torch

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.families.detect import identify
from lazygguf.families.mmproj import choose_mmproj
from lazygguf.loader import gguf_clip_loader
from lazygguf.weights.text_encoder import is_placeholder
from support.files import Model, assert_same
from support.originals import FIXTURES, comfy_weights, projector_of

X = "Qwen2.5-VL-7B-Instruct"
NORM = "visual.merger.ln_q.weight"


def encoder(folder, name, fixture="qwen2.5-vl"):
    return shutil.copy(FIXTURES / f"{fixture}.gguf", folder / f"{name}.gguf")


def projector(folder, name, norm=None):
    model = Model.fixture("mmproj/qwen2.5-vl")
    if norm:
        model.tensors["v.post_ln.weight"][:] = norm
    return model.write(folder / f"{name}.gguf")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (f"{X}-Q4_K_M", "mmproj-F16"),
        (f"{X}-Q4_K_M", f"{X}-mmproj-F16"),
        (f"{X}-Q4_K_M", f"mmproj-{X}-f16"),
        (f"{X}-BF16", f"{X}-mmproj-BF16"),
        (f"{X}.Q4_K_M", f"{X}.mmproj-f16"),
        (f"{X}.Q4_K_M", f"{X}-mmproj-F16"),
        (f"{X}.i1-Q4_K_M", f"{X}.mmproj-f16"),
        (f"{X}-Q4_K_M (1)", f"{X}-mmproj-F16"),
        (f"Qwen_{X}-Q4_K_M", f"{X}-mmproj-F16"),
        ("模型", "eyes"),
    ],
)
def test_found_whatever_it_is_called_among_decoys_and_damage(ours, theirs, tmp_path):
    whole = projector(tmp_path, theirs).read_bytes()
    shutil.copy(projector_of("gemma3"), tmp_path / f"{ours}-mmproj.gguf")
    Model.fixture("mmproj/qwen2.5-vl").resized({"mm.2": lambda s: (64, *s[1:])}).write(
        tmp_path / f"mmproj-{ours}.gguf"
    )
    (tmp_path / f"{ours}.mmproj.gguf").write_bytes(whole[:-99])
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "folder.gguf").mkdir()
    assert_same(gguf_clip_loader(encoder(tmp_path, ours)), comfy_weights("qwen2.5-vl"))


def test_the_closest_name_wins_and_is_logged(tmp_path, caplog):
    projector(tmp_path, f"mmproj-{X}-F32", 1)
    projector(tmp_path, f"mmproj-{X}-abliterated-f16", 2)
    with caplog.at_level(logging.INFO):
        assert gguf_clip_loader(encoder(tmp_path, f"{X}-abliterated-UD-Q4_K_XL"))[NORM][0] == 2
    assert "abliterated-f16" in caplog.text
    assert gguf_clip_loader(encoder(tmp_path, f"{X}-IQ4_XS"))[NORM][0] == 1


def test_a_tie_asks_only_if_the_models_differ(tmp_path):
    path = encoder(tmp_path, X)
    projector(tmp_path, "mmproj-F32")
    Model.fixture("mmproj/qwen2.5-vl").quantized().write(tmp_path / "mmproj-Q8_0.gguf")
    assert_same(gguf_clip_loader(path), comfy_weights("qwen2.5-vl"))
    other = projector(tmp_path, "mmproj-F32 (1)", 2)
    with pytest.raises(GGUFError, match=r"different models fit equally well.*mmproj input"):
        gguf_clip_loader(path)
    assert gguf_clip_loader(path, other)[NORM][0] == 2
    assert NORM not in gguf_clip_loader(path, None)


def test_qwen3_vl_and_qwen35_do_not_take_each_others(tmp_path):
    shutil.copy(projector_of("qwen3.5"), tmp_path / "mmproj.gguf")
    tower = [
        w
        for key, w in gguf_clip_loader(encoder(tmp_path, "a", "qwen3-vl")).items()
        if "visual" in key
    ]
    assert len(tower) == 2 and all(map(is_placeholder, tower))
    with pytest.raises(GGUFError, match=r"Qwen3-VL vision projector does not fit a Qwen3\.5"):
        gguf_clip_loader(FIXTURES / "qwen3.5.gguf", projector_of("qwen3-vl"))


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "gemma3"])
def test_old_files_with_up_and_down_exchanged(name, tmp_path):
    old = Model.fixture(f"mmproj/{name}")
    old.tensors = {
        k.replace("_up", "_?").replace("_down", "_up").replace("_?", "_down"): t
        for k, t in old.tensors.items()
    }
    old.tensors.setdefault("v.position_embd.weight", torch.zeros(10, 10).numpy())
    path = FIXTURES / f"{name}.gguf"
    assert_same(
        gguf_clip_loader(path, old.write(tmp_path / "old.gguf")),
        gguf_clip_loader(path, projector_of(name)),
    )


def test_a_chosen_projector_that_lacks_a_weight_is_refused(tmp_path):
    path = (
        Model.fixture("mmproj/qwen2.5-vl")
        .without(r"blk\.1\.attn_k\.w")
        .write(tmp_path / "holed.gguf")
    )
    with pytest.raises(GGUFError, match=r"holed\.gguf.*missing the weights v\.blk\.1\.attn_qkv"):
        gguf_clip_loader(FIXTURES / "qwen2.5-vl.gguf", path)


def titled(fixture, path, **titles):
    model = Model.fixture(fixture)
    model.metadata = {k: v for k, v in model.metadata.items() if k != "general.name"}
    model.metadata |= {f"general.{key}": title for key, title in titles.items()}
    return model.write(path)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_taken"),
    [
        ({"name": "Qwen2.5 VL 7B Instruct"}, {"name": "Qwen2.5-Vl-7B-Instruct"}, True),
        ({"name": "Qwen_Qwen2.5 VL 7B"}, {"name": "Qwen2.5 VL 7B mmproj BF16"}, True),
        ({"name": X}, {}, True),
        ({"name": X}, {"name": "Hf Model"}, True),
        ({"name": X}, {"name": "cc594898137f460bfe9f0759e9844b3ce807cfb5"}, True),
        ({"name": f"{X} Abliterated"}, {"name": X}, False),
        ({"name": f"Huihui {X}"}, {"name": X}, False),
        ({"name": "Captioner v1"}, {"name": "Captioner v2"}, False),
        ({"name": X, "finetune": "Instruct"}, {"name": X, "finetune": "Thinking"}, False),
    ],
)
def test_auto_takes_no_other_fine_tunes_tower(ours, theirs, is_taken, tmp_path, caplog):
    path = titled("qwen2.5-vl", tmp_path / "a.gguf", **ours)
    tower = titled("mmproj/qwen2.5-vl", tmp_path / "a-mmproj.gguf", **theirs)
    assert (NORM in gguf_clip_loader(path)) == is_taken
    assert ("a-mmproj.gguf is left out" in caplog.text) != is_taken
    assert NORM in gguf_clip_loader(path, tower)


def test_the_metadata_outranks_a_closer_file_name(tmp_path, caplog):
    path = titled("qwen2.5-vl", tmp_path / "a.gguf", name="Tuned")
    titled("mmproj/qwen2.5-vl", tmp_path / "mmproj-a.gguf", name="Base")
    own = titled("mmproj/qwen2.5-vl", tmp_path / "eyes.gguf", name="Tuned")
    assert choose_mmproj(identify(read_gguf(path))).file.path == str(own) and caplog.text == ""
