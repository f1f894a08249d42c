"""One step of a transformer of Flux's width, with random weights, through each pack's node."""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))  # Portable ComfyUI's Python leaves it out.
from common import (
    ROOT,
    backends_on,
    find_comfyui,
    forcing,
    import_folder,
    race,
    start_comfyui,
    table,
)

# Flux has 19 double blocks and twice as many single ones. In bfloat16, one and two take this much.
DEPTH, BYTES_PER_DEPTH = 19, 1.25e9


def write_flux(path: Path, depth: int, quant: str) -> None:
    import comfy.ops
    import gguf
    import numpy as np
    from comfy.ldm.flux.model import Flux

    from lazygguf.quant.samples import random_rows
    from models import FLUX_DEV

    model = Flux(
        **FLUX_DEV,
        **dict(depth=depth, depth_single_blocks=2 * depth),
        **dict(device="meta", operations=comfy.ops.manual_cast),
    )
    writer, qtype = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType[quant]
    blocks: dict[tuple[int, ...], np.ndarray] = {}  # Layers of one shape share their bytes.
    for name, weight in model.state_dict().items():
        shape = tuple(weight.shape)
        if len(shape) == 2 and shape[1] % 256 == 0:
            if shape not in blocks:
                blocks[shape] = random_rows(qtype, *shape)
            writer.add_tensor(name, blocks[shape], raw_dtype=qtype)
        else:
            mean = 1 if "norm" in name else 0
            values = np.random.default_rng(0).normal(mean, 0.02, shape)
            writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _depth_that_fits() -> int:
    """So that the dense model stays on the GPU too, and RAM can hold it."""
    import comfy.model_management as management
    import torch

    vram = management.get_free_memory(management.get_torch_device()) - 2.5e9
    ram = management.get_free_memory(torch.device("cpu")) / 2
    return max(1, min(DEPTH, int(min(vram, ram) / BYTES_PER_DEPTH)))


def _stepper(patcher: Any, size: int) -> Callable[[], Any]:
    import comfy.model_management
    import torch

    comfy.model_management.load_models_gpu([patcher], force_full_load=True)
    generator = torch.Generator().manual_seed(0)
    latent, context, pooled = (
        torch.randn(shape, generator=generator).to(patcher.load_device)
        for shape in ((1, 16, size // 8, size // 8), (1, size // 2, 4096), (1, 768))
    )
    sigma = torch.tensor([0.5], device=patcher.load_device)
    return lambda: patcher.model.apply_model(latent, sigma, c_crossattn=context, y=pooled)


def in_comfyuis_int8(weights: dict[str, Any]) -> dict[str, Any]:
    """Convert the layers that our int8 takes to ComfyUI's own int8, as its files have them."""
    import torch
    from comfy_kitchen.tensor import TensorWiseINT8Layout

    from lazygguf.dequant import dequantize_tensor
    from lazygguf.quant.int8.layers import may_round, quant_formats

    settings = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256})
    converted, by_shape = {}, {}  # `write_flux` gives layers of one shape the same values.
    for key, weight in weights.items():
        layer = key.removesuffix(".weight")
        if not (quant_formats(weight) and may_round(layer)):
            converted[key] = dequantize_tensor(weight, torch.bfloat16)
            continue
        if weight.shape not in by_shape:
            dense = dequantize_tensor(weight, torch.float32)
            by_shape[weight.shape] = TensorWiseINT8Layout.quantize(
                dense, per_channel=True, convrot=True
            )
        converted[key], params = by_shape[weight.shape]
        converted[f"{layer}.weight_scale"] = params.scale
        converted[f"{layer}.comfy_quant"] = torch.tensor(list(settings.encode()), dtype=torch.uint8)
    return converted


def _rows(path: Path, args: argparse.Namespace, pack: Any) -> Iterator[list[object]]:
    import comfy.model_management as management
    import comfy.quant_ops
    import comfy.sd
    import torch

    from lazygguf.quant.formats import FORMATS
    from lazygguf.quant.int8.selection import choose

    def through_node(pack: Any, **inputs: str) -> Any:
        return pack.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(path.name, **inputs)[0]

    def dense() -> Any:  # ComfyUI's own layers dequantize a packed weight as they copy it in.
        weights, _ = pack.loader.gguf_sd_loader(path)
        return comfy.sd.load_diffusion_model_state_dict(weights, {"dtype": torch.bfloat16})

    def own_int8() -> Any:
        weights, _ = pack.loader.gguf_sd_loader(path)
        return comfy.sd.load_diffusion_model_state_dict(in_comfyuis_int8(weights))

    device = torch.empty(0, device=management.get_torch_device()).device
    contenders: dict[str, tuple[Callable[[], Any], Any]] = {"dense bfloat16": (dense, None)}
    for name, backend in backends_on(device).items():
        contenders[f"exact, {name}"] = (lambda: through_node(pack), backend)
    fmt = next(fmt for fmt in FORMATS.values() if fmt.name == args.quant)
    product = choose(device, fmt, torch.float32) if fmt.read else "the weights are not quantized"
    int8 = f"int8, which ran as exact: {product}" if isinstance(product, str) else "int8"
    contenders[int8] = (lambda: through_node(pack, matmul="int8"), None)
    if "int8_tensorwise" in comfy.quant_ops.QUANT_ALGOS:
        contenders["ComfyUI's own int8"] = (own_int8, None)
    if args.peer:
        contenders["ComfyUI-GGUF"] = (lambda: through_node(import_folder("peer", args.peer)), None)
    if args.only:
        contenders = {k: v for k, v in contenders.items() if k.startswith(tuple(args.only))}

    first: tuple[float, Any] | None = None
    for name, (load, backend) in contenders.items():
        step = _stepper(load(), args.size)
        step = forcing(backend, step) if backend else step
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = race({name: step}, args.repeats, device.type, calls=1)[name]
        peak = torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else None
        result = step().float().cpu()
        first_seconds, expected = first = first or (seconds, result)
        error = (result - expected).norm() / expected.norm()
        yield [name, seconds, seconds / first_seconds, peak, f"{error:.0e}"]
        del step
        management.unload_all_models()
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, default=find_comfyui())
    parser.add_argument("--peer", type=Path, help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--device", default="gpu", choices=["cpu", "gpu"])
    parser.add_argument("--quant", default="Q4_K")
    parser.add_argument("--size", type=int, default=1024, help="the picture's side, in pixels")
    parser.add_argument("--depth", type=int, help=f"of {DEPTH} (default: as many as fit dense)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the rows that begin with these words")
    args = parser.parse_args()
    start_comfyui(args.comfyui, args.device)
    importlib.import_module("nodes")
    import folder_paths
    import torch

    depth = args.depth or _depth_that_fits()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.inference_mode():
        folder_paths.add_model_folder_path("diffusion_models", folder)
        pack, path = import_folder("lazygguf", ROOT), Path(folder, "flux.gguf")
        write_flux(path, depth, args.quant)
        title = f"A Flux step at {args.size} px, {depth}/{DEPTH} of its blocks, {args.quant}"
        columns = ["", "s", "Times the first", "Peak VRAM, GB", "Error"]
        table(title, columns, _rows(path, args, pack))


if __name__ == "__main__":
    main()
