"""The tempered sigmoid f, f(s) straight from θ, and the structure term K."""

import math

import pytest
import torch
from kit import masks
from kit.backends import threads
from kit.compare import assert_finite, check, evaluate

import masking_fast as mf

# f has the slope 1/4β = 50, which multiplies the rounding of s.
STEEP = 4


@pytest.mark.parametrize("shape", [(), (0,), (1,), (17,), (3, 5, 7), (70_001,)], ids=str)
def test_tempered_sigmoid(backend, dtype, shape):
    s = torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 10
    assert check(mf.tempered_sigmoid, {"s": s.to(backend.device, dtype)})["value"].dtype == dtype


def test_tempered_sigmoid_saturates_without_nan(backend):
    s = torch.tensor([-math.inf, -1e30, 0.0, 0.25, 1.0, 1e30, math.inf], device=backend.device)
    results = check(mf.tempered_sigmoid, {"s": s, "alpha": 0.25, "beta": 1e-4})
    assert results["value"].tolist() == pytest.approx([0, 0, 0, 0.5, 1, 1, 1], abs=1e-30)


@pytest.mark.parametrize("tempering", [{}, {"alpha": 0.2, "beta": 0.1}], ids=["default", "mild"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_transition_structure(draw, dtype, per_sample, tempering):
    support = masks.ladder(40)
    theta = draw(support, 5, per_sample=per_sample)["transition_logits"].to(dtype)
    problem = {"transition_logits": theta, "support": support, **tempering}
    assert check(mf.transition_structure, problem, slack=STEEP)["value"].dtype == dtype


@pytest.mark.parametrize(
    ("support", "batch"),
    [
        (mf.Mask.tridiagonal(10), 0),
        (mf.Mask.tridiagonal(301), 131),
        pytest.param(masks.one_wide_row(4200), 2, marks=pytest.mark.large),
    ],
    ids=["empty", "many-narrow-rows", "one-wide-row"],
)
def test_transition_structure_shapes(draw, support, batch):
    theta = draw(support, batch, per_sample=True)["transition_logits"]
    with threads(3):
        check(mf.transition_structure, {"transition_logits": theta, "support": support}, slack=STEEP)


def test_transition_structure_with_cells_of_minus_infinity(draw):
    support = masks.ladder(20)
    theta = draw(support, 1)["transition_logits"]
    true, given = support.indices()
    theta[given == true + 1] = -math.inf
    assert_finite(
        check(mf.transition_structure, {"transition_logits": theta, "support": support}, slack=STEEP)
    )


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_heavy_structure_term(draw, per_sample):
    problem = draw(mf.Mask.tridiagonal(20), 5, support=mf.Mask.full(20), per_sample=per_sample)
    check(mf.masked_elbo, problem | {"structure_weight": 1.0}, slack=STEEP)
    check(mf.masked_elbo, problem | {"structure_weight": 2.0, "alpha": 0.1, "beta": 0.03}, slack=STEEP)


def test_the_structure_gradient_survives_a_saturated_sigmoid(draw):
    # Each forbidden cell holds 1/2: (s − α)/β = 90, where f is exactly 1 in float32.
    problem = draw(mf.Mask.identity(2), 1, support=mf.Mask.full(2), leak=1.0, structure_weight=1.0)
    problem["transition_logits"].zero_()
    results = evaluate(mf.masking_loss, problem, torch.ones_like)
    assert float(results["value"]) == pytest.approx(math.log(2) + 90)
    assert results["transition_logits"].tolist() == pytest.approx([-25, 25, 25, -25])
