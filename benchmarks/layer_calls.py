"""What one call of a Linear costs when its product is next to nothing: ours and ComfyUI's own."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

from lora import build, random_lora

from common import ROOT, find_comfyui, import_folder, race, start_comfyui, table

WIDTH, CALLS = 256, 300
LORAS = (0, 1, 4)


def stock(device: Any) -> Any:
    """Build a patcher over the layer that ComfyUI uses for weights which it casts or moves."""
    import comfy.model_patcher
    import comfy.ops
    import torch

    model = torch.nn.Sequential(comfy.ops.manual_cast.Linear(WIDTH, WIDTH, bias=False))
    model.load_state_dict({"0.weight": torch.randn(WIDTH, WIDTH)})
    return comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))


def ours(pack: Any, device: Any, matmul: str) -> Any:
    import torch

    from lazygguf.quant.tensor import with_params

    patcher = build(pack, device, WIDTH)
    layer = patcher.model[0]
    layer.weight = torch.nn.Parameter(with_params(layer.weight, matmul=matmul), False)
    return patcher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    start_comfyui(args.comfyui, args.device)
    import torch
    from comfy.model_management import load_models_gpu

    pack, x = import_folder("lazygguf", ROOT), torch.randn(1, 1, WIDTH, device=args.device)
    builders = {"stock": stock}
    builders |= {name: functools.partial(ours, pack, matmul=name) for name in ("exact", "int8")}
    patchers = {}
    with torch.inference_mode():
        for name, builder in builders.items():
            for count in LORAS:
                patchers[f"{name} {count}"] = patcher = builder(x.device)
                for _ in range(count):
                    patcher.add_patches(random_lora(WIDTH), 0.5)
        load_models_gpu(list(patchers.values()), force_full_load=True)
        calls = {name: functools.partial(each.model[0], x) for name, each in patchers.items()}
        times = race(calls, args.repeats, args.device, CALLS)
    rows = [[name, *(1e6 * times[f"{name} {count}"] for count in LORAS)] for name in builders]
    title = f"One token through {WIDTH} x {WIDTH} on {args.device}, in microseconds"
    table(title, ["", *(f"{count} LoRAs" for count in LORAS)], rows)


if __name__ == "__main__":
    main()
