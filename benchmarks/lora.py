"""What four rank-32 LoRAs cost on Q4_K Linears of 3072 x 3072: in a pass, at load and to change."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))  # Portable ComfyUI's Python leaves it out.
from common import ROOT, find_comfyui, import_folder, race, start_comfyui, table

LAYERS, WIDTH, LORAS, RANK, TOKENS = 4, 3072, 4, 32, 1024
COLUMNS = ("Pass, no LoRA", "Pass, four LoRAs", "Load with them", "Change their strength")


def build(pack: Any, device: Any, width: int = WIDTH) -> Any:
    """Build a patcher over a sequence of the pack's layers."""
    import comfy.model_patcher
    import torch
    from gguf import GGMLQuantizationType as Type

    from lazygguf.quant.samples import random_rows

    model, shape = torch.nn.Sequential(), torch.Size((width, width))
    for _ in range(LAYERS):
        data = torch.from_numpy(random_rows(Type.Q4_K, width, width))
        if pack.__name__ == "lazygguf":
            weight = pack.ops.GGMLTensor.pack(data, Type.Q4_K, shape)
        else:
            weight = pack.ops.GGMLTensor(data, tensor_type=Type.Q4_K, tensor_shape=shape)
        model.append(pack.ops.GGMLOps().Linear(width, width, bias=False))
        model[-1].load_state_dict({"weight": weight}, strict=False)
    plain = comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))
    return pack.nodes.GGUFModelPatcher.clone(plain)


def random_lora(width: int = WIDTH) -> dict[str, Any]:
    import torch
    from comfy.weight_adapter import LoRAAdapter

    def adapter() -> Any:
        up, down = (torch.randn(shape).half() / 50 for shape in ((width, RANK), (RANK, width)))
        return LoRAAdapter(set(), (up, down, None, None, None, None))

    return {f"{layer}.weight": adapter() for layer in range(LAYERS)}


def contenders(pack: Any, loras: list[Any], x: Any, repeats: int) -> list[Callable[[], object]]:
    """Return a contender for each of the columns."""
    from comfy.model_management import load_models_gpu

    loaded = []  # ComfyUI unloads a patcher that nothing else holds.

    def load(base: Any, strength: float | None) -> Any:
        """Add the LoRAs and load the model, as LoRA loaders and then a sampler do."""
        patcher = base
        for lora in loras if strength else ():
            patcher = patcher.clone()
            patcher.add_patches(lora, strength)
        load_models_gpu([patcher], force_full_load=True)
        loaded.append(patcher)
        return patcher

    plain, patched, changing = (load(build(pack, x.device), s) for s in (None, 1.0, None))
    assert not plain.model[0](x).allclose(patched.model[0](x))
    unloaded = [build(pack, x.device) for _ in range(repeats + 1)]
    strengths = itertools.cycle((0.5, 1.0))
    return [
        lambda: [layer(x) for layer in plain.model],
        lambda: [layer(x) for layer in patched.model],
        lambda: load(unloaded.pop(), 1.0),
        lambda: load(changing, next(strengths)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--peer", type=Path, help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    start_comfyui(args.comfyui, args.device)
    import torch

    packs = {"lazygguf": import_folder("lazygguf", ROOT)}
    packs |= {"ComfyUI-GGUF": import_folder("peer", args.peer)} if args.peer else {}
    torch.set_grad_enabled(False)
    x, loras = torch.randn(TOKENS, WIDTH, device=args.device), [random_lora() for _ in range(LORAS)]
    timed = {
        f"{name}: {column}": contender
        for name, pack in packs.items()
        for column, contender in zip(COLUMNS, contenders(pack, loras, x, args.repeats), strict=True)
    }
    times = race(timed, args.repeats, args.device, calls=1)
    rows = []
    for name in packs:
        seconds = [times[f"{name}: {column}"] for column in COLUMNS]
        rows.append([name, *(1e3 * each for each in seconds), f"{seconds[3] / seconds[1]:.1%}"])
    title = f"{LAYERS} layers, {TOKENS} tokens, float32 on {args.device}, in milliseconds"
    table(title, ["", *COLUMNS, "Change / pass"], rows)


if __name__ == "__main__":
    main()
