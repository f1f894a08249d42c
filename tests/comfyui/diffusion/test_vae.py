"""Load VAE (GGUF), against ComfyUI's own loader on the dense twin."""

import diffusers
import nodes
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.nodes import InspectGGUF, LoadVAEGGUF, UnetLoaderGGUF
from support import marks
from support.architectures import as_ggml_writes
from support.diffusion import weights_of
from support.files import Model, error
from support.logs import warnings_in
from support.originals import seeded
from support.vaes import round_trip, stock_vae, vae_weights


def load(name="v.gguf"):
    return LoadVAEGGUF().load(name)[0]


def prefixed(prefix, weights):
    return {prefix + key: weight for key, weight in weights.items()}


@pytest.mark.parametrize("name", marks.everyday(["wan", "taef1", "flux2"], ["wan", "taef1"]))
def test_as_calcuis_writes_it(name, vaes, caplog):
    halves = {key: weight.half() for key, weight in vae_weights(name).items()}
    Model.of({key: torch.atleast_1d(w) for key, w in halves.items()}, "pig").write(vaes / "v.gguf")
    save_file(halves, vaes / "v.safetensors")
    (stock,) = nodes.VAELoader().load_vae("v.safetensors")
    assert torch.equal(round_trip(load()), round_trip(stock)) and warnings_in(caplog) == []


@pytest.mark.parametrize("prefix", ["", "vae.", "first_stage_model."])
def test_as_stable_diffusion_cpp_writes_it(prefix, vaes, caplog):
    model, dense = as_ggml_writes(vae_weights("wan"))
    model.tensors = prefixed(prefix, model.tensors)
    model.write(vaes / "v.gguf")
    assert torch.equal(round_trip(load()), round_trip(stock_vae(dense)))
    assert warnings_in(caplog) == []


def test_the_vae_of_a_whole_checkpoint(vaes, caplog):
    vae, flux = vae_weights("wan"), prefixed("model.diffusion_model.", weights_of("flux"))
    Model.of(flux | prefixed("first_stage_model.", vae)).write(vaes / "v.gguf")
    assert torch.equal(round_trip(load()), round_trip(stock_vae(vae))) and not warnings_in(caplog)


@marks.matrix
def test_diffusers_names_with_packed_linears(vaes):
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, layers_per_block=2)
    blocks |= dict(up_block_types=["UpDecoderBlock2D"] * 4, block_out_channels=[128, 256, 512, 512])
    with torch.device("meta"):
        declared = diffusers.AutoencoderKL(**blocks).state_dict()
    model = Model.of({key: seeded(key, tuple(w.shape)) for key, w in declared.items()}).quantized()
    assert isinstance(model.tensors["decoder.mid_block.attentions.0.to_q.weight"], tuple)
    model.write(vaes / "v.gguf")
    assert torch.equal(round_trip(load()), round_trip(stock_vae(model.dense())))


@pytest.mark.parametrize("name", marks.everyday(["taef1", "wide wan"], ["taef1"]))
def test_what_quantize_makes(name, vaes, command, tmp_path):
    source, weights = tmp_path / "v.safetensors", vae_weights(name)
    save_file({key: weight.half() for key, weight in weights.items()}, source)
    assert command("quantize", source, "-o", vaes / "v.gguf")[0] == 0
    types = {info.qtype for info in read_gguf(vaes / "v.gguf").tensors.values()}
    assert types == {Type.Q8_0, Type.F16}
    assert (vaes / "v.gguf").stat().st_size < 0.6 * source.stat().st_size
    found = round_trip(load())
    assert 0 < error(found, round_trip(stock_vae(weights))) < 0.03
    exported = ("-o", vaes / "back.safetensors", "--dtype", "float32")
    assert command("export", vaes / "v.gguf", *exported)[0] == 0
    assert torch.equal(found, round_trip(nodes.VAELoader().load_vae("back.safetensors")[0]))


def test_a_release_of_a_vae_sends_it_to_its_node(command, tmp_path):
    save_file(vae_weights("taef1"), tmp_path / "v.safetensors")
    assert command("quantize", tmp_path / "v.safetensors", "--output-dir", tmp_path / "out")[0] == 0
    assert "`models/vae`, and load it with **Load VAE" in (tmp_path / "out/README.md").read_text()
    _, output, _ = command("compare", tmp_path / "v.safetensors", tmp_path / "out/v-Q8_0.gguf")
    assert "Q8_0" in output


def test_quantize_refuses_a_vae_that_comfyui_would_not_load(command, tmp_path):
    with torch.device("meta"):
        declared = diffusers.AutoencoderKLWan(base_dim=8).state_dict()
    save_file({key: torch.ones(w.shape) for key, w in declared.items()}, tmp_path / "v.safetensors")
    status, _, errors = command("quantize", tmp_path / "v.safetensors", "-o", tmp_path / "v.gguf")
    assert status == 1 and "would not detect a VAE" in errors


def test_missing_and_unused_tensors(vaes, caplog):
    Model.of(vae_weights("wan")).without(r"decoder\.conv1\.bias").write(vaes / "v.gguf")
    with pytest.raises(GGUFError, match=r"v\.gguf.*missing the weights decoder\.conv1\.bias"):
        load()
    more = {"newer_part.weight": torch.ones(4), "loss.logvar": torch.ones(1)}
    Model.of(vae_weights("wan") | more).write(vaes / "more.gguf")
    load("more.gguf")
    (warning,) = warnings_in(caplog)
    assert "no place for newer_part.weight, which" in warning


def test_a_decoder_alone_decodes_and_refuses_to_encode(vaes):
    Model.of(vae_weights("taef1")).without("encoder").write(vaes / "v.gguf")
    latent, vae = seeded("latent", (1, 16, 4, 4)), load()
    assert torch.equal(vae.decode(latent), stock_vae(vae_weights("taef1")).decode(latent))
    with pytest.raises(GGUFError, match="missing the weights of taesd_encoder"):
        round_trip(vae)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_damaged_weight_is_named(is_packed, vaes):
    model, name = Model.of(vae_weights("wan")), "decoder.middle.1.proj.weight"
    model.tensors[name] = model.tensors[name].reshape(32, 32).copy()
    if is_packed:
        model.quantized().tensors[name][0][5] = 0xFF
    else:
        model.tensors[name][5] = np.nan
    model.write(vaes / "v.gguf")
    with pytest.raises(GGUFError, match=rf"v\.gguf.*{name}") as refusal:
        load()
    assert "could not build" not in str(refusal.value)


def test_each_file_is_sent_to_its_node(vaes, unets):
    Model.of(weights_of("flux"), "flux").write(vaes / "flux.gguf")
    with pytest.raises(GGUFError, match=r"a diffusion model, not a VAE.*Unet Loader"):
        load("flux.gguf")
    path = Model.of(vae_weights("taef1")).write(unets / "v.gguf")
    with pytest.raises(GGUFError, match=r"a VAE, not a diffusion.*models/vae.*Load VAE \(GGUF\)"):
        UnetLoaderGGUF().load_unet("v.gguf")
    path.rename(vaes / "v.gguf")
    report = " ".join(InspectGGUF().inspect("v.gguf")[0].replace(":", "").split())
    assert "Node Load VAE (GGUF)" in report and "Loads yes" in report and "Move it" not in report
