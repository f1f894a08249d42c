"""The tested ComfyUI, edited to have a signature or a behaviour of 0.42's that it lacks."""

import sys

import pytest
import torch

from support import marks
from support.edited import append, is_right, observe, replace

pytestmark = marks.edited
on_the_simulated_device = pytest.mark.skipif(
    sys.platform != "linux" or torch.__version__ < "2.14", reason="needs the simulated device"
)


def test_generate_text_passes_mtp_and_a_system_prompt(changed):
    """`mtp` goes as far as `SDClipModel.generate`, and `BaseGenerate.generate` does not take it."""
    node, clip = "comfy_extras/nodes_textgen.py", "comfy/sd1_clip.py"
    root = changed(
        replace(node, "video=None, audio=None)", 'video=None, audio=None, system_prompt="")'),
        replace(
            node,
            "video=video, audio=audio)",
            "video=video, audio=audio, system_prompt=system_prompt)",
        ),
        replace(node, "seed=seed\n", "seed=seed, mtp=True\n"),
        *(
            replace(path, "presence_penalty=0.0):", "presence_penalty=0.0, mtp=True):")
            for path in ("comfy/sd.py", clip)
        ),
        *(
            replace(
                path,
                "seed=seed, presence_penalty=presence_penalty)",
                "seed=seed, presence_penalty=presence_penalty, mtp=mtp)",
            )
            for path in ("comfy/sd.py", clip)
        ),
    )
    seen = observe(root, "captioning")
    assert seen.prompt.startswith("<|im_start|>system\nBe {brief}.<|im_end|>\n<|im_start|>user\n")
    assert seen.ids == seen.expected


def test_a_set_patch_may_change_the_shape(changed):
    lora = "comfy/lora.py"
    root = changed(
        replace(lora, "weight.copy_(v[0])", "weight = v[0].to(weight, copy=True)"),
        replace(
            lora,
            "patch_data[1]['pad_weight']:",
            "patch_data[1]['pad_weight'] or patch_type == 'set':",
        ),
    )
    seen = observe(root, "setting_a_larger_weight")
    assert seen.shape == (512, 64) and is_right(seen.error)


@on_the_simulated_device
def test_what_outlasts_a_forward_is_allocated_outside_its_graph(changed):
    edit = append("comfy/model_prefetch.py", "def pause_malloc_graph(sync=False): ...")
    seen = observe(changed(edit, release="0.42.0"), "lasting_allocations")
    assert seen.lasting > 100_000 and seen.in_pauses == seen.lasting


@on_the_simulated_device
def test_dynamic_vram_may_name_an_absent_head_as_a_unit(changed):
    units = """
def _units(self):
    return [], [getattr(self, self.clip).transformer.model.lm_head]

SD1ClipModel.get_dynamic_vram__units = _units
"""
    seen = observe(changed(append("comfy/sd1_clip.py", units)), "encoding_without_a_head")
    assert all(map(is_right, seen.outcomes)), seen.outcomes


def test_the_image_spans_of_the_encode_before_are_no_part_of_the_key(changed):
    line = "        embeds_out = []\n"
    edit = replace(
        "comfy/sd1_clip.py", line, f"{line}        self.image_spans = [(0, tokens[0].index(1))]\n"
    )
    assert observe(changed(edit), "cache_hits").hits == [False, False, True, True]
