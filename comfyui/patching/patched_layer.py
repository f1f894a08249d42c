"""The half of a layer that holds its patches, and never merges them into a packed weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy.float
import torch
from torch import Tensor
from torch.nn import Parameter

from ...dequant import DtypeOption, dequantize_tensor, option_dtype
from ...quant.tensor import is_quantized, params_of, set_assignment_hook, with_params
from .. import host
from .lora import Patch, WeightPatches, tensors_of
from .patch_copies import PatchCopies


class PatchedLayer(torch.nn.Module):
    """A layer that holds the patches from `patcher.py`, and puts them on any packed weight in it.

    So they survive whatever replaces the weight, such as a move or a restored backup.
    """

    weight: Tensor
    patch_dtype: DtypeOption = None
    # The weight's name in the patcher, once `as_packed_patcher` has seen this layer.
    patch_key: str = ""
    # A layer that is not expected to run keeps its packed weight on the CPU when the model moves.
    # If it does run, the weight is sent for that call, like an offloaded one.
    is_held_back: bool = False
    # Whether a node has set `weight.data`, and whether dynamic VRAM had the old weight by then.
    was_assigned: bool = False
    _has_stale_copies: bool = False

    def _init_patches(self) -> None:
        self.patch_copies = PatchCopies()
        self._loaded_patches: Sequence[Patch] = ()
        self._hook_patches: Sequence[Patch] = ()
        self._patches: WeightPatches | None = None
        # The unpatched weight, if another was assigned while patches were in force.
        self._backup: Tensor | None = None

    def set_patches(self, patches: Sequence[Patch], of_all_hooks: Sequence[Patch] = ()) -> None:
        """Replace the layer's patches, apart from those of the hooks in force.

        The tensors of all hooks are kept ready too, since hooks change within a step.
        """
        self.patch_copies.hold(tensors_of([*patches, *of_all_hooks]))
        if patches or self._loaded_patches:
            self._loaded_patches = tuple(patches)
            self._combine_patches()
        self._leave_dynamic_vram_if_stale()
        self._move_patches_to_weight()

    def set_hook_patches(self, patches: Sequence[Patch]) -> None:
        """Replace the patches of the hooks in force, which are applied after the others."""
        if patches or self._hook_patches:
            self._hook_patches = tuple(patches)
            self._combine_patches()

    def _combine_patches(self) -> None:
        if self._backup is not None:
            self.weight = Parameter(self._backup.to(self.weight.device), requires_grad=False)
            self._backup = None
        patches = (*self._loaded_patches, *self._hook_patches)
        dtype = option_dtype(self.patch_dtype)
        self._patches = (
            WeightPatches(self.patch_key, patches, self.weight.shape, dtype, self.patch_copies)
            if patches
            else None
        )
        self.weight = self.weight  # For `register_parameter`.
        # Dynamic VRAM keeps its own view of a resident weight.
        if is_quantized(vars(self).get("_v_weight")):
            self._v_weight: Tensor = with_params(self._v_weight, patches=self._patches)

    def register_parameter(self, name: str, param: Any) -> None:
        """Put the layer's patches on a new packed weight. torch calls this for `.weight = ...`."""
        is_packed_weight = name == "weight" and is_quantized(param)
        if is_packed_weight and params_of(param).patches is not self._patches:
            with torch.inference_mode(param.is_inference()):
                param = Parameter(with_params(param, patches=self._patches), requires_grad=False)
        super().register_parameter(name, param)
        if is_packed_weight:
            set_assignment_hook(param, self._weight_was_assigned)
            self._move_patches_to_weight()

    def _weight_was_assigned(self, before: Tensor) -> None:
        """Follow `weight.data = new`, as a layer of ComfyUI's does.

        There the new values replace the merged weight, until the next patches restore its backup.
        """
        if self._patches is not None and params_of(self.weight).patches is None:
            self._patches, self._backup = None, with_params(before.cpu(), patches=None)
        self.was_assigned = True
        self._has_stale_copies |= "_v" in vars(self)
        self._leave_dynamic_vram_if_stale()

    def _leave_dynamic_vram_if_stale(self) -> None:
        """Have the weight sent for each call, since dynamic VRAM has copies of the old one."""
        if self._has_stale_copies:
            for name in ("_v", "_v_weight", "_v_bias"):
                vars(self).pop(name, None)

    def _move_patches_to_weight(self) -> None:
        # With dynamic VRAM, whether the weight is resident is known only as the layer runs.
        if is_quantized(self.weight) and "_v" not in vars(self):
            self.patch_copies.move_to(self.weight.device)

    def _prepare_patches(self, device: torch.device, stream: object) -> None:
        """Ready the patches for one call on `device`, whose weight ComfyUI has just fetched."""
        self.patch_copies.use_stream(stream)
        if "_v" in vars(self):
            is_resident = vars(self).get("_v_signature") is not None
            self.patch_copies.move_to(device if is_resident else self.weight.device)

    def _with_own_patches(self, fetched: Tensor, device: torch.device) -> Tensor:
        """Return the weight that ComfyUI has fetched, with just the layer's patches on it.

        That is `fetched` itself, unless ComfyUI has kept an older view or patched it on its own.
        """
        own = params_of(self.weight).patches
        if is_quantized(fetched):
            if params_of(fetched).patches is own:
                return fetched
            host.KEPT_SIGNATURES.turn_off("a resident weight kept its earlier patches")
            return with_params(fetched, patches=own)
        if own is None:
            return fetched
        if device.type != "cpu":  # There, dynamic VRAM always gives a dense copy.
            host.PACKED_CASTS.turn_off("cast_bias_weight dequantized a weight")
        return self.weight.to(device)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `patch_copies`, so that a copy of the layer makes its own."""
        return super().__getstate__() | {"patch_copies": PatchCopies()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.set_patches(self._loaded_patches)

    # ComfyUI calls these two where it does merge: into a dense weight, for a patch that resizes
    # the weight, and on a patcher that `as_packed_patcher` has not seen.

    def convert_weight(self, weight: Tensor, inplace: bool = False, **kwargs: object) -> Tensor:
        """Return the dense, unpatched weight for ComfyUI to merge into."""
        if not is_quantized(weight):
            return weight
        return dequantize_tensor(with_params(weight, patches=None))

    def set_weight(
        self,
        weight: Tensor,
        inplace_update: bool = False,
        seed: int | None = None,
        return_weight: bool = False,
        **kwargs: object,
    ) -> Tensor | None:
        """Take the merged weight. It stays dense until the patcher restores its backup."""
        if inplace_update and is_quantized(self.weight) and not return_weight:
            raise RuntimeError(
                "Hook LoRAs need lazygguf's patcher, and another pack built this model without "
                "it. Load the model with Unet Loader (GGUF) or CLIPLoader (GGUF)."
            )
        weight = comfy.float.stochastic_rounding(weight, self.weight.dtype, seed=seed or 0)
        if return_weight:
            return weight
        if inplace_update:
            self.weight.data.copy_(weight)
        else:
            self.weight = Parameter(weight, requires_grad=False)
        return None
