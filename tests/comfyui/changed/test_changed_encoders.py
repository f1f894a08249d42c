"""Whatever is edited in ComfyUI's encoders, ours give what it gives with dense weights."""

import json

import pytest

from support import marks
from support.edited import append, assert_said_once, is_right, observe, rename, replace

T5, LLAMA, LTX = (f"comfy/text_encoders/{name}.py" for name in ("t5", "llama", "lt"))
CLIP = "comfy/sd1_clip.py"
T5_LAYER = "x, past_bias = l(x, mask, past_bias, optimized_attention)"
LLAMA_LENGTH = "seq_len = x.shape[1]"
LAYERS, ZEROED = "skipping unread layers would", "skipping zeroed padding would"
BATCHES = "encoding in batches would"
SCALED_POSITIONS = replace(
    LLAMA,
    "self.compute_freqs_cis(position_ids, x.device)",
    "self.compute_freqs_cis(position_ids * 40 / seq_len, x.device)",
)
T5_WITH_A_GLOBAL_LAYER = """
def __init__(self, *args, init=T5Stack.__init__):
    init(self, *args)
    for number, block in enumerate(self.block):
        block.layer[0].is_global = number == 7

def forward(self, x, mask, *args, run=T5LayerSelfAttention.forward):
    return run(self, x, None if self.is_global and x.shape[1] > 200 else mask, *args)

T5Stack.__init__, T5LayerSelfAttention.forward = __init__, forward
"""

# The edit, the encoder, its last layer, and what must be turned off. Prompts that stay padded to
# more than 256 tokens never share a batch on the CPU.
BEHAVIOURS = {
    "T5 attends to its padding": (
        replace(T5, "-torch.finfo(x.dtype).max)", "-2.0)"),
        *("t5-base", None, [ZEROED, BATCHES]),
    ),
    "T5's last layer has no mask": (
        replace(T5, T5_LAYER, T5_LAYER.replace("mask,", "mask if i < 1 else None,")),
        *("t5-base", None, [ZEROED, BATCHES]),
    ),
    "one layer of T5 is given no mask": (
        replace(T5, T5_LAYER, T5_LAYER.replace("mask,", "mask if i != 7 else None,")),
        *("t5-xxl-old", None, [ZEROED]),
    ),
    "one layer of T5 is set to drop the mask of long inputs": (
        append(T5, T5_WITH_A_GLOBAL_LAYER),
        *("t5-xxl-old", None, [ZEROED]),
    ),
    "T5 mixes positions between two layers": (
        replace(T5, T5_LAYER, f"{T5_LAYER}; x = x + (i == 7) * x.mean(1, keepdim=True)"),
        *("t5-xxl-old", None, [ZEROED]),
    ),
    "T5 scales long inputs": (
        replace(
            T5,
            "        intermediate = None\n",
            "        intermediate = None\n        x = x * (2 if x.shape[1] > 100 else 1)\n",
        ),
        *("t5-base", None, [ZEROED, BATCHES]),
    ),
    "T5's layers scale their long outputs": (
        replace(T5, "self.layer[-1](x)", "self.layer[-1](x) * (2 if x.shape[1] > 100 else 1)"),
        *("t5-base", None, [ZEROED, BATCHES]),
    ),
    "T5 scales by its depth": (
        replace(T5, T5_LAYER, T5_LAYER.replace("l(x,", "l(x * (1 + 1 / len(self.block)),")),
        *("t5-xxl-old", -3, [LAYERS]),
    ),
    "T5 scales one layer's input by its depth": (
        replace(T5, T5_LAYER, T5_LAYER.replace("l(x,", "l(x / len(self.block) ** (i == 7),")),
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
    "Llama's later layers overwrite what it read": (
        replace(LLAMA, "intermediate = x.clone()", "intermediate = x"),
        *("qwen3-4b", None, [LAYERS]),
    ),
    "Llama scales only prompts longer than the first ones": (
        replace(LLAMA, LLAMA_LENGTH, f"{LLAMA_LENGTH}; x = x * (2 if seq_len > 80 else 1)"),
        *("gemma2", None, [BATCHES]),
    ),
    "Gemma 3's global layers drop the mask of long inputs": (
        replace(
            LLAMA,
            "freqs_cis = freqs_cis[0]\n\n",
            "freqs_cis, attention_mask = freqs_cis[0], attention_mask * (x.shape[1] < 200)\n\n",
        ),
        *("ltx-2", None, ["skipping left padding would"]),
    ),
    "the shared norm mixes positions": (
        replace("comfy/rmsnorm.py", "rms_norm(x, weight.", "rms_norm(x + x.mean(1, True), weight."),
        *("ovis", None, [ZEROED]),
    ),
    "Llama's positions follow its length": (SCALED_POSITIONS, "ovis", None, [ZEROED]),
    "Llama's positions follow a batch's length": (SCALED_POSITIONS, "gemma2", None, [BATCHES]),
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
    "LTX-2 reads only a long padded length": (
        replace(
            LTX,
            "        out = out[:, :, -torch.sum(",
            "        out = out + (out.shape[2] > 200) * torch.arange(out.shape[-1])\n"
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
    assert (first.proofs, restarted.proofs) == (5, 0)  # Layers and batches, at two lengths.

    (stored,) = root.glob("user/*/skipping.json")
    assert list(json.loads(stored.read_text())["verdicts"].values()) == [True] * 5
    BEHAVIOURS["T5 attends to its padding"][0](root)
    updated = observe(root, "encoding", "t5-xxl-old", -3)
    assert all(map(is_right, updated.outcomes)) and updated.work == {"layers": 22, "positions": 512}
    assert_said_once(observe(root, "encoding", "t5-xxl-old", -3).warnings, ZEROED)
