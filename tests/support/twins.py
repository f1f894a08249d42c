"""A GGUF model and its dense twin in stock ComfyUI, to do the same things to."""

import sys

import comfy.hooks
import comfy.sd
import torch
from comfy_extras import nodes_hooks
from gguf import GGMLQuantizationType as Type

from lazygguf.loader import gguf_clip_loader
from lazygguf.nodes import CLIPLoaderGGUF, UnetLoaderGGUFAdvanced

from .diffusion import forward, lora_for, prompt, run, sample, stock_model, weights_of
from .files import Model, densified, error
from .originals import seeded
from .shrunk import CASES, conditioning, fitted, stock_clip

TEXT = "a red fox"


class Subject:
    """`both` is our model or encoder, and then the twin."""

    def __init__(self, name, both):
        self.name, self.both = name, both

    @classmethod
    def of_model(cls, name, unets, qtype=Type.Q8_0, *options):
        model = Model.of(weights_of(name), name).quantized(qtype)
        model.write(unets / "m.gguf")
        ours = UnetLoaderGGUFAdvanced().load_unet("m.gguf", *options)[0]
        return cls(name, (ours, stock_model(model.dense())))

    @classmethod
    def of_t5(cls, encoders, monkeypatch, qtype=Type.Q8_0):
        CASES["t5-base"].shrink_comfyui(monkeypatch)
        model = CASES["t5-base"].model()
        for name in [name for name in model.tensors if "attn_q" in name]:
            model.tensors[name] /= 4  # T5 leaves scaling its queries to the weights.
        path = model.quantized(qtype).write(encoders / "model.gguf")
        stock = stock_clip([densified(gguf_clip_loader(path))], "stable_audio")
        return cls("t5", (CLIPLoaderGGUF().load_clip("model.gguf", "stable_audio")[0], stock))

    def lora(self, seed):
        """For a diffusion model, it patches the biases too."""
        if self.name == "t5":
            return lora_for(self.both[1].cond_stage_model.state_dict(), seed, "text_encoders.")
        weights = weights_of(self.name)
        return lora_for(weights, seed) | {
            f"diffusion_model.{key[:-5]}.diff_b": seeded(f"{seed}{key}", bias.shape) / 9
            for key, bias in weights.items()
            if key.endswith(".bias")
        }

    def patched(self, lora, strength):
        load_lora = comfy.sd.load_lora_for_models
        if self.name == "t5":
            both = [load_lora(None, clip, lora, 0, strength)[1] for clip in self.both]
        else:
            both = [load_lora(model, None, lora, strength, 0)[0] for model in self.both]
        return Subject(self.name, both)

    @property
    def patcher(self):
        return self.both[0].patcher if self.name == "t5" else self.both[0]

    def as_loaded(self):
        if self.name != "t5":
            return forward(self.both[0], self.name)
        clip = self.both[0]
        return clip.cond_stage_model.encode_token_weights(fitted(clip.tokenize(TEXT)))[0]

    def run(self, which=0):
        model = self.both[which]
        if self.name != "t5":
            return run(model, self.name)
        return conditioning(model, fitted(model.tokenize(TEXT)))

    def check(self):
        found = self.run()
        assert error(found, self.run(1)) < 1e-5
        return found

    def with_hooks(self, which, strengths):
        """A hook LoRA steps through `strengths`. On a model, it and a second have half each."""
        scheduled = comfy.hooks.create_hook_lora(self.lora(2), 1, 1)
        keyframes = comfy.hooks.HookKeyframeGroup()
        for number, strength in enumerate(strengths):
            keyframes.add(comfy.hooks.HookKeyframe(strength, number / len(strengths)))
        scheduled.set_keyframes_on_hooks(keyframes)
        if self.name == "t5":
            set_hooks = nodes_hooks.SetClipHooks().apply_hooks
            (clip,) = set_hooks(self.both[which], True, False, scheduled)
            encoded = clip.encode_from_tokens_scheduled(fitted(clip.tokenize(TEXT)))
            assert len(encoded) == len(strengths)
            return torch.cat([cond for cond, _ in encoded])
        left = torch.arange(8).expand(1, 8, 8).lt(4).float()
        constant = comfy.hooks.create_hook_lora(self.lora(3), -0.7, 0)
        halves = [
            prompt(self.name, 1, hooks=scheduled, mask=left),
            prompt(self.name, 2, hooks=constant, mask=1 - left),
        ]
        return sample(self.both[which], self.name, halves)


def patched(patcher, *loras, strength=1.0):
    for lora in loras:
        patcher = comfy.sd.load_lora_for_models(patcher, None, lora, strength, 0)[0]
    return patcher


def as_other_packs_load(path, ops=None):
    """The calls of KJNodes' and Lora-Manager's loaders."""
    pack = next(module for name, module in sys.modules.items() if name.endswith("ComfyUI-GGUF"))
    weights, extra = pack.loader.gguf_sd_loader(path)
    options = {"custom_operations": ops or pack.ops.GGMLOps()}
    plain = comfy.sd.load_diffusion_model_state_dict(weights, options, metadata=extra["metadata"])
    return pack.nodes.GGUFModelPatcher.clone(plain)
