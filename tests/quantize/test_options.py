"""`--size`, `--tensor-type`, `--split-max-size` and `--metadata`, and a source's own card."""

import gguf
import pytest
import torch
from safetensors.torch import save_file

from fixtures.llama_cpp import grown, types_in
from lazygguf.container import read_gguf
from lazygguf.container.writer import planned_size
from lazygguf.loader import gguf_sd_loader
from lazygguf.quantize import running
from lazygguf.quantize.conditioning import conditioning_error
from lazygguf.quantize.imatrix import write_imatrix
from lazygguf.quantize.importance import Importance
from lazygguf.quantize.model import CPU, Weight
from lazygguf.quantize.sources import open_model
from lazygguf.quantize.types.sensitivity import sensitivities
from support.files import assert_same, densified
from support.originals import seeded
from support.sources import as_wan, read_back

PROMPTS = running.built_in_prompts("comparison")[:8]


@pytest.fixture
def qwen(tmp_path):
    return grown("qwen3", 256, 4).write(tmp_path / "source.gguf")


@pytest.fixture
def wan(tmp_path):
    shapes = {f"blocks.{n}.attn.q.weight": (64, 256) for n in range(6)}
    shapes |= {"blocks.0.odd.weight": (64, 96), "patch_embedding.weight": (64, 16, 1, 2, 2)}
    save_file(as_wan({k: seeded(k, s) for k, s in shapes.items()}), tmp_path / "wan.safetensors")
    return tmp_path / "wan.safetensors"


@pytest.fixture
def sized(command, tmp_path):
    def run(source, nbytes, *options):
        path, limit = tmp_path / "sized.gguf", f"{-(-nbytes // 10) / 100:.2f}kB"
        assert command("quantize", source, "-o", path, "--size", limit, "--force", *options)[0] == 0
        assert path.stat().st_size < nbytes + 10
        return path

    return run


def test_size_is_no_worse_than_the_mix_that_fits_and_uses_what_is_left(qwen, quantized, sized):
    def error(path):
        return conditioning_error(open_model(qwen), open_model(path), PROMPTS).error

    named = {mix: quantized(qwen, mix, name=f"{mix}.gguf") for mix in ("Q8_0", "Q6_K", "Q4_K_M")}
    sizes = {mix: path.stat().st_size for mix, path in named.items()}
    assert [planned_size(read_gguf(path)) for path in named.values()] == list(sizes.values())
    assert sized(qwen, sizes["Q8_0"]).read_bytes() == named["Q8_0"].read_bytes()
    assert error(sized(qwen, sizes["Q4_K_M"])) <= error(named["Q4_K_M"])
    assert error(sized(qwen, (sizes["Q8_0"] + sizes["Q6_K"]) // 2)) < 0.85 * error(named["Q6_K"])


def test_a_size_that_nothing_fits_or_without_a_unit(qwen, refusal, command, tmp_path):
    assert "The smallest is Q2_K_S" in refusal(qwen, "--size", "0,1MiB")
    with pytest.raises(SystemExit):
        command("quantize", qwen, "-o", tmp_path / "out.gguf", "--size", "6")


def test_sensitivity_is_what_noise_in_each_weight_does(qwen):
    model = open_model(qwen)
    found, measured = sensitivities(model, CPU), {}
    for name, key in (
        ("blk.0.ffn_down", "0.mlp.down_proj"),
        ("blk.3.attn_q", "3.self_attn.q_proj"),
    ):
        key, noisy = f"model.layers.{key}.weight", open_model(qwen)
        weight = model.weights[key].values()
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        noisy.weights[key] = Weight.of(weight + 0.01 * weight.std() * noise)
        measured[f"{name}.weight"] = conditioning_error(model, noisy, PROMPTS).error ** 2
    first, second = measured
    ratio = measured[first] / measured[second]
    assert ratio > 3 and found[first][0] / found[second][0] == pytest.approx(ratio, rel=0.4)


def test_with_importance_the_bits_go_where_the_error_is_measured(wan, quantized, sized, tmp_path):
    """One layer's inputs meet only its small weights, so its output has the most error."""
    name, small = "blocks.3.attn.q.weight", torch.arange(256) % 2 == 0
    weights = {key: weight.values().clone() for key, weight in open_model(wan).weights.items()}
    weights[name][:, small] /= 30
    save_file(weights, source := tmp_path / "uneven.safetensors")
    importance = {key: Importance(small.float()) for key in weights if ".q." in key}
    write_imatrix(imatrix := str(tmp_path / "imatrix.gguf"), importance, 1)
    types = types_in(
        sized(source, quantized(source, "Q4_K_M").stat().st_size + 4500, "--imatrix", imatrix)
    )
    assert types[name].name in ("Q6_K", "Q8_0")
    assert {types[key].name for key in importance if key != name} <= {"Q4_K", "IQ4_XS", "Q3_K"}


def test_every_size_is_kept_to(wan, quantized, sized):
    smallest, largest = (quantized(wan, mix).stat().st_size for mix in ("Q2_K_S", "Q8_0"))
    for nbytes in range(smallest, largest, (largest - smallest) // 11):
        assert sized(wan, nbytes).stat().st_size > nbytes - 4200


def test_tensor_types_the_first_match_wins_and_size_keeps_them(wan, quantized, sized):
    options = ["--tensor-type", r"blocks\.[01]\.ATTN=q8_0", "--tensor-type", r"\.[12]\.attn=F16"]
    for path in (quantized(wan, "Q4_K_M", *options), sized(wan, 120_000, *options)):
        types = types_in(path)
        assert [types[f"blocks.{n}.attn.q.weight"].name for n in range(3)] == [
            "Q8_0",
            "Q8_0",
            "F16",
        ]


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--tensor-type", "attn", "is not REGEX=TYPE"),
        ("--tensor-type", "attn=Q4_K_M", "TYPE is one of"),
        ("--tensor-type", "(=Q8_0", "no regular expression"),
        ("--tensor-type", "norm=Q8_0", "matches no tensor that can be quantized"),
        ("--type", "Q8_0,Q6_K", "give --output-dir"),
        ("--metadata", "general.name", "is not KEY=VALUE"),
        ("--metadata", "general.alignment=64", "follows from the file itself"),
        ("--metadata", "general.architecture=llama", "follows from the file itself"),
        ("--metadata", "tokenizer.ggml.tokens=a", "holds an array"),
        ("--metadata", "qwen3.context_length=long", "Give a value such as 512"),
        ("--metadata", "a.b=float:nan", "Give a value such as 0.5"),
    ],
)
def test_values_that_are_refused(option, value, message, qwen, refusal):
    assert message in refusal(qwen, option, value)


def test_a_split_file_with_five_axes_loads_as_the_whole(wan, quantized, command, tmp_path):
    whole = quantized(wan, "Q8_0")
    (folder := tmp_path / "parts").mkdir()
    arguments = "quantize", wan, "-o", folder / "m-Q8_0.gguf", "--split-max-size"
    assert ", 4 parts" in command(*arguments, "40K")[1]
    parts = sorted(folder.iterdir())
    assert [part.name for part in parts] == [f"m-Q8_0-0000{n}-of-00004.gguf" for n in range(1, 5)]
    assert all(sum(t.n_bytes for t in gguf.GGUFReader(p).tensors) <= 40_000 for p in parts)
    assert_same(densified(gguf_sd_loader(parts[0])[0]), densified(gguf_sd_loader(whole)[0]))
    assert "this file exists" in command(*arguments, "40K")[2]
    assert command(*arguments, "1G")[0] == 0
    assert (folder / "m-Q8_0.gguf").read_bytes() == whole.read_bytes()


CARD = """\ufeff---\r
license: other\r
license_name: a-licence\r
license_link: https://example.org/terms\r
base_model: [someone/base, /home/PRIVATE/base]\r
language: [en, no]\r
---\r
# A model\r
"""


def keys_of(path):
    return {key: value for key, (value, *_) in read_back(path)[0].items()}


def test_the_card_gives_the_defaults_and_the_option_has_the_last_word(llama, quantized):
    (llama / "README.md").write_bytes(CARD.encode())
    expected = {
        "general.license": "other",
        "general.license.name": "a-licence",
        "general.languages": ["en", "no"],
        "general.base_model.count": 1,
        "general.base_model.0.repo_url": "https://huggingface.co/someone/base",
    }
    assert keys_of(quantized(llama)).items() >= expected.items()
    settings = ["general.license=mit", "general.license.name=", "general.base_model=a/b, c/d"]
    settings += ["general.tags=x,y", "llama.context_length=77", "my.flag=bool:true", "my.text=1=2"]
    keys = keys_of(quantized(llama, "BF16", *(f"--metadata={each}" for each in settings)))
    expected = {"general.license": "mit", "general.base_model.count": 2, "general.tags": ["x", "y"]}
    expected |= {"llama.context_length": 77, "my.flag": True, "my.text": "1=2"}
    assert keys.items() >= expected.items() and "general.license.name" not in keys


def test_a_folder_in_the_hubs_cache_is_its_own_base_model(llama, quantized, tmp_path):
    (llama / "README.md").write_bytes(CARD.encode())
    (cache := tmp_path / "models--me--tuned/snapshots").mkdir(parents=True)
    keys = keys_of(quantized(llama.rename(cache / "0123abc")))
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/me/tuned"


def test_a_card_that_is_no_yaml_is_pointed_out(llama, quantized, caplog):
    (llama / "README.md").write_text("---\nlicense: [\n---\n")
    assert "general.license" not in keys_of(quantized(llama))
    assert "README.md cannot be read" in caplog.text
