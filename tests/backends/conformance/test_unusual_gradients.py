"""What autograd may send into a backward pass, and the hooks that it may run it under."""

import pytest
import torch
from kit.compare import check
from kit.problems import as_function, for_product
from kit.training import assert_learned_the_same, step
from torch.utils.checkpoint import checkpoint

import masking_fast as mf

MASK = mf.Mask.tridiagonal(10)


@pytest.fixture(params=["loss", "elbo", "product", "structure", "sigmoid"])
def op(request, draw):
    problem = draw(MASK, 5)
    theta = problem["transition_logits"]
    ops = {
        "loss": (mf.masking_loss, problem),
        "elbo": (mf.masked_elbo, problem),
        "product": (mf.transition_product, for_product(problem)),
        "structure": (mf.transition_structure, {"transition_logits": theta, "support": MASK, "beta": 0.2}),
        "sigmoid": (mf.tempered_sigmoid, {"s": theta, "beta": 0.2}),
    }
    return as_function(*ops[request.param])


def test_zeros_that_have_no_memory(op):
    function, inputs = op
    for gradient in torch.autograd.grad(function(*inputs).sgn().sum(), inputs):
        assert not gradient.any()


def test_a_negation_not_yet_made(op):
    function, inputs = op
    ones = torch.ones_like(function(*inputs))
    lazy, made = (torch.autograd.grad(function(*inputs), inputs, x) for x in (torch._neg_view(ones), -ones))
    torch.testing.assert_close(lazy, made)


def test_a_batch_of_gradients(op):
    function, inputs = op
    at_once, in_turn = (
        torch.autograd.functional.jacobian(function, inputs, vectorize=v) for v in (True, False)
    )
    torch.testing.assert_close(at_once, in_turn)


def test_a_gradient_penalty_under_hooks(op):
    function, inputs = op

    def penalty(*tensors):
        return torch.autograd.grad(function(*tensors).sum(), tensors, create_graph=True)[0].square().sum()

    expected = torch.autograd.grad(penalty(*inputs), inputs)
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(torch.autograd.grad(penalty(*inputs), inputs), expected)
    remade = checkpoint(penalty, *inputs, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(remade, inputs), expected)


def test_learning_under_hooks(draw):
    problem, plain, hooked = draw(MASK, 20), mf.MaskingLoss(MASK), mf.MaskingLoss(MASK)
    expected = step(plain, problem["logits"], problem["target"])
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(step(hooked, problem["logits"], problem["target"]), expected)
    assert_learned_the_same(hooked, plain)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.large
def test_the_gradient_of_theta_over_very_many_rows(draw, backend, smoothing):
    if backend.name == "reference":
        pytest.skip("its float32 sums are torch's own")
    problem = draw(mf.Mask.full(2), 4, label_smoothing=smoothing)
    problem |= {"logits": problem["logits"].repeat(100_000, 1), "target": problem["target"].repeat(100_000)}
    check(mf.masking_loss, problem)
