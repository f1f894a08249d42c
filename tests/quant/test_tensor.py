import copy

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.nn import functional

from lazygguf import dequant, ops
from lazygguf.ops import GGMLTensor
from lazygguf.quant import dispatch
from lazygguf.quant.samples import random_rows
from lazygguf.quant.tensor import pack_halves, packed_bytes, with_params
from support.files import error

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


def test_safetensors_refuses_it_instead_of_reading_past_its_bytes(weight, tmp_path):
    from safetensors.torch import save_file

    with pytest.raises(RuntimeError, match="cannot be saved"):
        save_file({"weight": weight}, tmp_path / "out.safetensors")
    assert not list(tmp_path.iterdir())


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


def test_gradients_reach_the_input(weight):
    x = torch.ones(2, 512, requires_grad=True)
    ops.linear(x, weight).sum().backward()
    assert error(x.grad[0], DENSE.sum(0)) < 1e-6
