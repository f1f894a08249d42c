"""`quantize --output-dir`: its files, its card, and going on after it was stopped."""

import hashlib
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import save_file

from lazygguf.cli.output_names import model_name
from lazygguf.quantize import calibration, running
from lazygguf.quantize.imatrix import write_imatrix
from lazygguf.quantize.importance import with_inputs
from lazygguf.quantize.release import job
from lazygguf.storage.locks import locked
from support.folders import contents
from support.originals import FIXTURES, seeded
from support.sources import as_wan, hugging_face_folder, read_back, vl_folder

TYPES = ("Q8_0", "Q5_0", "Q4_0")
TEXTS = {"README.md", "SHA256SUMS", ".lazygguf-release.json"}


@pytest.fixture
def release(command, tmp_path):
    def run(source, *options, types=TYPES, status=0):
        arguments = ["--output-dir", tmp_path / "release", "--device", "cpu", *options]
        arguments += ["--type", ",".join(types)] if types else []
        found, printed, errors = command("quantize", source, *arguments)
        assert found == status, errors
        return printed + errors

    run.folder = tmp_path / "release"
    return run


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(running.built_in_prompts("calibration")[:5]), "utf-8")
    return "--calibrate", path


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def card_of(folder):
    _, front, body = (folder / "README.md").read_text("utf-8").split("---\n", 2)
    return yaml.safe_load(front), body


def assert_sums(folder):
    lines = (folder / "SHA256SUMS").read_text().splitlines()
    files = folder.glob("*.gguf")
    assert set(lines) == {f"{hashlib.sha256(p.read_bytes()).hexdigest()}  {p.name}" for p in files}


def counting_calls(monkeypatch, module, name, stop_at=None):
    calls, function = [], getattr(module, name)

    def counted(*arguments):
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(module, name, counted)
    return calls


def test_the_prompts_run_once_and_each_file_is_as_if_made_alone(
    llama, release, prompts, quantized, command, monkeypatch
):
    (llama / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: a/b\n---\n")
    runs = counting_calls(monkeypatch, running, "last_hidden_states")
    release(llama, *prompts)
    assert len(runs) == 1
    assert names_in(release.folder) == TEXTS | {f"llama-{mix}.gguf" for mix in TYPES}
    assert_sums(release.folder)
    front, body = card_of(release.folder)
    assert (front["license"], front["base_model"]) == ("apache-2.0", ["a/b"])
    assert "`models/text_encoders`" in body and "**CLIPLoader (GGUF)**" in body
    for mix in TYPES:
        path = release.folder / f"llama-{mix}.gguf"
        assert path.read_bytes() == quantized(llama, mix, *prompts).read_bytes()
        assert read_back(path)[0]["quantize.calibration"][0] == "prompts"
        error = json.loads(command("compare", llama, path, "--json")[1])["conditioning"]["error"]
        assert re.search(
            rf"`{path.name}` .* {path.stat().st_size / 1000:.2f} kB .* {error:.2%} ", body
        )
    private = str(llama.parent).encode()
    assert not any(private in path.read_bytes() for path in release.folder.iterdir())


def test_a_stopped_calibration_goes_on_at_its_tensor(llama, release, prompts, monkeypatch):
    with monkeypatch.context() as patch:
        whole = counting_calls(patch, calibration, "quantize_with_gptq")
        release(llama, *prompts)
    expected = {path.name: path.read_bytes() for path in release.folder.glob("[!.]*")}
    shutil.rmtree(release.folder)
    for module, name, stop_at, calls in (
        (calibration, "quantize_with_gptq", 10, 10),
        (job, "write_plan", 1, len(whole) - 10),
        (job, "errors_of", 1, 0),
    ):
        with monkeypatch.context() as patch:
            rounded = counting_calls(patch, calibration, "quantize_with_gptq")
            counting_calls(patch, module, name, stop_at)
            release(llama, *prompts, status=130)
        assert len(rounded) == calls
    measured = counting_calls(monkeypatch, job, "errors_of")
    assert release(llama, *prompts).count("Kept ") == 3 and len(measured) == 2
    assert {path.name: path.read_bytes() for path in release.folder.glob("[!.]*")} == expected
    assert names_in(release.folder) == TEXTS | expected.keys()


def test_a_later_run_adds_types_and_mends_what_is_gone(llama, release):
    release(llama, types=["Q8_0"])
    assert "Wrote" in release(llama, "--split-max-size", "20K", types=["q4_0"])
    assert " parts)" in (body := card_of(release.folder)[1]) and "llama-Q8_0.gguf" in body
    before = contents(release.folder)
    next(release.folder.glob("llama-Q4_0-00002-of-*")).unlink()
    release(llama, "--split-max-size", "20K", types=["Q4_0"])
    assert_sums(release.folder)
    assert contents(release.folder).keys() == before.keys()


def test_nothing_of_the_users_is_replaced(llama, release, prompts, tmp_path):
    release(llama)
    card, file = release.folder / "README.md", release.folder / "llama-Q8_0.gguf"
    card.write_text("my own words")
    assert release(llama).count("Kept") == 3 and card.read_text() == "my own words"
    assert "README.md: this file exists" in release(llama, types=["Q5_1"], status=1)
    card.unlink()
    before = contents(release.folder)
    assert "Q8_0.gguf: this file exists" in release(llama, *prompts, status=1)
    other = hugging_face_folder("qwen3", tmp_path / "qwen3")
    assert "SHA256SUMS: this file exists" in release(other, status=1)
    assert contents(release.folder) == before
    file.write_bytes(b"mine")
    assert "Q8_0.gguf: this file exists" in release(llama, status=1)
    assert release(llama, "--force").count("Wrote") == 1
    assert_sums(release.folder)


def test_the_sources_own_card_is_never_replaced(llama, command):
    (llama / "README.md").write_text("the original's")
    status, _, errors = command("quantize", llama, "--output-dir", llama, "--force")
    assert status == 1 and "a file that is read" in errors and not list(llama.glob("*.gguf"))


def test_a_full_disk_and_another_run_are_refused_before_the_work(llama, release, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=80_000))
        assert "the disk has" in release(llama, status=1) and not release.folder.exists()
    release.folder.mkdir()
    with locked(release.folder / ".lazygguf-release.lock"):
        assert "another run" in release(llama, status=1)


def test_text_from_the_source_stays_text(release, tmp_path):
    text = "x`\n---\n# <img src=a> [b](c) `` | \x1b"
    metadata = dict.fromkeys(("modelspec.license", "modelspec.author", "general.name"), text)
    save_file(as_wan({}), source := tmp_path / "a [b](c).safetensors", metadata)
    release(source, "--metadata", f"general.base_model.0.name={text}", types=["Q8_0"])
    front, body = card_of(release.folder)
    assert front["license"] == "other" and "base_model" not in front
    assert body.count("``` x` --- # <img src=a> [b](c) `` | \\x1b ```") == body.count("<img") == 3
    assert "a-b-c-Q8_0.gguf" in names_in(release.folder)


def test_a_diffusion_model_with_an_imatrix_and_a_size(release, tmp_path):
    weights = {key: seeded(key, (64, 256)) for key in (f"blocks.{n}.a.weight" for n in range(4))}
    save_file(as_wan(weights), source := tmp_path / "wan_fp32.safetensors")
    x = 1 + seeded("x", (50, 256))
    write_imatrix(
        imatrix := str(tmp_path / "i.gguf"), dict.fromkeys(weights, with_inputs(None, x)), 1
    )
    release(source, "--imatrix", imatrix, "--size", "41kB", types=())
    body, (keys, tensors) = (
        card_of(release.folder)[1],
        read_back(release.folder / "wan-41.00kB.gguf"),
    )
    assert keys["quantize.imatrix.entries_count"][0] == 4 and "**Unet Loader (GGUF)**" in body
    errors = [((tensors[k][1] - w) @ x.T).norm() / (w @ x.T).norm() for k, w in weights.items()]
    shown = float(re.search(r"\| ([0-9.]+)% \|", body)[1])
    assert shown == pytest.approx(100 * torch.stack(errors).mean().item(), rel=0.2)


def test_an_encoder_that_does_not_run_here_gets_its_weight_error(release):
    """Ministral's RoPE is not applied, so it has no sensitivities for a size either."""
    release(FIXTURES / "ministral.gguf", "--size", "60kB", types=())
    body = card_of(release.folder)[1]
    assert "| Weight error |" in body and "Conditioning" not in body


def test_t5s_error_is_also_given_as_flux_runs_it(release, command):
    release(FIXTURES / "t5.gguf", types=["Q4_0"])
    paths = FIXTURES / "t5.gguf", release.folder / "t5-Q4_0.gguf"
    (flux,) = json.loads(command("compare", *paths, "--json")[1])["in_models"]
    body = card_of(release.folder)[1]
    assert "| Error in Flux.1 |" in body and f"| {flux['error']:.2%} |" in body
    assert "padded to 256 tokens without a mask" in body


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_a_vl_folder_gives_the_converters_mmproj(name, release, command, tmp_path, caplog):
    folder = vl_folder(name, tmp_path / "vl")
    processor = (folder / "preprocessor_config.json").rename(tmp_path / "elsewhere")
    assert command("quantize", folder, "-o", tmp_path / "a-Q8_0.gguf")[0] == 0
    assert "its configs lack 'image_mean'" in caplog.text and not list(tmp_path.glob("mmproj*"))
    processor.rename(folder / "preprocessor_config.json")
    release(folder, types=["Q8_0"])
    assert_sums(release.folder)
    assert "Wrote" in command("quantize", folder, "-o", tmp_path / "b-Q8_0.gguf")[1].splitlines()[1]
    assert "Kept" in command("quantize", folder, "-o", tmp_path / "b-Q4_0.gguf")[1]
    keys, tensors = read_back(FIXTURES / f"mmproj/{name}.gguf")
    naming = ("general.name", "general.basename", "general.version", "general.size_label")
    for path in (release.folder / "mmproj-vl-BF16.gguf", tmp_path / "mmproj-b-BF16.gguf"):
        our_keys, ours = read_back(path)
        assert our_keys == {key: value for key, value in keys.items() if key not in naming}
        assert {k: t[0] for k, t in ours.items()} == {k: t[0] for k, t in tensors.items()}
        assert all(torch.equal(ours[key][1], values) for key, (_, values) in tensors.items())
    assert "mmproj-vl-BF16.gguf" in command("inspect", release.folder / "vl-Q8_0.gguf")[1]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a/flux1-dev.safetensors", "flux1-dev"),
        ("a/wan2.2_t2v_14B_fp8_e4m3fn_scaled.safetensors", "wan2.2_t2v_14B"),
        ("a/Qwen3-4B-BF16-00001-of-00002.gguf", "Qwen3-4B"),
        ("My Model/model.safetensors.index.json", "My-Model"),
        ("Wan/transformer/", "Wan"),
        ("Wan/transformer_2/diffusion_pytorch_model.fp16.safetensors", "Wan-transformer_2"),
        ("models--a--Flux/snapshots/0f/text_encoder_2", "Flux-text_encoder_2"),
    ],
)
def test_the_models_name(path, name):
    assert model_name(path) == name
