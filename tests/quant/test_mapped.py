"""The read-only map: files larger than memory, writes to what was loaded, and running out."""

import copy
import errno
import mmap
import pickle
import sys

import gguf
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.container import read_gguf
from lazygguf.damage.checks import FileCheck
from lazygguf.dequant import dequantize_tensor
from lazygguf.errors import GGUFError, OutOfMemory, is_out_of_memory
from lazygguf.loader import gguf_clip_loader, gguf_sd_loader
from lazygguf.quant.mapped import extent_of, is_mapped, record_source
from lazygguf.quant.tensor import packed_bytes
from lazygguf.weights import rows
from lazygguf.weights.read import map_tensors
from support.files import Model
from support.originals import FIXTURES, seeded
from support.sparse import write_sparse


@pytest.mark.skipif(sys.platform == "win32", reason="NTFS would fill the file")
@pytest.mark.parametrize("qtype", [Type.Q4_K, Type.F16], ids=lambda qtype: qtype.name)
def test_a_file_larger_than_ram_and_swap_opens(qtype, tmp_path, monkeypatch):
    # To the damage check the file is one hole.
    monkeypatch.setattr(FileCheck, "report", lambda self, findings: None)
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    count = 2 * memory // gguf.quant_shape_to_byte_shape((4096,), qtype)[0]
    path = write_sparse(tmp_path / "m.gguf", "flux", {"w": ((count, 4096), qtype)})
    weight = map_tensors(read_gguf(path))["w"]
    assert path.stat().st_size > memory and weight.shape == (count, 4096)
    last_row = dequantize_tensor(rows.take(weight, slice(-1, None)), torch.float32)
    assert torch.equal(last_row, torch.zeros(1, 4096))
    if qtype != Type.F16:  # Floats must be writable, which takes memory.
        assert gguf_sd_loader(path)[0]["w"].shape == weight.shape
    path.unlink()


@pytest.fixture
def mixed(tmp_path):
    """A small and a large stretch of float tensors, between packed ones."""
    shapes = {
        "small": (64,),
        "q1": (600, 2048),
        "a": (1500, 2048),
        "b": (1500, 2048),
        "q2": (600, 2048),
    }
    model = Model.of({name: seeded(name, shape) for name, shape in shapes.items()}, "flux")
    return model.quantized(only="q"), model.write(tmp_path / "m.gguf")


def test_plain_tensors_may_be_written_to_and_the_file_stays(mixed):
    model, path = mixed
    before, weights = path.read_bytes(), gguf_sd_loader(path)[0]
    for name in ("small", "a", "b"):
        assert torch.equal(weights[name].add_(1), model.dense()[name] + 1)
    assert is_mapped(packed_bytes(weights["q1"])) and path.read_bytes() == before
    for weight in gguf_clip_loader(FIXTURES / "t5.gguf").values():
        assert not weight.zero_().any()


def test_only_the_float_tensors_are_charged_and_not_copied(mixed, monkeypatch):
    charged, real = [], mmap.mmap

    def recording(descriptor, length, access, **options):
        charged.extend([length] * (access != mmap.ACCESS_READ))
        return real(descriptor, length, access=access, **options)

    monkeypatch.setattr(mmap, "mmap", recording)
    weights = gguf_sd_loader(mixed[1])[0]
    (length,) = charged
    assert 0 <= length - 2 * weights["a"].nbytes < mmap.ALLOCATIONGRANULARITY


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_copying_into_a_mapped_weight_gives_it_memory_first(mode, mixed):
    model, path = mixed
    before, weights = path.read_bytes(), gguf_sd_loader(path)[0]
    parameter = torch.nn.Parameter(weights["q1"], False)
    with mode():
        parameter.data.copy_(weights["q2"])
    assert torch.equal(parameter.dequantize(), model.dense()["q2"]) and path.read_bytes() == before


def test_a_copy_of_the_bytes_keeps_no_tie_to_the_file(mixed):
    data = packed_bytes(gguf_sd_loader(mixed[1])[0]["q1"])
    noted = data.clone()
    record_source(noted, extent_of(data))
    for original in (data, noted):
        for twin in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            assert torch.equal(twin, data) and extent_of(twin) is None


def windows_error(code):
    error = OSError(errno.EINVAL, "The paging file is too small for this operation to complete")
    error.winerror = code
    return error


def real_allocation_failure():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 60, dtype=torch.uint8)
    return failure.value


LACKS = {
    "ENOMEM": OSError(errno.ENOMEM, "Cannot allocate memory"),
    "commit": windows_error(1455),
    "torch": real_allocation_failure(),
    "python": MemoryError(),
}


@pytest.mark.parametrize("lack", LACKS)
@pytest.mark.parametrize(
    "place",
    [
        "lazygguf.container.header._Parser",
        "lazygguf.weights.read.MappedFile",
        "lazygguf.weights.text_encoder.fold_nvfp4_scales",
        "lazygguf.vocab.spiece.SentencePieceProcessor",
    ],
)
def test_a_lack_of_memory_is_never_blamed_on_the_file(place, lack, monkeypatch):
    def fail(*_, **__):
        raise LACKS[lack]

    monkeypatch.setattr(place, fail)
    with pytest.raises(
        OutOfMemory, match=r"^Out of memory while loading .*gemma2\.gguf.*page file"
    ):
        gguf_clip_loader(FIXTURES / "gemma2.gguf")


def test_other_errors_are_not_taken_for_it():
    others = [OSError(errno.EACCES, "out of memory.gguf"), GGUFError("out of memory.gguf", "cut")]
    assert not any(map(is_out_of_memory, [*others, windows_error(5), RuntimeError("a shape")]))


def test_the_command_says_it_in_one_line(command, monkeypatch):
    def fail(*_):
        raise LACKS["torch"]

    monkeypatch.setattr("lazygguf.quant.diagnose._matches_reference", fail)
    status, _, errors = command("doctor", "--device", "cpu")
    assert status == 1 and errors.startswith("lazygguf: Out of memory") and errors.count("\n") == 1


def test_without_memory_to_make_tensors_writable_none_is_handed_out(mixed, monkeypatch):
    real_map = mmap.mmap

    def short_of_memory(*arguments, access, **options):
        if access == mmap.ACCESS_COPY:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return real_map(*arguments, access=access, **options)

    monkeypatch.setattr(mmap, "mmap", short_of_memory)
    with pytest.raises(OutOfMemory, match=r"m\.gguf"):
        gguf_sd_loader(mixed[1])
