"""The files that `lazygguf quantize` makes of full-size models, and the best mix for each card.

Nothing is written: a file's size follows from its tensors' shapes.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from common import ROOT, find_comfyui, import_folder, start_comfyui, table

import_folder("lazygguf", ROOT, run=False)

from lazygguf.container.writer import planned_size  # noqa: E402
from lazygguf.families.detect import FileKind  # noqa: E402
from lazygguf.quantize.model import Model, Weight  # noqa: E402
from lazygguf.quantize.planning import Options, plan  # noqa: E402
from lazygguf.quantize.types.mixes import BY_QUALITY  # noqa: E402
from models import FLUX_DEV, MODELS, Shape, tensor_shapes  # noqa: E402

SHOWN = ("Q8_0", "Q6_K", "Q4_K_M", "Q3_K_M")
CARDS_GIB = (4, 6, 8, 12, 16, 24)
SPARE_BYTES = {FileKind.ENCODER: 1.5 * 2**30, FileKind.DIFFUSION: 3 * 2**30}

ENCODERS = {
    "Gemma 2 2B": MODELS["gemma2-2b"],
    "Qwen3 4B": MODELS["qwen3-4b"],
    "T5-XXL": MODELS["t5-xxl"],
    "UMT5-XXL": MODELS["umt5-xxl"],
    "Qwen2.5-VL 7B": Shape("qwen2vl", "qwen_image", 28, 3584, 18944, 28, 4, 128, 152_064),
    "Gemma 3 12B": Shape("gemma3", "ltxv", 48, 3840, 15360, 16, 8, 256, 262_208),
    "Mistral Small 3 24B": Shape("llama", "flux2", 40, 5120, 32768, 32, 8, 128, 131_072),
}


def _model(kind: FileKind, shapes: dict[str, tuple[int, ...]]) -> Model:
    tensors = {k: torch.empty(s, dtype=torch.float16, device="meta") for k, s in shapes.items()}
    return Model("", kind, {}, {key: Weight.of(tensor) for key, tensor in tensors.items()})


def models() -> Iterator[tuple[str, Model]]:
    import comfy.ops
    from comfy.ldm.flux.model import Flux
    from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
    from comfy.ldm.wan.model import WanModel

    for name, shape in ENCODERS.items():
        shapes = {f"{root}{part}.weight": size for root, part, _, size in tensor_shapes(shape)}
        yield name, _model(FileKind.ENCODER, shapes)
    build = dict(device="meta", operations=comfy.ops.manual_cast)
    for name, network in {
        "Flux.1": Flux(**FLUX_DEV, depth=19, depth_single_blocks=38, **build),
        "Wan 14B": WanModel(dim=5120, ffn_dim=13824, num_heads=40, num_layers=40, **build),
        "Qwen-Image": QwenImageTransformer2DModel(**build),
    }.items():
        shapes = {key: tuple(weight.shape) for key, weight in network.state_dict().items()}
        yield name, _model(FileKind.DIFFUSION, shapes)


def row(name: str, model: Model) -> list[object]:
    sizes = {mix: planned_size(plan(model, Options(mix)).file) for mix in BY_QUALITY}
    rooms = [card * 2**30 - SPARE_BYTES[model.kind] for card in CARDS_GIB]
    best = [next((mix for mix in sizes if sizes[mix] <= room), "") for room in rooms]
    return [name, *(f"{sizes[mix] / 1e9:.1f}" for mix in SHOWN), *best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    start_comfyui(parser.parse_args().comfyui, "cpu")
    columns = ["Model", *(f"{mix}, GB" for mix in SHOWN), *(f"{n} GB card" for n in CARDS_GIB)]
    table("Sizes", columns, (row(*each) for each in models()))


if __name__ == "__main__":
    main()
