"""What four rank-32 LoRAs add to a 3072 x 3072 Q4_K Linear at 1024 tokens, through the patcher."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import ROOT, find_comfyui, import_folder, race, start_comfyui, table

WIDTH, RANK, TOKENS = 3072, 32, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--peer", type=Path, help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=31)
    args = parser.parse_args()
    start_comfyui(args.comfyui, args.device)
    import comfy.model_patcher
    import torch
    from comfy.weight_adapter import LoRAAdapter
    from gguf import GGMLQuantizationType as Type

    packs = {"lazygguf": import_folder("lazygguf", ROOT)}
    packs |= {"ComfyUI-GGUF": import_folder("peer", args.peer)} if args.peer else {}
    from lazygguf.quant.samples import random_rows

    torch.set_grad_enabled(False)
    device, x = torch.device(args.device), torch.randn(TOKENS, WIDTH, device=args.device)
    factors = [
        (torch.randn(WIDTH, RANK).half() / 50, torch.randn(RANK, WIDTH).half() / 50)
        for _ in range(4)
    ]

    load_seconds: dict[str, float] = {}

    def layer(name: str, loras: int) -> Callable[[], Any]:
        pack, data, shape = (
            packs[name],
            torch.from_numpy(random_rows(Type.Q4_K, WIDTH, WIDTH)),
            torch.Size((WIDTH, WIDTH)),
        )
        if name == "lazygguf":
            weight = pack.ops.GGMLTensor.pack(data, Type.Q4_K, shape)
        else:
            weight = pack.ops.GGMLTensor(data, tensor_type=Type.Q4_K, tensor_shape=shape)
        model = torch.nn.Sequential(pack.ops.GGMLOps().Linear(WIDTH, WIDTH, bias=False))
        model.load_state_dict({"0.weight": weight}, strict=False)
        patcher = pack.nodes.GGUFModelPatcher.clone(
            comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))
        )
        for up, down in factors[:loras]:
            patcher.add_patches(
                {"0.weight": LoRAAdapter(set(), (up, down, None, None, None, None))}
            )
        start = time.perf_counter()
        patcher.load(device, full_load=True)
        torch.get_device_module(device).synchronize()
        load_seconds[name] = time.perf_counter() - start
        return lambda: patcher.model(x)

    # This compiles the kernel that patching uses, so that the timed load does not.
    layer("lazygguf", 4)
    layers = {f"{name} {loras}": layer(name, loras) for name in packs for loras in (0, 4)}
    assert not any(torch.allclose(layers[f"{name} 0"](), layers[f"{name} 4"]()) for name in packs)
    times = race(layers, args.repeats, args.device)
    pairs = {name: (times[f"{name} 0"], times[f"{name} 4"]) for name in packs}
    rows = [
        [name, 1e3 * plain, 1e3 * four, f"{four / plain - 1:.0%}", 1e3 * load_seconds[name]]
        for name, (plain, four) in pairs.items()
    ]
    columns = ["", "No LoRA, ms", "Four LoRAs, ms", "Added", "Patching at load, ms"]
    table(f"float32 on {args.device}", columns, rows)


if __name__ == "__main__":
    main()
