"""Workflows on a real server, through its API."""

import json
import os
import re
import shutil
from pathlib import Path

import comfy.clip_model
import comfy.ops
import gguf
import psutil
import pytest
import torch
from comfy.ldm.flux.model import Flux
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

import lazygguf
from lazygguf.dequant import dequantize_tensor
from lazygguf.loader import gguf_sd_loader
from lazygguf.quant.samples import random_rows
from lazygguf.quantize.demo import write_gguf
from support import marks
from support.damage import DAMAGED
from support.diffusion import BUILD, FLUX, lora_for, weights_of
from support.files import Model, random_t5_base
from support.manual import read
from support.originals import FIXTURES, seeded
from support.pack import ROOT
from support.places import COMFYUI
from support.server import DIFFERENCE, PACK_FOLDER, TEMPLATES, files_of, node, serving, workflow
from support.sources import t5_base
from support.versions import comfyui_lacks

T5 = "random-t5-base.gguf"

# A node for the tests alone, which runs out of memory inside a packed layer.
EXHAUST = """
import torch
class Exhaust:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"clip": ("CLIP",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    def run(self, clip):
        def fail(*_):
            raise torch.OutOfMemoryError("out of memory")
        layer = clip.cond_stage_model.t5base.transformer.encoder.block[3].layer[0].SelfAttention.k
        with layer.register_forward_hook(fail):
            clip.encode("a")
NODE_CLASS_MAPPINGS = {"Exhaust": Exhaust}
"""

# Three more: a file's name as an output, and one step of a Wan model and a prompt for it.
LINKS = """
import comfy.model_management, torch
class Name:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"name": ("STRING",)}})
    RETURN_TYPES, FUNCTION = ("*",), "run"
    def run(self, name):
        return (name,)
class Step:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",)}})
    RETURN_TYPES, FUNCTION = ("*",), "run"
    def run(self, model):
        comfy.model_management.load_models_gpu([model])
        x, t, context = torch.ones(1, 16, 1, 2, 2), torch.ones(1), torch.ones(1, 5, 4096)
        return (str(model.model.diffusion_model(x, t, context)),)
class Prompt:
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"
    def run(self):
        return ([[torch.ones(1, 5, 4096), {}]],)
NODE_CLASS_MAPPINGS = {"Name": Name, "Step": Step, "Prompt": Prompt}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("server")
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes/exhaust.py").write_text(EXHAUST)
    (base / "custom_nodes/links.py").write_text(LINKS)
    (base / "custom_nodes/difference.py").write_text(DIFFERENCE)
    with serving(base) as running:
        yield running
    shutil.rmtree(base)


@pytest.fixture(scope="module")
def t5(server):
    path = server.base / "models/text_encoders" / T5
    return random_t5_base().quantized().write(path)


def encoding(name=T5, text="a red fox", strength=None):
    graph = {
        "1": node("CLIPLoaderGGUF", clip_name=name, type="stable_audio"),
        "3": node("PreviewAny", source=["2", 0]),
    }
    if strength is not None:
        graph["4"] = node("UnetLoaderGGUF", unet_name="small.gguf")
        graph["5"] = node(
            "LoraLoader",
            model=["4", 0],
            clip=["1", 0],
            lora_name="t5.safetensors",
            strength_model=0.0,
            strength_clip=strength,
        )
    return graph | {
        "2": node("CLIPTextEncode", text=text, clip=["1", 0] if strength is None else ["5", 1])
    }


def shown(outputs):
    (text,) = outputs["3"]["text"]
    assert "tensor" in text and "nan" not in text
    return text


def one_block_flux(path):
    """At Flux's real width, which ComfyUI 0.8.0 insists on."""
    real = dict(context_in_dim=4096, hidden_size=3072, num_heads=24)
    weights, model = Flux(**FLUX | real, **BUILD).state_dict(), Model("flux")
    for key, value in weights.items():
        is_matrix = value.ndim == 2
        model.tensors[key] = (
            (random_rows(Type.Q4_0, *value.shape), Type.Q4_0)
            if is_matrix
            else seeded(key, value.shape).numpy()
        )
    model.write(path)
    return weights


def test_the_nodes_and_templates_are_served(server):
    known = server.call("/object_info")
    assert {known[name]["python_module"] for name in lazygguf.NODE_CLASS_MAPPINGS} == {
        f"custom_nodes.{PACK_FOLDER}"
    }
    assert sorted(server.call("/workflow_templates")[PACK_FOLDER]) == sorted(TEMPLATES.values())


@marks.full_size
def test_real_t5_base_from_the_repositorys_workflow(server):
    path = server.base / "models/text_encoders/t5-base-Q8_0.gguf"
    path.unlink(missing_ok=True)
    write_gguf(t5_base(), path)
    assert shown(server.run(workflow("encode_t5")))
    assert re.search(
        rf"{path.name}: T5 v1.0, Q8_0 F32, 116.54 MB, (llvm|torch) kernel on cpu", server.log()
    )


def test_a_caller_gets_each_warning_of_a_run(server):
    models = server.base / "models"
    wan = weights_of("wan")
    Model.of(wan | {"newer.weight": torch.ones(4)}).write(models / "diffusion_models/newer.gguf")
    more = {"ref_conv.weight": torch.ones(128, 16, 2, 2), "ref_conv.bias": torch.ones(128)}
    Model.of(wan | more).write(models / "diffusion_models/with_ref.gguf")
    lora = {key: torch.atleast_1d(each) for key, each in lora_for(wan | more, 1).items()}
    Model.of(lora).write(models / "loras/ref.gguf")

    def warnings_of(unet):
        strengths = dict(strength_model=1.0, strength_clip=1.0)
        graph = {
            "1": node("UnetLoaderGGUF", unet_name=unet),
            "2": node("LoadLoraGGUF", lora_name="ref.gguf", model=["1", 0], **strengths),
            "3": node("Step", model=["2", 0]),
            "4": node("PreviewAny", source=["3", 0]),
        }
        prompt_id = server.submit(graph)
        history = server.finish(prompt_id)
        assert history["status"]["completed"] and history["outputs"].keys() <= {"4"}
        return sorted(server.call(f"/lazygguf/warnings/{prompt_id}"), key=lambda each: each["node"])

    first = warnings_of("newer.gguf")
    assert [(each["node"], each["type"]) for each in first] == [
        ("1", "UnetLoaderGGUF"),
        ("2", "LoadLoraGGUF"),
    ]
    assert first[0]["message"].startswith("newer.gguf: ") and "ref_conv" in first[1]["message"]
    assert warnings_of("newer.gguf") == first  # From ComfyUI's cache.
    assert warnings_of("with_ref.gguf") == []
    with pytest.raises(AssertionError, match="No run of this id"):
        server.call("/lazygguf/warnings/unknown")


def test_every_node_has_an_api_example_and_its_id_in_the_manual():
    linked = dict(re.findall(r"`(\w+)` \| \[\w+\.json\]\(api/(\w+)", read("docs/headless.md")))
    assert linked.keys() == lazygguf.NODE_CLASS_MAPPINGS.keys()
    for node_id, name in linked.items():
        assert node_id in [each["class_type"] for each in workflow(name).values()]


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "docs/api").glob("*.json")))
def test_the_api_workflows_validate(name, server):
    if name == "train_lora" and "bypass_mode" not in str(server.call("/object_info/TrainLoraNode")):
        comfyui_lacks("bypass_mode")
    (server.base / "input/example.png").touch()
    for file, folder in files_of(name).items():
        (server.base / "models" / folder / file).touch()
    response = server.call("/prompt", {"prompt": workflow(name)})
    assert response["node_errors"] == {}
    server.finish(response["prompt_id"])


@marks.full_size
@marks.oldest
def test_a_workflow_written_for_comfyui_gguf(server):
    """At T5-XXL's real size, since a server cannot be given a shrunken config."""
    models = server.base / "models"
    save_file(
        lora_for(one_block_flux(models / "diffusion_models/flux.gguf"), 1),
        models / "loras/flux.safetensors",
    )
    t5 = Model.fixture("t5").with_blocks(24).set(embedding_length=4096)
    shapes = {
        "token_embd": (32128, 4096),
        "ffn_down": (4096, 10240),
        "ffn_(up|gate)": (10240, 4096),
        "attn_[qkvo]\\.": (4096, 4096),
    }
    blocks = {
        pattern: (random_rows(Type.IQ1_S, *shape), Type.IQ1_S) for pattern, shape in shapes.items()
    }
    t5.resized({"norm": lambda s: (4096,), "rel_b": lambda s: (32, 64)})
    t5.tensors |= {
        name: data
        for name in t5.tensors
        for pattern, data in blocks.items()
        if re.search(pattern, name)
    }
    t5.write(models / "text_encoders/t5xxl.gguf")
    config = json.loads((COMFYUI / "comfy/sd1_clip_config.json").read_text())
    clip_l = comfy.clip_model.CLIPTextModel(
        config, torch.float16, "meta", comfy.ops.manual_cast
    ).state_dict()
    save_file(
        {key: (torch.randn(value.shape) / 40).half() for key, value in clip_l.items()},
        models / "text_encoders/l.safetensors",
    )
    graph = {
        "1": node(
            "UnetLoaderGGUFAdvanced",
            unet_name="flux.gguf",
            dequant_dtype="default",
            patch_dtype="default",
            patch_on_device=False,
        ),
        "2": node(
            "DualCLIPLoaderGGUF", clip_name1="t5xxl.gguf", clip_name2="l.safetensors", type="flux"
        ),
        "3": node(
            "LoraLoader",
            model=["1", 0],
            clip=["2", 0],
            lora_name="flux.safetensors",
            strength_model=0.8,
            strength_clip=0.8,
        ),
        "4": node("CLIPTextEncode", text="a red fox", clip=["3", 1]),
        "5": node("EmptySD3LatentImage", width=64, height=64, batch_size=1),
        "6": node(
            "KSampler",
            model=["3", 0],
            positive=["4", 0],
            negative=["4", 0],
            latent_image=["5", 0],
            seed=1,
            steps=2,
            cfg=1.0,
            sampler_name="euler",
            scheduler="simple",
            denoise=1.0,
        ),
        "7": node("SaveLatent", samples=["6", 0], filename_prefix="flux"),
    }
    (saved,) = server.run(graph)["7"]["latents"]
    latent = load_file(server.base / "output" / saved["filename"])["latent_tensor"]
    assert latent.shape == (1, 16, 8, 8) and latent.isfinite().all() and latent.std() > 0


def test_calibration_adds_up_over_runs_and_outlasts_comfyuis_cache(server):
    save_file(weights_of("wan"), server.base / "models/diffusion_models/wan.safetensors")
    model = {
        "stock": node("UNETLoader", unet_name="wan.safetensors", weight_dtype="default"),
        "model": node("CalibrateModelGGUF", model=["stock", 0]),
    }

    def sampling(seed):
        links = dict(model=["model", 0], positive=["text", 0], negative=["text", 0])
        settings = dict(steps=2, cfg=1.0, sampler_name="euler", scheduler="simple", denoise=1.0)
        return model | {
            "text": node("Prompt"),
            "empty": node("EmptyHunyuanLatentVideo", width=32, height=32, length=1, batch_size=1),
            "sampler": node("KSampler", latent_image=["empty", 0], seed=seed, **links, **settings),
        }

    def saved(graph, **after):
        inputs = dict(model=["model", 0], filename_prefix="calibrated/wan", **after)
        return server.run(graph | {"save": node("SaveImatrixGGUF", **inputs)})["save"]["text"][0]

    assert saved(sampling(1), after=["sampler", 0]).endswith("from 2 model calls")
    assert saved(model).endswith("from 2 model calls")
    server.call("/free", {"unload_models": True, "free_memory": True})
    server.run(
        sampling(2) | {"end": node("SaveLatent", samples=["sampler", 0], filename_prefix="w")}
    )
    assert saved(model).endswith("from 4 model calls")


def test_a_file_replaced_under_its_name_is_loaded_anew(server, t5):
    path = Path(shutil.copy(t5, t5.with_name("replaced.gguf")))
    first = shown(server.run(encoding(path.name)))
    newer = Path(shutil.copy(t5, server.base / "newer"))
    (norm,) = [
        t for t in gguf.GGUFReader(newer, "r+").tensors if t.name == "enc.output_norm.weight"
    ]
    norm.data[:] *= 2
    norm.data.flush()
    shutil.copystat(path, newer)
    newer.replace(path)
    assert shown(server.run(encoding(path.name))) != first


@pytest.mark.parametrize(
    "kind", marks.everyday(["encoder", "diffusion model"], ["diffusion model"])
)
def test_a_file_whose_name_arrives_over_a_link_is_loaded_anew(kind, server, tmp_path):
    if kind == "encoder":
        folder, model, weight = "text_encoders", random_t5_base(), "enc.output_norm.weight"
        graph = encoding()
        graph["1"]["inputs"]["clip_name"] = ["name", 0]
    else:
        folder, model, weight = "diffusion_models", Model.of(weights_of("wan")), "head.head.bias"
        graph = {
            "1": node("UnetLoaderGGUF", unet_name=["name", 0]),
            "2": node("Step", model=["1", 0]),
            "3": node("PreviewAny", source=["2", 0]),
        }
    graph["name"] = node("Name", name="linked.gguf")
    path, seen = server.base / "models" / folder / "linked.gguf", []
    # As by `mv`, and as by `cp` of a larger file, a smaller one and one of the same size.
    steps = [(shutil.move, Type.Q8_0), (shutil.move, Type.Q8_0), (shutil.copyfile, Type.F16)]
    for put, qtype in [*steps, (shutil.copyfile, Type.Q4_0), (shutil.copyfile, Type.Q4_0)]:
        model.tensors[weight] = model.tensors[weight] * 2
        newer = Model(model.architecture, model.metadata, dict(model.tensors)).quantized(qtype)
        put(newer.write(tmp_path / "newer.gguf"), path)
        seen.append(shown(server.run(graph)))
    assert len(set(seen)) == 5
    loads = server.log().count("lazygguf: linked.gguf")
    shutil.copy(FIXTURES / "mmproj/gemma3.gguf", path.with_name("unrelated.gguf"))
    server.run(graph)  # Wholly from the cache, for which ComfyUI 0.8 reports no outputs.
    assert server.log().count("lazygguf: linked.gguf") == loads >= 5
    graph["name"] = node("Name", name=Path(shutil.copy(path, path.with_name("same.gguf"))).name)
    assert shown(server.run(graph)) == seen[-1]


def test_recovery_after_a_refusal_a_cancel_and_a_lack_of_memory(server, t5):
    expected = shown(server.run(encoding()))

    def recovers():
        server.run(encoding(text="another prompt, to empty the cache"))
        return shown(server.run(encoding())) == expected

    shutil.copy(FIXTURES / "gemma2.gguf", t5.with_name("tiny.gguf"))
    assert "tiny.gguf" in server.failure(encoding("tiny.gguf")) and recovers()
    prompt = server.submit(encoding(text="fox " * 2000))
    server.until(lambda: server.call("/queue")["queue_running"])
    server.until(lambda: server.call("/interrupt", {}) or server.call(f"/history/{prompt}"))
    assert (
        server.finish(prompt)["status"]["messages"][-1][0] == "execution_interrupted" and recovers()
    )
    assert (
        "out of memory"
        in server.failure({"1": encoding()["1"], "2": node("Exhaust", clip=["1", 0])})
        and recovers()
    )


@marks.full_size
@marks.oldest
def test_save_as_gguf_bakes_a_lora_in_and_can_be_cancelled(server):
    """From real t5-base in the stock loader, so the tokenizer is ComfyUI's."""
    models, output = server.base / "models", server.base / "output"
    (models / "text_encoders/t5.safetensors").symlink_to(t5_base() / "model.safetensors")
    Model.of(weights_of("wan")).quantized().write(models / "diffusion_models/small.gguf")
    layer = "t5base.transformer.encoder.block.{}.layer.0.SelfAttention.v.weight"
    weights = {layer.format(n): torch.empty(768, 768) for n in range(12)}
    lora = lora_for(weights, 1, "text_encoders.") | lora_for(weights_of("wan"), 1)
    save_file(lora, models / "loras/both.safetensors")
    strengths = dict(strength_model=1.0, strength_clip=8.0)
    graph = {
        "clip": node("CLIPLoader", clip_name="t5.safetensors", type="stable_audio"),
        "model": node("UnetLoaderGGUF", unet_name="small.gguf"),
        "lora": node(
            "LoraLoader",
            model=["model", 0],
            clip=["clip", 0],
            lora_name="both.safetensors",
            **strengths,
        ),
    }

    def saving(mix, **inputs):
        return graph | {
            "save": node("SaveAsGGUF", type=mix, filename_prefix="t", clip=["lora", 1], **inputs)
        }

    prompt = server.submit(saving("Q4_K_M", calibrate=True))
    server.until(lambda: list(output.glob(".lazygguf-*.partial")))
    server.call("/interrupt", {})
    assert server.finish(prompt)["status"]["messages"][-1][0] == "execution_interrupted"
    assert list(output.glob("*gguf*")) == []

    (text,) = server.run(saving("Q8_0", model=["lora", 0]))["save"]["text"]
    unet, encoder = (line.split(",")[0] for line in text.splitlines())
    assert reloads_as_merged(output / unet, models / "diffusion_models/small.gguf", lora)
    shutil.move(output / encoder, models / "text_encoders")
    graph["saved"] = node("CLIPLoaderGGUF", clip_name=encoder, type="stable_audio")
    for name, clip in (("a", ["saved", 0]), ("b", ["clip", 0]), ("merged", ["lora", 1])):
        graph[name] = node("CLIPTextEncode", text="a red fox asleep on a stone", clip=clip)
    graph |= {f"{name} error": node("Difference", a=[name, 0], b=["merged", 0]) for name in "ab"}
    outputs = server.run(graph)
    assert outputs["a error"]["error"][0] < 0.02 and outputs["b error"]["error"][0] > 0.05


def reloads_as_merged(saved, base, lora):
    """Q8_0 is within half a step of 1/127 of a block's largest value."""
    found, key = Model.read(saved).dense(), "blocks.1.ffn.0"
    up, down = (lora[f"diffusion_model.{key}.lora_{half}.weight"] for half in ("up", "down"))
    merged = (
        dequantize_tensor(gguf_sd_loader(base)[0][f"{key}.weight"], torch.float32) + up @ down / 2
    )
    return (found[f"{key}.weight"] - merged).abs().max() < merged.abs().max() / 200


def usage_of(process):
    """Its own bytes, and the files that it has open or, if they are models, mapped.

    On Linux, USS also counts a file's page while no other process maps it, so others move it.
    """
    memory, files = process.memory_full_info(), len(process.open_files())
    if not psutil.LINUX:
        return memory.uss, files
    maps = [each for each in process.memory_maps(grouped=False) if ".gguf" in each.path]
    return memory.rss - memory.shared, files + len(maps)


@marks.full_size
def test_many_cycles_leave_memory_and_open_files_flat(server, t5):
    """Each loads, encodes, applies a LoRA and unloads, beside a bad file."""
    Model.of(weights_of("wan")).quantized().write(
        server.base / "models/diffusion_models/small.gguf"
    )
    weights = {
        f"t5base.transformer.encoder.block.{n}.layer.0.SelfAttention.v.weight": torch.empty(
            768, 768
        )
        for n in range(12)
    }
    save_file(lora_for(weights, 1, "text_encoders."), server.base / "models/loras/t5.safetensors")
    process, cases, results, usage = (
        psutil.Process(server.process.pid),
        list(DAMAGED.values()),
        [],
        [],
    )
    cycles = int(os.environ.get("LAZYGGUF_CYCLES", "12"))
    for cycle in range(cycles):
        data, message = cases[cycle % len(cases)]
        t5.with_name("bad.gguf").write_bytes(data)
        assert re.search(message, server.failure(encoding("bad.gguf")))
        results.append([shown(server.run(encoding(strength=strength))) for strength in (None, 1.0)])
        usage.append(usage_of(process))
        server.call("/free", {"unload_models": True, "free_memory": True})
    assert results[0][0] != results[0][1] and all(result == results[0] for result in results)
    assert server.log().count(f"{T5}: T5") >= cycles
    early, late = (
        max(usage[start : start + cycles // 4]) for start in (cycles // 4, cycles - cycles // 4)
    )
    print(f"{cycles} cycles: {early} early and {late} late (bytes, open files)")
    assert late[0] - early[0] < 100e6 and late[1] <= early[1], usage
