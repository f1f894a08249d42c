"""Runs ComfyUI's save nodes on a `Subject`, and reads back both files."""

import shutil

import folder_paths
import torch
from comfy_extras import nodes_model_merging as merging
from comfy_extras.nodes_lora_extract import LoraSave
from safetensors.torch import load


def _written(save, tmp_path, monkeypatch):
    output = tmp_path / "output"
    monkeypatch.setattr(folder_paths, "output_directory", str(output))
    save()
    files = [load(path.read_bytes()) for path in output.rglob("*.safetensors")]
    shutil.rmtree(output)
    return {key: weight for file in files for key, weight in file.items()}


def saved_weights(subject, tmp_path, monkeypatch):
    node = merging.CLIPSave if subject.name == "t5" else merging.ModelSave
    return [
        _written(lambda model=model: node().save(model, "out"), tmp_path, monkeypatch)
        for model in subject.both
    ]


def saved_diffs(subject, lora_type, tmp_path, monkeypatch):
    """Of the model with a LoRA, less the model."""

    def save(tuned, base):
        diff = merging.ModelSubtract().merge(tuned, base, 1.0)[0]
        LoraSave.execute("out", 4, lora_type, True, model_diff=diff)

    pairs = zip(subject.patched(subject.lora(1), 1.0).both, subject.both, strict=True)
    return [_written(lambda pair=pair: save(*pair), tmp_path, monkeypatch) for pair in pairs]


def assert_alike(found, expected, tolerance):
    assert sorted(found) == sorted(expected) and len(found) > 10
    for key, weight in expected.items():
        torch.testing.assert_close(found[key], weight, atol=tolerance, rtol=tolerance, msg=key)
