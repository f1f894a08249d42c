"""Every diffusion model of ComfyUI's is planned at its full size, without data."""

import comfy.ops
import pytest
import torch

from lazygguf.comfyui.saving.detection import is_detected
from lazygguf.families.diffusion_names import diffusion_prefixes
from lazygguf.quantize.diffusion import diffusion_model
from lazygguf.quantize.model import Weight
from lazygguf.quantize.planning import Options, plan
from lazygguf.quantize.types.mixes import MIXES, bits_of
from support import marks
from support.full_size import MODELS, network_of
from support.versions import COMFYUI_VERSION, TESTED

pytestmark = pytest.mark.skipif(COMFYUI_VERSION != TESTED, reason="the sizes are this release's")

# What the closing line gives as the cause, for those that are larger.
OTHER_LAYERS, MORE_BITS = "layers such as Conv1d, Conv3d", "layers that the mix gives more bits"
LARGER = dict.fromkeys(("ACEStep", "SVD_img2vid", "SV3D_u", "SV3D_p"), OTHER_LAYERS)
LARGER |= dict.fromkeys(("TripoSplat", "SAM3", "SAM31"), MORE_BITS)

# The layers whose weights ComfyUI-GGUF reads in BF16 or quantized.
REPLACED = tuple(getattr(comfy.ops.manual_cast, name) for name in ("Linear", "Conv2d", "Embedding"))


def without_data(shape):
    return Weight(tuple(shape), "BF16", lambda: torch.zeros((), dtype=torch.bfloat16).expand(shape))


@pytest.mark.parametrize(
    "name",
    marks.everyday(
        MODELS, ["Krea2", "SD15", "SD3", "ZImage", "ACEStep"] if "Krea2" in MODELS else []
    ),
)
def test_the_size_is_what_the_type_promises(name, monkeypatch):
    monkeypatch.setattr(Weight, "is_held_by", lambda *_: True)  # That would read the data.
    network = network_of(name, monkeypatch)
    prefix = "core." if name == "PixelDiTT2I" else ""
    weights = {prefix + key: without_data(w.shape) for key, w in network.state_dict().items()}
    model = diffusion_model(name, weights, {})
    assert "" in diffusion_prefixes(weights) and is_detected(model)

    planned = plan(model, Options("Q4_K_M"))
    if name in LARGER:
        assert planned.bits > 5.5 and LARGER[name] in planned.why_larger
    else:
        assert planned.bits <= 5.5 and planned.why_larger is None
    for key, qtype in planned.types.items():
        assert bits_of(qtype) <= 16, key
        if len(weights[key].shape) > 1 and qtype.name != "F16":
            layer = network.get_submodule(key.removeprefix(prefix).removesuffix(".weight"))
            assert isinstance(layer, REPLACED), key
    for mix in ("Q8_0", "Q6_K", "Q3_K_S"):
        planned = plan(model, Options(mix))
        assert planned.bits <= bits_of(MIXES[mix].base) + 1 or planned.why_larger
