"""The nodes on a machine with little RAM, and what ComfyUI may write to."""

import importlib.util
import os
import subprocess
import sys

import comfy.ops
import comfy.sd
import psutil
import pytest
import torch
from comfy.ldm.flux.model import Flux
from gguf import GGMLQuantizationType as Type

from lazygguf.dequant import is_quantized
from lazygguf.errors import OutOfMemory
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUF
from lazygguf.quant.mapped import is_mapped
from support import marks, pack
from support.diffusion import BUILD, FLUX, weights_of
from support.files import Model
from support.places import COMFYUI
from support.shrunk import CASES
from support.sparse import write_sparse

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

# RLIMIT_DATA counts private writable memory, much as Windows counts commit.
LIMITED = """
import re, resource, runpy, sys
comfyui, pack, folder, spare = sys.argv[1:]
sys.path.insert(0, comfyui)
from comfy.cli_args import args
args.cpu = True
import folder_paths, nodes, torch
folder_paths.add_model_folder_path("text_encoders", folder)
loader = runpy.run_path(pack)["import_pack"]().nodes.CLIPLoaderGGUF()
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + int(spare), resource.RLIM_INFINITY))
with torch.inference_mode():
    (clip,) = loader.load_clip("model.gguf", "lumina2")
    states = clip.encode_from_tokens(clip.tokenize("a red fox asleep on a mossy stone"))
print(states.shape[-1], bool(states.isfinite().all() and states.std() > 0))
"""


@on_linux
@marks.full_size
def test_a_1_7_gb_encoder_loads_and_encodes_in_600_mb(tmp_path):
    spec = importlib.util.spec_from_file_location("models", pack.ROOT / "benchmarks/models.py")
    spec.loader.exec_module(models := importlib.util.module_from_spec(spec))
    path = models.write_model(tmp_path / "model.gguf", models.MODELS["gemma2-2b"], "Q4_K_M")
    size = path.stat().st_size
    done = subprocess.run(
        [sys.executable, "-c", LIMITED, COMFYUI, pack.__file__, tmp_path, str(600_000_000)],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "2"},  # Each thread's stack counts too.
        capture_output=True,
        text=True,
    )
    path.unlink()
    assert size > 1.7e9 and done.stdout.split()[-2:] == ["2304", "True"], done.stderr[-2000:]


@on_linux
def test_a_model_larger_than_ram_and_swap_loads(unets):
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    blocks = memory // 140_000_000 + 1  # One of Flux's single blocks has 150 MB in Q8_0.
    real = dict(context_in_dim=4096, hidden_size=3072, num_heads=24, depth_single_blocks=blocks)
    tensors = {
        key: (tuple(weight.shape), Type.Q8_0 if weight.ndim == 2 else Type.F32)
        for key, weight in Flux(**FLUX | real, **BUILD).state_dict().items()
    }
    path = write_sparse(unets / "m.gguf", "flux", tensors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy.supported_models.Flux, "unet_extra_config", {})
        # The file is all zeros, which would be refused as damage.
        patch.setattr("lazygguf.damage.checks.FileCheck.report", lambda *_: None)
        (patcher,) = UnetLoaderGGUF().load_unet("m.gguf")
    path.unlink()
    assert patcher.model_size() > memory


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss"])
def test_the_legacy_patcher_may_write_to_every_dense_weight(name, encoders, monkeypatch):
    """Hook LoRAs do. With dynamic VRAM on, a model on the CPU still gets the legacy patcher."""
    CASES[name].install(encoders, monkeypatch)
    if hasattr(comfy, "memory_management"):
        monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True, raising=False)
    (clip,) = CLIPLoaderGGUF().load_clip("model.gguf", CASES[name].type)
    dense = [weight for weight in clip.patcher.model.parameters() if not is_quantized(weight)]
    assert dense and not any(map(is_mapped, dense))


def test_comfyuis_key_conversions_may_write_to_what_they_are_given(unets, monkeypatch):
    """`convert_diffusers_mmdit` does, unless dynamic VRAM is on."""
    Model.of(weights_of("flux"), "flux").quantized().write(unets / "m.gguf")
    written, load = [], comfy.sd.load_diffusion_model_state_dict

    def writing(weights, **options):
        written.extend(weight.mul_(1) for weight in weights.values() if not is_quantized(weight))
        return load(weights, **options)

    monkeypatch.setattr(comfy.sd, "load_diffusion_model_state_dict", writing)
    UnetLoaderGGUF().load_unet("m.gguf")
    assert written


def exhaust(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "place", ["lazygguf.weights.read.MappedFile", "comfy.ops.manual_cast.RMSNorm.__init__"]
)
def test_the_unet_loader_does_not_blame_the_file(place, unets, monkeypatch):
    Model.of(weights_of("wan"), "wan").quantized().write(unets / "m.gguf")
    monkeypatch.setattr(place, exhaust)
    with pytest.raises(OutOfMemory, match=r"^Out of memory while loading .*m\.gguf"):
        UnetLoaderGGUF().load_unet("m.gguf")


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("model.gguf", "comfy.sd.CLIP.load_sd"),
        ("model.gguf", "lazygguf.weights.text_encoder.pack_halves"),
        ("model.safetensors", "comfy.utils.load_torch_file"),
    ],
)
def test_the_clip_loader_does_not_blame_the_file(name, place, encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    (encoders / "model.safetensors").touch()
    monkeypatch.setattr(place, exhaust)
    with pytest.raises(OutOfMemory, match=rf"^Out of memory while loading .*{name}"):
        CLIPLoaderGGUF().load_clip(name, "stable_audio")


def test_a_full_gpu_stays_the_error_that_comfyui_knows(unets, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    Model.of(weights_of("wan"), "wan").quantized().write(unets / "m.gguf")
    monkeypatch.setattr(comfy.sd, "load_diffusion_model_state_dict", fail)
    with pytest.raises(torch.OutOfMemoryError):
        UnetLoaderGGUF().load_unet("m.gguf")
