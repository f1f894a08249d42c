import copy
import io
import pickle

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from torch.nn import functional

from lazygguf import dequant, ops
from lazygguf.loader import gguf_sd_loader
from lazygguf.ops import GGMLTensor
from lazygguf.quant import dispatch
from lazygguf.quant.samples import random_rows
from lazygguf.quant.tensor import pack_halves, packed_bytes, with_params
from support.files import Model, error
from support.originals import seeded

BYTES = random_rows(Type.Q6_K, 12, 512)
DENSE = torch.from_numpy(gguf.dequantize(BYTES, Type.Q6_K))


@pytest.fixture
def weight():
    return GGMLTensor.pack(torch.tensor(BYTES), Type.Q6_K, (12, 512))


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def mode(request, weight):
    with request.param():
        yield


def test_it_reports_the_weights_shape_and_the_packed_size(weight):
    assert weight.shape == weight.size() == (12, 512)
    assert (weight.dtype, weight.nbytes) == (torch.float32, BYTES.nbytes)
    assert dequant.is_quantized(weight) and not dequant.is_quantized(DENSE)


def test_dequantize_takes_packed_and_dense(weight):
    assert torch.equal(dequant.dequantize_tensor(weight, torch.float32), DENSE)
    assert torch.equal(dequant.dequantize_tensor(DENSE, torch.float16), DENSE.half())


def test_a_narrow_label_loses_nothing(weight, mode):
    relabelled = weight.to(torch.bfloat16).to("cpu", torch.float16).detach()
    assert isinstance(relabelled, GGMLTensor) and relabelled.dtype == torch.float16
    assert torch.equal(dequant.dequantize_tensor(relabelled, torch.float32), DENSE)
    assert torch.equal(torch.empty(12, 512).copy_(relabelled), DENSE)


def test_results_are_plain_tensors(weight, mode):
    x = torch.ones(2, 3, 512)
    for found, expected in ((weight * 2, DENSE * 2), (functional.linear(x, weight), x @ DENSE.T)):
        assert type(found) is torch.Tensor
        assert error(found, expected) < 1e-6


def test_copies_are_independent(weight):
    parameter = torch.nn.Parameter(weight, False)
    for twin in (weight.clone(), copy.deepcopy(weight), copy.deepcopy(parameter)):
        assert (
            isinstance(twin, GGMLTensor) and packed_bytes(twin).data_ptr() != parameter.data_ptr()
        )
        assert torch.equal(twin.dequantize(), DENSE)
    assert isinstance(copy.deepcopy(parameter), torch.nn.Parameter)


def test_writing_in_place_is_refused(weight, mode):
    with pytest.raises(RuntimeError, match="in place"):
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="in place"):
        weight.copy_(DENSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_safetensors_saves_its_values(dtype, weight, tmp_path):
    labelled = weight.to(dtype)
    save_file({"a": labelled, "tied to a": labelled.detach()}, tmp_path / "out.safetensors")
    saved = load_file(tmp_path / "out.safetensors")
    assert len(saved) == 2 and all(torch.equal(w, DENSE.to(dtype)) for w in saved.values())


def through_torch_save(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(weight):
    return pickle.loads(pickle.dumps(weight))


@pytest.fixture(params=["tensor", "parameter"])
def mapped_weight(request, tmp_path):
    path = Model("flux", {}, {"w": (BYTES, Type.Q6_K)}).write(tmp_path / "m.gguf")
    weight = gguf_sd_loader(path)[0]["w"]
    return torch.nn.Parameter(weight, False) if request.param == "parameter" else weight


@pytest.mark.parametrize("copied", [copy.copy, through_pickle, through_torch_save])
def test_it_is_copied_and_pickled_packed(copied, mapped_weight, mode):
    twin = copied(mapped_weight)
    assert isinstance(twin, GGMLTensor) and twin.nbytes == BYTES.nbytes
    assert isinstance(twin, torch.nn.Parameter) == isinstance(mapped_weight, torch.nn.Parameter)
    assert torch.equal(twin.dequantize(), DENSE)


def test_its_bytes_go_to_shared_memory(mapped_weight, mode):
    assert not mapped_weight.is_shared() and mapped_weight.share_memory_() is mapped_weight
    assert mapped_weight.is_shared() and torch.equal(mapped_weight.dequantize(), DENSE)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("needs_gradient", ["nothing", "x", "bias"])
def test_f_linear_stays_packed(mode, needs_gradient, weight, monkeypatch):
    x = seeded("x", (2, 3, 512)).transpose(0, 1).requires_grad_(needs_gradient == "x")
    bias = seeded("bias", (12,)).requires_grad_(needs_gradient == "bias")
    with mode(), monkeypatch.context() as patch:
        patch.setattr(dispatch, "dequantize", None)
        found = functional.linear(x, weight, bias=bias)
    with mode():
        expected = functional.linear(x, DENSE, bias)
    assert error(found.detach(), expected.detach()) < 1e-6
    assert found.requires_grad == expected.requires_grad
    if found.requires_grad:
        leaf = x if needs_gradient == "x" else bias
        gradients = [torch.autograd.grad(out.square().sum(), leaf)[0] for out in (found, expected)]
        assert error(*gradients) < 1e-5


@pytest.mark.parametrize(
    ("dequant_dtype", "expected"),
    [(None, DENSE), ("target", DENSE), (torch.float16, DENSE.half().float())],
    ids=["none", "target", "float16"],
)
def test_the_third_argument_rounds(dequant_dtype, expected, weight):
    assert torch.equal(dequant.dequantize_tensor(weight, torch.float32, dequant_dtype), expected)


def test_a_lookup_dequantizes_only_its_rows(weight, monkeypatch):
    dequantized, dequantize = [], dispatch.dequantize
    monkeypatch.setattr(
        dispatch,
        "dequantize",
        lambda rows, *rest: dequantized.append(len(rows)) or dequantize(rows, *rest),
    )
    ids = torch.tensor([[3, 11, 3]])
    assert torch.equal(functional.embedding(ids, weight), DENSE[ids])
    assert dequantized == [3]


def test_a_factor_and_regrouped_columns_reach_values_and_products(weight):
    changed = with_params(weight, factor=0.3, column_groups=(2, 4))
    expected = (DENSE * 0.3).view(12, 4, 2, 64).transpose(1, 2).reshape(12, 512)
    x = torch.randn(5, 512, generator=torch.Generator().manual_seed(0))
    assert torch.equal(changed.dequantize(), expected)
    assert error(ops.linear(x, changed, torch.ones(12)), x @ expected.T + 1) < 1e-6


def test_rows_that_are_not_whole_blocks():
    flat = GGMLTensor.pack(torch.tensor(BYTES), Type.Q6_K, (64, 96))
    x = torch.ones(2, 96)
    assert error(ops.linear(x, flat), x @ DENSE.view(64, 96).T) < 1e-6


def test_bfloat16_is_viewed_in_place():
    dense = DENSE.bfloat16()
    assert packed_bytes(pack_halves(dense)).data_ptr() == dense.data_ptr()
    assert torch.equal(dequant.dequantize_tensor(pack_halves(dense), torch.float32), dense.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_assigning_data_changes_the_values_the_shape_and_the_dtype(dtype):
    packed = GGMLTensor.pack(torch.from_numpy(random_rows(Type.Q8_0, 4, 32)), Type.Q8_0, (4, 32))
    weight, new = torch.nn.Parameter(packed, requires_grad=False), torch.arange(21).view(7, 3) / 4
    weight.data = new.to(dtype)
    assert (weight.shape, weight.dtype, packed.shape) == ((7, 3), dtype, (4, 32))
    assert torch.equal(weight.dequantize(), new.to(dtype))
    assert torch.equal(torch.nn.functional.linear(torch.eye(3), weight), new.T)
