"""16-bit logits: float32 inside, and one rounding of the gradient, after any scaling."""

import math

import pytest
import torch
from kit import masks
from kit.compare import assert_finite, assert_same_bits, check, evaluate
from kit.problems import for_product

import masking_fast as mf

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_confident_prediction_keeps_its_small_loss_and_gradient(draw, dtype):
    problem = draw(mf.Mask.identity(10), 8, dtype=dtype, scale=0.0, structure_weight=0.0, reduction="none")
    problem["logits"].scatter_(1, problem["target"][:, None], math.log(9 * 999))
    assert check(mf.masking_loss, problem)["value"].tolist() == pytest.approx([1e-3] * 8, rel=0.05)


def test_a_scaled_float16_gradient_does_not_underflow(draw, soft):
    # Most cells of the unscaled gradient are below the least float16.
    problem = draw(mf.Mask.tridiagonal(1000), 64, dtype=torch.float16, soft=soft, scale=3.0)
    assert_finite(check(lambda **problem: 2**16 * mf.masking_loss(**problem) / 2**6, problem, slack=16))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.large
def test_sums_over_many_rows(draw, dtype, reduction):
    # The sum is past the largest float16, and the count past the last integer that either dtype holds.
    problem = draw(mf.Mask.tridiagonal(3), 70_000, dtype=dtype, leak=0.1, tensor_leak=True)
    # The gradient of θ is the difference of two sums that are each ten times its size.
    assert_finite(check(mf.masking_loss, problem | {"reduction": reduction}, slack=10))


@pytest.mark.parametrize("autocast", HALVES, ids=str)
@pytest.mark.repeatable
def test_autocast_changes_nothing(backend, draw, soft, autocast):
    for dtype in (autocast, torch.float32):
        problem = draw(masks.ladder(20), 9, dtype=dtype, soft=soft, weighted=True, leak=0.1)
        for op, arguments in [(mf.masking_loss, problem), (mf.transition_product, for_product(problem))]:
            under_autocast = torch.autocast(backend.device, dtype=autocast)(op)
            assert_same_bits(evaluate(under_autocast, arguments), evaluate(op, arguments))
