"""Real weights, quantized by llama.cpp, through the node on the generated kernels."""

import shutil
import subprocess

import gguf
import pytest

from lazygguf.encode.demo import PROMPT, write_gguf
from lazygguf.nodes import CLIPLoaderGGUF
from support.files import Model, error
from support.places import from_hub
from support.shrunk import conditioning


@pytest.fixture(scope="module")
def t5_base(tmp_path_factory):
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama-quantize on PATH")
    folder = tmp_path_factory.mktemp("t5")
    original = from_hub("google-t5/t5-base", "config.json", "tokenizer.json", "model.safetensors")
    write_gguf(original, folder / "Q8_0.gguf")
    # The demo leaves out the keys that only llama.cpp reads.
    model = Model.read(folder / "Q8_0.gguf")
    model.set(context_length=512, feed_forward_length=3072, attention__relative_buckets_count=32)
    command = ["llama-quantize", model.write(folder / "F32.gguf"), folder / "Q4_K_M.gguf", "Q4_K_M"]
    subprocess.run(command, check=True, capture_output=True)
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "Q4_K_M.gguf").tensors}
    assert types == {"Q4_K", "Q6_K", "F32"}
    yield folder / "Q4_K_M.gguf"
    shutil.rmtree(folder)


@pytest.mark.parametrize("mode", ["dynamic", "full", "novram"])
def test_t5_base_as_q4_k_m_equals_the_cpu(t5_base, start, encoders, warm_gpu):
    (encoders / "t5.gguf").symlink_to(t5_base)

    def encode():
        (clip,) = CLIPLoaderGGUF().load_clip("t5.gguf", "stable_audio")
        return conditioning(clip, clip.tokenize(PROMPT))

    expected = encode()
    start()
    difference = error(encode(), expected)
    print(f"{difference:.1e} from the CPU's, in {len(warm_gpu.launches)} launches")
    assert difference < 1e-4 and len(warm_gpu.launches) > 12 * 6
