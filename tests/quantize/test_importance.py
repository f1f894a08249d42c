"""What is gathered of a Linear's inputs, and the rounding that it steers."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from lazygguf.quantize import importance
from lazygguf.quantize.blocks.gptq import GPTQ
from lazygguf.quantize.blocks.packing import QUANTIZERS
from lazygguf.quantize.importance import Importance, rounding, with_inputs
from lazygguf.quantize.model import CPU
from support.files import error


def inputs(seed, width=256, count=2000):
    """With a mean and five directions that all seeds share, and noise."""
    shared = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    own = torch.Generator().manual_seed(seed)
    along = torch.randn(count, 5, generator=own) @ shared[1:] / 2
    return shared[0] + along + torch.randn(count, width, generator=own) / 2


def gathered(x, calls=10):
    known = None
    for part in x.chunk(calls):
        known = with_inputs(known, part[None])
    return known


@pytest.mark.parametrize("calls", [10, 200])
def test_the_squares_are_exact_and_the_directions_most_of_the_hessian(calls, monkeypatch):
    monkeypatch.setattr(importance, "_VALUES_AT_ONCE", 256 * 70)
    x, state = inputs(1), torch.get_rng_state()
    found, hessian = gathered(x, calls), x.T @ x
    torch.testing.assert_close(found.squares, hessian.diagonal(), rtol=1e-5, atol=0)
    known = found.directions.T @ found.directions
    assert error(known + found.rest.diag(), hessian) < 0.06 and found.count == len(x)
    assert torch.linalg.eigvalsh(hessian - known)[0] > -1e-4 * hessian.trace()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
def test_a_layer_that_always_gets_the_same_token(scale):
    x = scale * inputs(1, count=1).expand(30, -1)
    found, weight = gathered(x, 30), torch.randn(8, 256)
    torch.testing.assert_close(
        found.directions.square().sum(0), found.squares, rtol=0.01, atol=0.01 * scale**2
    )
    rounded = gguf.dequantize(rounding(Type.Q4_K, found, CPU)(weight).numpy(), Type.Q4_K)
    assert error(torch.from_numpy(rounded), weight) < 0.1


def test_half_precision_does_not_overflow_and_a_call_that_has_is_passed_over():
    known = with_inputs(None, torch.full((4, 32), 60_000.0).half())
    assert known.squares[0] == 4 * 60_000.0**2
    assert with_inputs(known, torch.full((4, 32), torch.inf)) is known
    assert with_inputs(None, torch.empty(0, 32)) is None


@pytest.mark.parametrize("width", [256, 200])
@pytest.mark.parametrize("qtype", QUANTIZERS, ids=lambda qtype: Type(qtype).name)
def test_directions_lower_the_error_for_other_inputs(qtype, width):
    """Rows of 200 are no whole blocks, nor whole groups."""
    found, unseen = gathered(inputs(1, width)), inputs(2, width, 300)
    weight = torch.randn(32, width, generator=torch.Generator().manual_seed(3))

    def output_error(known):
        rounded = gguf.dequantize(rounding(qtype, known, CPU)(weight).numpy(), Type(qtype))
        lost = torch.from_numpy(rounded).view(weight.shape) - weight
        actual = (unseen @ lost.T).square().sum() / unseen.square().sum()
        assert found.output_squares(lost) == pytest.approx(actual.item(), rel=0.25)
        return actual.sqrt()

    assert output_error(found) < 0.6 * output_error(Importance(found.squares))


def test_gptq_factors_a_wide_hessian_as_torch_does():
    x, ticks = inputs(1, 1100), []
    hessian = x.T @ x + 1000 * torch.eye(1100)
    gptq = GPTQ(hessian, lambda: ticks.append(None))
    backwards = gptq.order.flip(0)
    upper = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    assert error(gptq.shares, upper / upper.diagonal()) < 1e-4 and len(ticks) == 3
