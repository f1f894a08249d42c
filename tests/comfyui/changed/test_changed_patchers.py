"""Whatever is edited in ComfyUI's patchers, a patch is applied once or is refused."""

import sys

import pytest
import torch

from support import marks
from support.edited import assert_said_once, is_right, names_both_versions, observe, rename, replace

PATCHER, OPS = "comfy/model_patcher.py", "comfy/ops.py"
HOOKS, PATCHES = {"hooks"}, {"lora", "another lora", "evicted", "hooks"}
LOWVRAM_PATCH = "LowVramPatch(weight_key, self.patches, convert_func, set_func)"
ON_LOAD = "for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):\n                #These"

# The edits, the uses that must be refused, and what must be said.
LEGACY = {
    "patch_hooks is renamed": (
        [rename("patch_hooks", "set_hooks", PATCHER, "comfy/sd.py")],
        *(HOOKS, []),
    ),
    "patch_hooks is bypassed": (
        [
            replace(
                PATCHER, "self.patch_hooks(hooks=hooks)", "ModelPatcher.patch_hooks(self, hooks)"
            )
        ],
        *(HOOKS, []),
    ),
    "an offloaded weight's patch is wrapped": (
        [replace(PATCHER, LOWVRAM_PATCH, f"{LOWVRAM_PATCH}.__call__")],
        *(PATCHES, []),
    ),
    "LowVramPatch is renamed": ([rename("LowVramPatch", "LazyPatch", PATCHER)], PATCHES, []),
    "partially_unload is renamed": (
        [
            rename("partially_unload", "evict", PATCHER, "comfy/model_management.py"),
        ],
        *(PATCHES, []),
    ),
    "partially_load is renamed, so that no self-check can run": (
        [rename("partially_load", "load_some", PATCHER, "comfy/model_management.py")],
        *(PATCHES, ["could not be checked", "a LoRA's memory is not counted"]),
    ),
    "a LoRA is scaled by the root of its rank": (
        [
            replace(
                "comfy/weight_adapter/lora.py",
                "v[2] / mat2.shape[0]",
                "v[2] / mat2.shape[0] ** 0.5",
            )
        ],
        *(set(), ["each LoRA is merged"]),
    ),
    "the load list has another field": (
        [
            replace(
                PATCHER,
                "(module_mem, n, m, params))\n        return",
                "(module_mem, n, m, params, 0))\n        return",
            ),
            replace(
                PATCHER,
                "module_offload_mem, module_mem, n, m, params =",
                "module_offload_mem, module_mem, n, m, params, _ =",
            ),
        ],
        *(set(), ["a LoRA's memory is not counted"]),
    ),
}
# On the simulated device: the edits, whether dynamic VRAM stays on, and what must be said.
DYNAMIC = {
    "_v_weight is renamed": (
        [rename("_v_weight", "_resident_weight", OPS)],
        *(True, ["a change of LoRAs sends the weights"]),
    ),
    "another view is used in _v_weight's place": (
        [
            replace(OPS, "weight = s._v_weight\n", "weight = s._v_views[0]\n"),
            replace(OPS, "s._v_weight = weight\n", "s._v_weight, s._v_views = weight, [weight]\n"),
        ],
        *(True, ["a change of LoRAs sends the weights"]),
    ),
    "weight_lowvram_function is renamed": (
        [replace(path, "_lowvram_function", "_patch_function") for path in (PATCHER, OPS)],
        *(False, ["without dynamic VRAM"]),
    ),
    "the dynamic patcher calls no callback": (
        [replace(PATCHER, ON_LOAD, "for callback in ():\n                #These")],
        *(True, []),
    ),
    "the cast applies patches by itself": (
        [
            replace(
                PATCHER,
                "lowvram_patch._pin_state = pin_state",
                "lowvram_patch._pin_state = pin_state; "
                "m.own_patches = vars(m).get('own_patches', {}) | {param_key: lowvram_patch}",
            ),
            replace(
                PATCHER,
                "                    m.seed_key = n\n",
                "                    m.seed_key, m.own_patches = n, {}\n",
            ),
            replace(
                OPS,
                "        for f in fns:\n",
                "        if isinstance(x, QuantizedTensor) and param_key in s.own_patches:\n"
                "            x = s.own_patches[param_key](to_dequant(x, dtype))\n"
                "        for f in fns:\n",
            ),
        ],
        *(True, ["a weight with patches is sent a second time"]),
    ),
    "a file's slice has another field": (
        [
            replace(
                "comfy/memory_management.py", "    size: int\n", "    size: int\n    path: str\n"
            )
        ],
        *(True, ["copies weights out of the file's map"]),
    ),
}


@pytest.mark.parametrize("name", marks.everyday(LEGACY, ["patch_hooks is bypassed"], marks.edited))
def test_the_legacy_patcher(name, changed):
    edits, refused, said = LEGACY[name]
    seen = observe(changed(*edits), "patching")
    for use, outcome in seen.outcomes.items():
        assert (names_both_versions if use in refused else is_right)(outcome), (use, outcome)
    assert_said_once(seen.warnings, *said)


@marks.edited
@pytest.mark.skipif(
    sys.platform != "linux" or torch.__version__ < "2.14", reason="needs the simulated device"
)
@pytest.mark.parametrize("name", DYNAMIC)
def test_the_dynamic_patcher(name, changed):
    edits, stays_dynamic, said = DYNAMIC[name]
    seen = observe(changed(*edits), "patching", "dynamic")
    assert all(map(is_right, seen.outcomes.values())), seen.outcomes
    assert seen.is_dynamic == stays_dynamic
    assert_said_once(seen.warnings, *said)
