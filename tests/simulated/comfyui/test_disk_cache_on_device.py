"""On a hit, nothing is sent to the device. The key is the same in every memory mode."""

import folder_paths
import pytest
import torch

from lazygguf.nodes import CLIPCacheGGUF
from support import marks
from support.encoders import load
from support.logs import warnings_in
from support.shrunk import CASES, fitted
from support.simulated.device import counting
from support.skipping import encoder_use, with_lora


@pytest.mark.parametrize("name", marks.everyday(["t5-base", "qwen3-4b"], ["t5-base"]))
def test_a_cache_from_the_cpu_serves_a_gpu(name, start, encoders, tmp_path, monkeypatch, caplog):
    place = ([str(tmp_path / "cache")], set())
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "lazygguf_cache", place)
    CASES[name].install(encoders, monkeypatch)

    def encoded(clip, text):
        with encoder_use() as used:
            return clip.encode_from_tokens(fitted(clip.tokenize(text))).cpu(), not used

    def loaded():
        return CLIPCacheGGUF().cache(with_lora(load(CASES[name].type)))[0]

    on_cpu, _ = encoded(loaded(), "a fox")
    machine, clip = start(), loaded()
    machine.fit(clip.patcher)
    caplog.clear()
    counts = counting()
    found, was_hit = encoded(clip, "a fox")
    assert was_hit and torch.equal(found, on_cpu)
    assert counts.uploaded <= found.nbytes  # With highvram, conditioning stays on the device.
    # Loading the model onto the device changes nothing in the key.
    assert [encoded(clip, text)[1] for text in ("a cat", "a cat", "a fox")] == [False, True, True]
    assert warnings_in(caplog) == []
