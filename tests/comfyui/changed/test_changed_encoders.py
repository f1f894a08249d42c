"""Whatever is edited in ComfyUI's encoders, ours give what it gives with dense weights."""

import json

import pytest

from support import marks
from support.edited import append, assert_said_once, is_right, observe, rename, replace

T5, LLAMA, LTX = (f"comfy/text_encoders/{name}.py" for name in ("t5", "llama", "lt"))
CLIP = "comfy/sd1_clip.py"
T5_LAYER = "x, past_bias = l(x, mask, past_bias, optimized_attention)"
LLAMA_TAP = "            if i == intermediate_output:\n"
LAYERS, ZEROED = "skipping unread layers would", "skipping zeroed padding would"
BATCHES = "encoding in batches would"

# The edit, the encoder, its last layer, and what must be turned off.
BEHAVIOURS = {
    "T5 attends to its padding": (
        replace(T5, "-torch.finfo(x.dtype).max)", "-2.0)"),
        *("t5-base", None, [ZEROED, BATCHES]),
    ),
    "T5's last layer has no mask": (
        replace(T5, T5_LAYER, T5_LAYER.replace("mask,", "mask if i < 23 else None,")),
        *("t5-xxl-old", None, [ZEROED, BATCHES]),
    ),
    "T5 scales long inputs": (
        replace(
            T5,
            "        intermediate = None\n",
            "        intermediate = None\n        x = x * (2 if x.shape[1] > 100 else 1)\n",
        ),
        *("t5-base", None, [ZEROED]),
    ),
    "T5 scales by its depth": (
        replace(T5, T5_LAYER, T5_LAYER.replace("l(x,", "l(x * (1 + 1 / len(self.block)),")),
        *("t5-xxl-old", -3, [LAYERS]),
    ),
    "Llama counts from the end in another way": (
        replace(
            LLAMA,
            "len(self.layers) + intermediate_output",
            "len(self.layers) + intermediate_output + 1",
        ),
        *("qwen3-4b", None, [LAYERS]),
    ),
    "Llama always applies its norm": (
        replace(LLAMA, "and final_layer_norm_intermediate and self.norm", "and self.norm"),
        *("gemma2", None, [LAYERS]),
    ),
    "Llama's list means outputs": (
        replace(LLAMA, "(i in only_layers)", "(i - 1 in only_layers)"),
        *("klein", None, [LAYERS]),
    ),
    "Llama's positions follow its length": (
        replace(
            LLAMA,
            "self.compute_freqs_cis(position_ids, x.device)",
            "self.compute_freqs_cis(position_ids * 40 / seq_len, x.device)",
        ),
        *("ovis", None, [ZEROED, BATCHES]),
    ),
    "the last state is mixed in": (
        replace(CLIP, "z = outputs[1].float()", "z = outputs[1].float() + outputs[0].float()"),
        *("gemma2", None, [LAYERS]),
    ),
    "padding is no longer zeroed": (
        replace(
            CLIP,
            "z *= attention_mask.unsqueeze(-1).float()",
            "z *= attention_mask.unsqueeze(-1).float().clamp(min=0.5)",
        ),
        *("t5-base", None, [ZEROED]),
    ),
    "LTX-2 reads the padded length": (
        replace(
            LTX,
            "        out = out[:, :, -torch.sum(",
            "        out = out + out.shape[2] * torch.arange(out.shape[-1])\n"
            "        out = out[:, :, -torch.sum(",
        ),
        *("ltx-2", None, ["skipping what LTX-2 cuts off would"]),
    ),
}
EVERYDAY = ["T5 attends to its padding", "Llama counts from the end in another way"]


@pytest.mark.parametrize("name", marks.everyday(BEHAVIOURS, EVERYDAY, marks.edited))
def test_other_behaviour_under_the_same_names(name, changed):
    edit, encoder, last_layer, turned_off = BEHAVIOURS[name]
    seen = observe(changed(edit), "encoding", encoder, last_layer)
    assert all(map(is_right, seen.outcomes)), seen.outcomes
    assert not all(map(is_right, seen.unproved)), "the edit does not matter"
    assert_said_once(seen.warnings, *turned_off)


@marks.edited
@pytest.mark.parametrize(
    ("edit", "encoder"),
    [
        (rename("T5Stack", "T5Encoder", T5), "t5-base"),
        (rename("load_model", "prepare", "comfy/sd.py"), "gemma2"),
        (replace(CLIP, "self.zero_out_masked", "self.zeroes_padding"), "t5-base"),
    ],
    ids=["a class", "an overridden method", "an attribute"],
)
def test_a_rename_turns_skipping_off(edit, encoder, changed):
    seen = observe(changed(edit), "encoding", encoder)
    assert all(map(is_right, seen.outcomes)), seen.outcomes
    assert_said_once(seen.warnings, "encoders compute their padding and all their layers")


@marks.edited
def test_a_harmless_edit_is_proved_once_for_that_source(changed):
    root = changed(append(T5, "# A comment."))
    first, restarted = (observe(root, "encoding", "t5-xxl-old", -3) for _ in range(2))
    for seen in (first, restarted):
        assert all(map(is_right, seen.outcomes)) and not seen.warnings
        assert seen.work["layers"] == 22 and seen.work["positions"] < 20
    assert (first.proofs, restarted.proofs) == (3, 0)

    (stored,) = root.glob("user/*/skipping.json")
    assert list(json.loads(stored.read_text())["verdicts"].values()) == [True] * 3
    BEHAVIOURS["T5 attends to its padding"][0](root)
    updated = observe(root, "encoding", "t5-xxl-old", -3)
    assert all(map(is_right, updated.outcomes)) and updated.work == {"layers": 22, "positions": 512}
    assert_said_once(observe(root, "encoding", "t5-xxl-old", -3).warnings, ZEROED, BATCHES)
