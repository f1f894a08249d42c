"""Trains a small Flux to draw a coloured shape, for benchmarks that need trained weights.

The model is ComfyUI's own class, and its file loads in stock ComfyUI. It has no VAE: a latent is
a picture of 32 by 32 pixels with each 2 by 2 of them as channels. It has no text encoder either: a
prompt is four words, each a fixed random vector.
"""

from __future__ import annotations

import argparse
import itertools
import math
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from common import find_comfyui, start_comfyui

SIDE, WIDTH = 32, 256
SIZES = dict(in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=WIDTH, patch_size=2)
SIZES |= dict(hidden_size=WIDTH, mlp_ratio=4.0, num_heads=2, depth=2, depth_single_blocks=4)
SIZES |= dict(axes_dim=[16, 56, 56], theta=10000, qkv_bias=True)
SIZES |= dict(guidance_embed=False, txt_ids_dims=[])

COLOURS = {"red": (1, 0, 0), "green": (0, 0.8, 0), "blue": (0.1, 0.3, 1), "yellow": (1, 0.9, 0)}
COLOURS |= {"pink": (1, 0.3, 0.9), "cyan": (0, 0.9, 0.9)}
GROUNDS = {"black": (0, 0, 0), "white": (1, 1, 1), "grey": (0.45, 0.45, 0.45)}
PLACES = {"left": (11, 16), "right": (21, 16), "top": (16, 11), "bottom": (16, 21)}
# How far a point lies outside the shape, in units of its radius.
SHAPES = {
    "circle": lambda x, y: torch.hypot(x, y) - 1,
    "square": lambda x, y: torch.maximum(x.abs(), y.abs()) - 0.85,
    "triangle": lambda x, y: torch.maximum(x.abs() * 0.87 - y * 0.5 - 0.5, y - 0.8),
    "cross": lambda x, y: torch.maximum(
        torch.minimum(x.abs(), y.abs()) - 0.3, torch.maximum(x.abs(), y.abs()) - 1
    ),
}

Prompt = tuple[str, ...]
PROMPTS: list[Prompt] = list(itertools.product(COLOURS, SHAPES, PLACES, GROUNDS))
random.Random(0).shuffle(PROMPTS)

# A flat shape is decided while there is still much noise, so most steps are spent there.
_SHIFT = 4

_WORDS = [*COLOURS, *SHAPES, *PLACES, *GROUNDS]
_VECTORS = torch.randn(len(_WORDS), WIDTH + 768, generator=torch.Generator().manual_seed(0))


def draw(prompt: Prompt, rng: random.Random) -> Tensor:
    """Return the latent of a prompt's picture, whose size and exact place are random."""
    colour, shape, place, ground = prompt
    radius, pixels = rng.uniform(7, 10), torch.arange(SIDE) + 0.5
    x, y = ((pixels - middle - rng.uniform(-2, 2)) / radius for middle in PLACES[place])
    cover = (0.5 - radius * SHAPES[shape](x[None], y[:, None])).clamp(0, 1)
    back, front = torch.tensor([(*GROUNDS[ground], 0.0), (*COLOURS[colour], 1.0)])[..., None, None]
    return functional.pixel_unshuffle(2 * torch.lerp(back, front, cover) - 1, 2)


def pictures_of(latents: Tensor) -> Tensor:
    """Return [pictures, height, width, 3] bytes."""
    rgb = functional.pixel_shuffle(latents, 2)[:, :3].movedim(1, -1)
    return (127.5 * (rgb + 1)).clamp(0, 255).byte()


def encode(prompts: list[Prompt]) -> tuple[Tensor, Tensor]:
    """Return the prompts' context and their pooled output."""
    vectors = _VECTORS[torch.tensor([[_WORDS.index(word) for word in each] for each in prompts])]
    return vectors[..., :WIDTH], vectors[..., WIDTH:].sum(1) / 2


def sample(patcher: Any, prompts: list[Prompt], seed: int, steps: int = 12) -> Tensor:
    """Draw the prompts with ComfyUI's sampler, and return their latents."""
    import comfy.sample

    context, pooled = encode(prompts)
    prompt, empty = [[context, {"pooled_output": pooled}]], torch.zeros(len(prompts), 16, 16, 16)
    noise = comfy.sample.prepare_noise(empty, seed)
    even = torch.linspace(1, 0, steps + 1)
    options = dict(sigmas=_SHIFT * even / (1 + (_SHIFT - 1) * even), disable_pbar=True)
    latents = comfy.sample.sample(
        patcher, noise, steps, 1.0, "euler", "simple", prompt, prompt, empty, **options
    )
    return patcher.model.process_latent_in(latents)


def _untrained() -> torch.nn.Module:
    import comfy.model_management
    from comfy.ldm.flux.model import Flux

    comfy.model_management.in_training = True  # Its fused RoPE has no gradient.
    model = Flux(**SIZES, dtype=torch.float32, device="cpu", operations=torch.nn)
    for key, weight in model.named_parameters():
        if "mod" in key or key.startswith("final_layer."):
            torch.nn.init.zeros_(weight)
    return model


def _orthogonalized(update: Tensor) -> Tensor:
    """Take Muon's Newton-Schulz steps. torch's own are in bfloat16, which most CPUs are slow in."""
    is_tall = len(update) > update.shape[1]
    x = functional.normalize(update.T if is_tall else update, dim=(0, 1))
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


def train(steps: int, batch: int = 16) -> dict[str, Tensor]:
    """Train by flow matching, and return the weights in bfloat16, as models are published."""
    torch.manual_seed(0)
    model, rng, losses = _untrained(), random.Random(0), []
    # Muon learns the blocks' matrices in far fewer steps than AdamW, which has all the rest.
    named = dict(model.named_parameters())
    matrices = [k for k, w in named.items() if "blocks" in k and w.ndim == 2 and "mod" not in k]
    momenta = {key: torch.zeros_like(named[key]) for key in matrices}
    rest = [weight for key, weight in named.items() if key not in momenta]
    optimizer = torch.optim.AdamW(rest, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        rate = min((step + 1) / 100, 0.5 + 0.5 * math.cos(math.pi * step / steps))
        optimizer.param_groups[0]["lr"] = 1e-3 * rate
        prompts = rng.choices(PROMPTS, k=batch)
        clean = torch.stack([draw(prompt, rng) for prompt in prompts])
        noise, sigma = (
            torch.randn_like(clean),
            (1.2 * torch.randn(batch) + math.log(_SHIFT)).sigmoid(),
        )
        noisy = torch.lerp(clean, noise, sigma[:, None, None, None])
        # Flux adds in place, to tensors that the way back needs.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            loss = functional.mse_loss(model(noisy, sigma, *encode(prompts)), noise - clean)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for key, momentum in momenta.items():
            update = _orthogonalized(momentum.lerp_(named[key].grad, 0.1))
            named[key].data.sub_(update, alpha=2e-4 * rate * max(update.shape) ** 0.5)
        losses.append(loss.item())
        if (step + 1) % 100 == 0:
            print(f"Step {step + 1} of {steps}: loss {sum(losses[-100:]) / 100:.4f}", flush=True)
    return {key: weight.bfloat16() for key, weight in model.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--steps", type=int, default=2500)
    args = parser.parse_args()
    start_comfyui(args.comfyui, "cpu")
    save_file(train(args.steps), args.output)


if __name__ == "__main__":
    main()
