"""llama.cpp's programs on our files, and our files beside theirs."""

import base64
import re
from collections import Counter

import pytest
import torch
import transformers

from fixtures.llama_cpp import grown, types_in
from lazygguf.container import read_gguf
from lazygguf.quantize.conditioning import conditioning_error
from lazygguf.quantize.imatrix import write_imatrix
from lazygguf.quantize.importance import with_inputs
from lazygguf.quantize.planning import rules_for
from lazygguf.quantize.running import built_in_prompts
from lazygguf.quantize.sources import open_model
from lazygguf.quantize.types import mixes
from support import llama_cpp, marks
from support.files import Model
from support.originals import FIXTURES, seeded
from support.sources import read_back, smollm2, t5_base, vl_folder

pytestmark = marks.other_programs

PROMPT = "A red fox asleep on a mossy stone"


@pytest.mark.parametrize("mix", [mix for mix in mixes.MIXES if mix != "Q2_K_S"])
def test_each_mix_has_llama_quantizes_types(mix, tmp_path):
    """Attention's output is 64 wide here, so it falls back. Q2_K_S needs an imatrix there."""
    for name in ("llama", "qwen3", "t5"):
        source = grown(name, 256, 17).write(tmp_path / "source.gguf")
        llama_cpp.run("llama-quantize", source, tmp_path / "theirs.gguf", mix)
        model, theirs = open_model(source), types_in(tmp_path / "theirs.gguf")
        ours = rules_for(model).types(mix)
        assert (
            mixes.file_type(mix)
            == read_gguf(tmp_path / "theirs.gguf").metadata["general.file_type"]
        )
        if name == "t5":  # It counts T5's blocks in the order of their names: 0, 1, 10, 11...
            ours, theirs = (
                Counter((re.sub(r"\d+", "", k), t) for k, t in types.items() if "rel_b" not in k)
                for types in (ours, theirs)
            )
        assert ours == theirs


def test_llama_cpp_runs_our_t5_base(quantized):
    folder = t5_base()
    options = ["--embeddings", "--pooling", "mean"]
    options += ["--override-kv", "t5encoder.attention.causal=bool:false"]
    with llama_cpp.serving(quantized(folder, "Q5_K_M"), *options) as server:
        (reply,) = server.call("/embedding", {"content": PROMPT})
    ids = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids
    expected = transformers.T5EncoderModel.from_pretrained(folder)(ids).last_hidden_state.mean(1)
    assert torch.cosine_similarity(torch.tensor(reply["embedding"]), expected) > 0.99


def test_llama_cpp_runs_our_smollm2_which_calibration_improves(quantized, tmp_path):
    folder, theirs = smollm2(), tmp_path / "theirs.gguf"
    llama_cpp.run("llama-quantize", quantized(folder, name="wide.gguf"), theirs, "Q4_K_M")
    (tmp_path / "prompts.txt").write_text("\n".join(built_in_prompts("calibration")[:50]), "utf-8")
    ours = quantized(folder, "Q4_K_M", "--calibrate", tmp_path / "prompts.txt")
    assert llama_cpp.completion(ours, "The capital of France is", 4).startswith(" Paris")
    assert types_in(ours) == types_in(theirs)
    original, unseen = open_model(folder), built_in_prompts("comparison")[:12]
    errors = [conditioning_error(original, open_model(p), unseen).error for p in (ours, theirs)]
    assert errors[0] < 0.75 * errors[1]


@pytest.fixture
def with_imatrix(tmp_path):
    """A model, and what llama-imatrix finds for it, in both of its formats."""
    source = grown("qwen3", 256, 8)
    source.tensors["blk.0.ffn_norm.weight"] *= torch.logspace(-1, 1, 256)[
        torch.arange(256) * 37 % 256
    ].numpy()
    path, text = source.write(tmp_path / "source.gguf"), tmp_path / "text.txt"
    text.write_text("a red fox in the light of the night, a small stone in the river. " * 30)
    for form in ("gguf", "dat"):
        options = ["-o", tmp_path / f"imatrix.{form}", "--output-format", form, "-c", 64]
        llama_cpp.run("llama-imatrix", "-m", path, "-f", text, *options)
    return path, tmp_path / "imatrix.gguf", tmp_path / "imatrix.dat"


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q4_0", "IQ4_XS", "Q2_K_S"])
def test_imatrix(mix, with_imatrix, quantized, tmp_path):
    source, imatrix, old_imatrix = with_imatrix
    theirs, name = tmp_path / "theirs.gguf", "blk.0.ffn_up.weight"
    llama_cpp.run("llama-quantize", "--imatrix", imatrix, source, theirs, mix)
    roots, weight = (
        read_back(imatrix)[1][f"{name}.in_sum2"][1].sqrt(),
        read_back(source)[1][name][1],
    )

    def error(path):
        return ((read_back(path)[1][name][1] - weight) * roots).norm()

    for path in (imatrix, old_imatrix):
        ours = quantized(source, mix, "--imatrix", path)
        assert types_in(ours) == types_in(theirs)
        assert error(ours) < 1.02 * error(theirs)
    assert error(theirs) < 0.95 * error(quantized(source, mix))


def test_an_imatrix_that_does_not_fit(with_imatrix, llama, refusal, tmp_path):
    source, imatrix, old_imatrix = with_imatrix
    assert "values for blk." in refusal(llama, "--imatrix", imatrix)
    assert "none of the model's tensors" in refusal(llama, "--imatrix", source)
    for data in (b"", b"a fox\n" * 9, old_imatrix.read_bytes()[:3000]):
        old_imatrix.write_bytes(data)
        assert "not an importance matrix" in refusal(source, "--imatrix", old_imatrix)


def test_tensor_type_is_llama_quantizes(quantized, tmp_path):
    source, theirs = (
        grown("llama", 256, 4).write(tmp_path / "source.gguf"),
        tmp_path / "theirs.gguf",
    )
    choices = [
        r"blk\.[01]\.ffn_(up|gate)=q8_0",
        "ffn_up=Q2_K",
        "attn_output=q6_k",
        "token_embd=q5_0",
    ]
    options = [word for choice in choices for word in ("--tensor-type", choice)]
    llama_cpp.run("llama-quantize", *options, source, theirs, "Q4_K_M")
    assert types_in(quantized(source, "Q4_K_M", *options)) == types_in(theirs)


def test_llama_cpp_runs_our_split_file_and_cuts_it_alike(quantized, tmp_path):
    whole = quantized(smollm2(), "Q8_0", name="whole.gguf")
    quantized(whole, "Q8_0", "--split-max-size", "50M", name="ours.gguf")
    llama_cpp.run("llama-gguf-split", "--split-max-size", "50M", whole, tmp_path / "theirs")
    ours, theirs = (sorted(tmp_path.glob(f"{name}-*-of-00003.gguf")) for name in ("ours", "theirs"))
    assert len(ours) == 3 and list(map(types_in, ours)) == list(map(types_in, theirs))
    assert llama_cpp.completion(ours[0], "The capital of France is", 4).startswith(" Paris")


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_llama_cpp_sees_a_picture_through_our_mmproj(name, quantized, tmp_path):
    text = quantized(vl_folder(name, tmp_path / name), name="vl.gguf")
    # llama.cpp fails if the last layer is one that Qwen3-VL's tower feeds.
    Model.read(text).with_blocks(3).set(block_count=3).write(text := tmp_path / "deeper.gguf")

    def answer(mmproj, colour):
        """The first token's candidates, with their log probabilities."""
        picture = base64.b64encode(b"P6 64 64 255\n" + bytes([colour]) * 3 * 64 * 64).decode()
        with llama_cpp.serving(text, "--mmproj", mmproj, "--chat-template", "chatml") as server:
            marker = server.call("/props")["media_marker"]
            prompt = {"prompt_string": f"{marker}a", "multimodal_data": [picture]}
            request = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "temperature": 0}
            request["grammar"] = "root ::= [a-z]+"  # It reports nothing for half a character.
            (token,) = server.call("/completion", request)["completion_probabilities"]
        return token["top_logprobs"]

    ours = tmp_path / "mmproj-vl-BF16.gguf"
    assert answer(ours, 0) == answer(FIXTURES / f"mmproj/{name}.gguf", 0) != answer(ours, 255)


def test_llama_quantize_reads_our_imatrix(tmp_path):
    source, name = grown("qwen3", 256, 2).write(tmp_path / "source.gguf"), "blk.0.ffn_up.weight"
    gathered = with_inputs(None, seeded("x", (64, 256)) * (1 + 30 * (torch.arange(256) % 32 == 0)))
    write_imatrix(imatrix := str(tmp_path / "imatrix.gguf"), {name: gathered}, 1)
    errors = []
    for options in ([], ["--imatrix", imatrix]):
        llama_cpp.run("llama-quantize", *options, source, tmp_path / "theirs.gguf", "Q4_K_S")
        lost = read_back(tmp_path / "theirs.gguf")[1][name][1] - read_back(source)[1][name][1]
        errors.append(lost[:, ::32].norm())
    assert errors[1] < 0.7 * errors[0]
