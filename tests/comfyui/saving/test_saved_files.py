"""Where Save as GGUF's files go, what they are named, and what the node says of them."""

import errno
import shutil
import time

import comfy.model_management
import folder_paths
import pytest

from lazygguf.container import read_gguf
from lazygguf.errors import GGUFError
from lazygguf.nodes import CLIPLoaderGGUF, InspectGGUF, SaveAsGGUF, UnetLoaderGGUF
from support.encoders import load
from support.logs import warnings_in
from support.shrunk import CASES


@pytest.fixture
def output(tmp_path, monkeypatch, unets, encoders):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    return tmp_path / "output"


@pytest.fixture
def model(flux):
    return flux.both[0]


@pytest.fixture
def clip(encoders, monkeypatch):
    CASES["t5-base"].install(encoders, monkeypatch)
    return load("stable_audio")


def saved(prefix="gguf/a", mix="Q8_0", **inputs):
    return SaveAsGGUF().save(mix, prefix, **inputs)[0]


def menu(loader):
    (names, _), *_ = loader.INPUT_TYPES()["required"].values()
    return [name for name in names if "_0000" in name]


def test_by_default_each_file_is_in_its_own_loaders_menu(output, model, clip):
    prefix = SaveAsGGUF.INPUT_TYPES()["required"]["filename_prefix"][1]["default"]
    assert menu(UnetLoaderGGUF) == menu(CLIPLoaderGGUF) == []
    of_model, of_clip = saved(prefix, model=model, clip=clip).splitlines()
    (unet,), (encoder,) = menu(UnetLoaderGGUF), menu(CLIPLoaderGGUF)
    assert of_model.endswith(f"Press R, and choose {unet} in Unet Loader (GGUF).")
    assert of_clip.endswith(f"Press R, and choose {encoder} in a GGUF CLIP loader.")
    assert UnetLoaderGGUF().load_unet(unet) and load("stable_audio", encoder)
    (report,) = InspectGGUF().inspect(unet)
    assert f"{unet}, in output/gguf" in report and "wrong" not in report
    shutil.rmtree(output)
    assert menu(UnetLoaderGGUF) == menu(CLIPLoaderGGUF) == []


def test_elsewhere_the_line_says_where_to_move_the_file(output, model):
    assert "No loader looks there. Move it to models/diffusion_models" in saved("a", model=model)
    assert menu(UnetLoaderGGUF) == []


def test_no_file_gets_the_name_of_one_that_was_moved(output, model, unets):
    before = SaveAsGGUF.IS_CHANGED()
    names = [saved(model=model).split(",")[0] for _ in range(2)]
    assert names == ["gguf/a_Q8_0_00001_.gguf", "gguf/a_Q8_0_00002_.gguf"]
    assert SaveAsGGUF.IS_CHANGED() == before
    for name in names:
        shutil.move(output / name, unets)
    assert SaveAsGGUF.IS_CHANGED() == (after := SaveAsGGUF.IS_CHANGED()) != before
    assert saved(model=model).startswith("gguf/a_Q8_0_00003_.gguf")
    assert SaveAsGGUF.IS_CHANGED() == after


@pytest.mark.parametrize(
    ("prefix", "start"),
    [
        ("gguf\\from windows", "gguf/from windows"),
        ("./gguf//b/../ünï.v1", "gguf/ünï.v1"),
        ("{output}/gguf/whole", "gguf/whole"),
        ("%year%/con_x", "{year}/con_x"),
        ("nul", "nul"),
    ],
)
def test_a_prefix_as_users_write_it(prefix, start, output, model):
    name = start.format(year=time.localtime().tm_year) + "_Q8_0_00001_.gguf"
    assert saved(prefix.format(output=output), model=model).startswith(name)
    assert (output / name).is_file()


@pytest.mark.parametrize(
    ("prefix", "found"),
    [
        *((each, "leads out of the output") for each in ("../x", "a/../../x", "..\\x", "{}/x")),
        *((f"a{each}b", "Windows allows no") for each in '<>:"|?*\n'),
        *((each, "for a device") for each in ("con/x", "gguf/NUL.x", "a/com1/x", "Aux .b/x")),
        *((each, "ends in a dot or a space") for each in ("a./x", "a /x")),
        ("x" * 250, "over 255 bytes"),
        ("%date:yyyy%", "Use %year%"),
    ],
)
def test_a_prefix_that_is_refused(prefix, found, output, model, tmp_path):
    before = set(tmp_path.rglob("*"))
    with pytest.raises(GGUFError, match=f"^filename_prefix: .* cannot be used: .*{found}"):
        saved(prefix.format(tmp_path), model=model)
    assert set(tmp_path.rglob("*")) == before


def test_a_failed_write(output, model, monkeypatch):
    output.mkdir()
    (output / "taken").touch()
    with pytest.raises(GGUFError, match=r"could not be written \(Not a directory\)\. Check that"):
        saved("taken/a", model=model)

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(GGUFError, match=r"^a_Q8_0_00001_\.gguf: .*No space left on device"):
        saved(model=model)
    assert list((output / "gguf").iterdir()) == []


def test_a_cancelled_save_names_what_it_finished(output, model, clip, monkeypatch, caplog):
    cancel = comfy.model_management.InterruptProcessingException

    def cancel_after_the_first():
        if list(output.glob("gguf/*.gguf")):
            raise cancel

    name = "throw_exception_if_processing_interrupted"
    monkeypatch.setattr(comfy.model_management, name, cancel_after_the_first)
    with pytest.raises(cancel):
        saved(model=model, clip=clip)
    (path,) = (output / "gguf").iterdir()
    assert f"the save was stopped, but had finished gguf/{path.name}, " in warnings_in(caplog)[-1]


def test_prompts_without_calibrate_are_pointed_out(output, clip, caplog):
    saved(clip=clip, prompts=" \n")
    assert "calibrate is off" not in caplog.text
    assert "calibrated" not in saved(clip=clip, prompts="a fox")
    assert "the prompts are not used, because calibrate is off" in caplog.text


@pytest.mark.parametrize("mix", ["F16", "BF16", "F32"])
def test_a_file_of_floats_is_not_called_calibrated(mix, output, clip):
    line = saved(mix=mix, clip=clip, calibrate=True)
    assert "without calibration" in line and "calibrated" not in line
    assert "quantize.calibration" not in read_gguf(output / line.split(",")[0]).metadata


def test_nothing_to_save(output):
    with pytest.raises(GGUFError, match="Connect a MODEL or a CLIP"):
        saved()
