"""How a LoRA, a hook or another patch reaches a packed weight, in each memory mode.

1. `patcher.py` is mixed into ComfyUI's patcher. It merges nothing into a packed weight, and hands
   the patches to the weight's layer.
2. `patched_layer.py` holds them, and puts them on the weight as `GGMLParams.patches`.
3. `lora.py` applies them on each call. The root's `ops.py` has it add a plain LoRA to the layer's
   output, and `dequant.py` has it merge any other patch into the dequantized weight.

`patch_copies.py` keeps the patches' tensors on the weight's device, or pinned. `custom_ops.py`
hides all this from torch.compile. `memory.py` fits mapped weights to the legacy and the dynamic
patcher. `self_check.py` compares all this with ComfyUI's own patcher, before it is first used.
`lora_loader.py` makes ComfyUI's patches of a LoRA that is itself a GGUF file.
"""
