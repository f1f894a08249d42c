"""The nodes outlive a change in anything cosmetic, and refuse a load that they cannot check."""

import subprocess
import sys

import nodes as comfy_nodes
import pytest

from support import marks, pack
from support.edited import (
    RELEASE,
    append,
    assert_said_once,
    is_right,
    names_both_versions,
    observe,
    rename,
    replace,
)

TYPES = comfy_nodes.CLIPLoader.INPUT_TYPES()["required"]["type"][0]
V3_LOADER = """
from comfy_api.latest import io

class {name}(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        types = io.Combo.Input("type", options={types})
        return io.Schema(node_id="CLIPLoader", inputs=[types], outputs=[io.Clip.Output()])

    @classmethod
    def execute(cls, type):
        raise NotImplementedError

NODE_CLASS_MAPPINGS = vars().get("NODE_CLASS_MAPPINGS", {{}}) | {{"CLIPLoader": {name}}}
"""


def types_in(seen, node="CLIPLoaderGGUF"):
    return seen.inputs[node]["required"]["type"][0]


def assert_all_works(seen):
    assert len(seen.inputs) == 15 and all(map(is_right, seen.outcomes)), seen.outcomes
    assert "Flux" in seen.report


@pytest.mark.parametrize("is_moved", marks.everyday([False, True], [True], marks.edited))
def test_a_menu_in_the_v3_form(is_moved, changed):
    code = V3_LOADER.format(name="CLIPLoader", types=[*TYPES, "new"])
    edits = [append("nodes.py", code)]
    if is_moved:
        edits = [rename("CLIPLoader", "OldLoader", "nodes.py"), append("comfy_extras/v3.py", code)]
    seen = observe(changed(*edits), "editor", ["v3.py"] * is_moved)
    assert_all_works(seen)
    assert types_in(seen) == [*TYPES, "new"] and not seen.warnings


@marks.edited
def test_a_menu_that_is_gone(changed):
    seen = observe(changed(replace("nodes.py", '"type": (["s', '"model": (["s')), "editor")
    assert_all_works(seen)
    assert {"stable_audio", "wan", "flux2"} <= set(types_in(seen))
    assert {"sdxl", "flux"} <= set(types_in(seen, "DualCLIPLoaderGGUF"))
    assert_said_once(seen.warnings, "the loaders list every type")


def test_renames_in_all_that_is_cosmetic(changed):
    root = changed(
        rename(
            "get_progress_state",
            "progress_state",
            "comfy_execution/progress.py",
            "comfy_api/latest/__init__.py",
        ),
        rename("NodeOutput", "Result", "comfy_api/latest/_io.py"),
        rename("update_absolute", "set_value", "comfy/utils.py"),
        rename("OUTER_SAMPLE", "AROUND_SAMPLE", "comfy/patcher_extension.py", "comfy/samplers.py"),
        rename("recursive_search", "walk", "folder_paths.py"),
    )
    seen = observe(root, "editor")
    assert_all_works(seen)
    said = ("only the log", "V1 form", "no progress", "ComfyUI's own error", "wrong folders")
    assert_said_once(seen.warnings, *said)


@marks.edited
def test_other_behaviour_in_what_is_cosmetic(changed):
    root = changed(
        replace(
            "comfy_execution/progress.py", "self.dynprompt = dynprompt", "self.graph = dynprompt"
        ),
        replace(
            "comfy/utils.py",
            "def __init__(self, total, node_id=None)",
            "def __init__(self, total, title, node_id=None)",
        ),
        replace("comfy/samplers.py", "self.conds", "self.prompts"),
    )
    seen = observe(root, "editor")
    assert_all_works(seen)
    assert_said_once(seen.warnings, "only the log", "no progress", "ComfyUI's own error")


def test_a_load_that_was_not_seen_is_refused(changed):
    by_hand = """
def fill(model, weights):
    for path, module in model.named_modules():
        prefix = path + "." if path else ""
        module.__dict__["_load_state_dict_pre_hooks"] = {}
        module._load_from_state_dict(dict(weights), prefix, {}, True, [], [], [])
    return [], []
"""
    root = changed(
        append("comfy/utils.py", by_hand),
        replace(
            "comfy/model_base.py",
            "self.diffusion_model.load_state_dict(to_load, strict=False, assign=assign)",
            "utils.fill(self.diffusion_model, to_load)",
        ),
        replace(
            "comfy/sd1_clip.py",
            "self.transformer.load_state_dict(sd, strict=False, "
            'assign=getattr(self, "can_assign_sd", False))',
            "comfy.utils.fill(self.transformer, sd)",
        ),
    )
    for outcome in observe(root, "missing_weights").outcomes:
        assert names_both_versions(outcome) and "without load_state_dict" in outcome


@marks.edited
def test_a_layer_that_would_not_run_our_forward_is_refused(changed):
    root = changed(rename("forward_comfy_cast_weights", "forward_cast", "comfy/ops.py"))
    for outcome in observe(root, "missing_weights").outcomes:
        assert names_both_versions(outcome) and "forward_comfy_cast_weights" in outcome


@marks.edited
def test_doctor_prints_each_features_state(changed):
    root = changed(
        rename("patch_hooks", "set_hooks", "comfy/model_patcher.py"),
        rename("_v_weight", "_resident_weight", "comfy/ops.py"),
    )
    command = [sys.executable, pack.__file__, "doctor", "--device", "cpu"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    rows = dict(line.split("  ", 1) for line in done.stdout.splitlines() if "  " in line)
    states = {title: state.strip() for title, state in rows.items()}
    assert done.returncode == 1 and f"This is ComfyUI {RELEASE}" in done.stdout
    assert states["hook LoRAs"] == "REFUSED (comfy.model_patcher has no ModelPatcher.patch_hooks)"
    assert states["keeping weights resident as LoRAs change"].startswith(
        "OFF, so a change of LoRAs"
    )
    assert states["LoRAs and other patches"] == states["matmul in int8"] == "on"
    assert states["hints to ComfyUI's fast paths"] == "not before ComfyUI 0.42"


@marks.edited
def test_doctor_in_a_python_that_cannot_run_comfyui_fails_only_if_asked_to(changed):
    root = changed(append("comfy/cli_args.py", "import a_requirement_of_comfyuis"))
    command = [sys.executable, pack.__file__, "doctor", "--device", "cpu"]
    unasked, asked = (
        subprocess.run([*command, *more], cwd=root, capture_output=True, text=True)
        for more in ([], ["--comfyui", "."])
    )
    assert unasked.returncode == 0 and "this Python cannot run ComfyUI" in unasked.stdout
    assert asked.returncode == 1 and "this Python cannot run ComfyUI" in asked.stderr
