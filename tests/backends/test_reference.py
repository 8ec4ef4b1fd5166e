"""The float64 reference is the spec of every kernel, so it is checked against independent formulas."""

import pytest
import torch
from kit import masks, oracle
from kit.compare import evaluate
from kit.problems import ELBO_FEATURES, LOSS_FEATURES, as_function, draw, for_product
from torch.autograd import gradcheck, gradgradcheck

import masking_fast as mf


@pytest.fixture(params=masks.FAMILIES)
def mask(request):
    return masks.FAMILIES[request.param](12)


def draw64(mask, batch, **features):
    return draw(mask, batch, dtype=torch.float64, **features)


def assert_matches_oracle(name, problem):
    actual, expected = evaluate(getattr(mf, name), problem), evaluate(getattr(oracle, name), problem)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


def assert_twice_differentiable(op, problem):
    function, inputs = as_function(op, problem)
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_an_example_worked_by_hand():
    # Class 0 keeps its label with 3/4 and gives label 1 with 1/4; class 1 always keeps it.
    mask = mf.Mask.from_pairs([(0, 1)], 2)
    theta = torch.tensor([3.0, 1.0, 1.0], dtype=torch.float64).log()
    logits = torch.tensor([[0.8, 0.2], [0.8, 0.2]], dtype=torch.float64).log()
    elbo = mf.masked_elbo(logits, torch.tensor([0, 1]), theta, mask, leak=0.1, structure_weight=0.0)
    assert elbo.exp().tolist() == pytest.approx([0.9 * 0.6 + 0.05, 0.9 * 0.4 + 0.05])


@pytest.mark.parametrize("feature", ELBO_FEATURES)
def test_masked_elbo(mask, feature):
    assert_matches_oracle("masked_elbo", draw64(mask, 9, **ELBO_FEATURES[feature]))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("feature", LOSS_FEATURES)
def test_masking_loss(mask, feature, reduction):
    assert_matches_oracle("masking_loss", draw64(mask, 9, reduction=reduction, **LOSS_FEATURES[feature]))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("full", [False, True])
def test_a_learning_loss_with_no_kernel(mask, full, reduction):
    problem = draw64(mask, 9, weighted=True, ignored=0.3, reduction=reduction)
    options = {name: problem[name] for name in ("weight", "reduction")}
    criterion = mf.MaskingLoss(mask, support=None if full else mask, **options)
    start = criterion.transition()
    problem |= {"transition_logits": start.values.double().log(), "support": start.support}
    expected = evaluate(oracle.masking_loss, problem | {"leak": start.leak, "structure_weight": 0.0})
    actual = evaluate(lambda logits, target, **_: criterion(logits, target), problem)
    for name in ("value", "logits"):  # The module's transition is float32.
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("leak", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("per_sample", [False, True])
def test_transition_product(mask, per_sample, leak):
    problem = draw64(mask, 9, per_sample=per_sample, leak=leak, tensor_leak=True)
    assert_matches_oracle("transition_product", for_product(problem))


@pytest.mark.parametrize("leak", [0.0, 1.0])
@pytest.mark.parametrize("soft", [False, True])
def test_the_leak_has_a_gradient_at_both_ends_of_its_range(mask, soft, leak):
    assert_matches_oracle("masking_loss", draw64(mask, 9, soft=soft, leak=leak, tensor_leak=True))


@pytest.mark.parametrize("tempering", [{}, {"alpha": 0.2, "beta": 0.1}], ids=["default", "mild"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_structure(mask, per_sample, tempering):
    problem = draw64(mask, 4, per_sample=per_sample, wider=True, structure_weight=1.0, **tempering)
    theta = problem["transition_logits"]
    assert_matches_oracle("masked_elbo", problem)
    assert_matches_oracle("tempered_sigmoid", {"s": theta.sigmoid() / 4, **tempering})
    structure = {"transition_logits": theta, "support": problem["support"], **tempering}
    assert_matches_oracle("transition_structure", structure)


@pytest.mark.parametrize("feature", LOSS_FEATURES)
def test_masking_loss_is_twice_differentiable(feature):
    problem = draw64(masks.ladder(5), 4, reduction="none", alpha=0.2, beta=0.1, **LOSS_FEATURES[feature])
    assert_twice_differentiable(mf.masking_loss, problem)


@pytest.mark.parametrize("per_sample", [False, True])
def test_the_other_ops_are_twice_differentiable(per_sample):
    problem = draw64(masks.ladder(5), 4, per_sample=per_sample, leak=0.1, tensor_leak=True)
    theta, tempering = problem["transition_logits"], {"alpha": 0.2, "beta": 0.1}
    assert_twice_differentiable(mf.masked_elbo, problem)
    assert_twice_differentiable(mf.transition_product, for_product(problem))
    assert_twice_differentiable(mf.tempered_sigmoid, {"s": theta.sigmoid(), **tempering})
    structure = {"transition_logits": theta, "support": problem["mask"], **tempering}
    assert_twice_differentiable(mf.transition_structure, structure)


def test_second_derivatives_at_a_leak_of_zero():
    problem = draw64(masks.ladder(5), 4, leak=0.0, tensor_leak=True)
    actual, expected = (
        torch.autograd.functional.hessian(*as_function(op, problem))
        for op in (mf.masking_loss, oracle.masking_loss)
    )
    torch.testing.assert_close(actual, expected)
