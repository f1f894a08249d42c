"""Real weights, quantized by llama.cpp, through the node on the generated kernels."""

import pytest

from lazygguf.nodes import CLIPLoaderGGUF
from lazygguf.quantize.demo import PROMPT
from lazygguf.quantize.planning import Options
from lazygguf.quantize.sources import open_model
from lazygguf.quantize.write import quantize
from support import marks, sources
from support.files import error
from support.shrunk import conditioning


@pytest.fixture(scope="module")
def t5_base(tmp_path_factory):
    path = tmp_path_factory.mktemp("t5") / "Q4_K_M.gguf"
    quantize(open_model(sources.t5_base()), str(path), Options("Q4_K_M"))
    yield path
    path.unlink()


@pytest.mark.parametrize("mode", ["dynamic", "full", "novram"])
@marks.full_size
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
