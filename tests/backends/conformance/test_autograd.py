"""Second backward passes, second derivatives and checkpointing."""

import pytest
import torch
from kit import masks
from kit.compare import assert_same_bits, check, evaluate, grad_output_like
from kit.problems import LOSS_FEATURES, as_function, for_product, leaves
from torch.utils.checkpoint import checkpoint

import masking_fast as mf

MILD = {"alpha": 0.2, "beta": 0.1}
LOSSES = ["tensor-leak", "per-sample-structure", "weighted", "smoothed-with-all", "soft-with-all"]


@pytest.fixture(
    params=[*LOSSES, "masked_elbo", "transition_product", "transition_structure", "tempered_sigmoid"]
)
def call(request, draw):
    """An op and its arguments."""
    mask = masks.ladder(9)
    if request.param in LOSSES:
        return mf.masking_loss, draw(mask, 6, **MILD, **LOSS_FEATURES[request.param])
    problem = draw(mask, 6, leak=0.1, tensor_leak=True)
    theta = problem["transition_logits"]
    arguments = {
        "masked_elbo": problem | MILD,
        "transition_product": for_product(problem),
        "transition_structure": {"transition_logits": theta, "support": mask, **MILD},
        "tempered_sigmoid": {"s": theta.sigmoid(), **MILD},
    }
    return getattr(mf, request.param), arguments[request.param]


@pytest.mark.repeatable
def test_a_second_backward_gives_the_same_gradient(call):
    function, inputs = as_function(*call)
    value = function(*inputs)
    first = torch.autograd.grad(value, inputs, grad_output_like(value), retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    for gradient in first:
        gradient.mul_(0)
    assert_same_bits(torch.autograd.grad(value, inputs, grad_output_like(value)), kept)


def test_a_leak_whose_memory_moves_before_the_backward_pass(backend, draw):
    if backend.name == "reference":
        pytest.skip("it keeps no addresses")

    def moving(**problem):
        leak = problem["leak"].clone()
        loss = mf.masking_loss(**problem | {"leak": leak})
        before, leak.data = leak.data, leak.data.clone()
        before.fill_(0.9)
        return loss

    check(
        moving,
        draw(masks.ladder(20), 9, label_smoothing=0.1, leak=0.1, tensor_leak=True),
        truth=mf.masking_loss,
    )


def test_second_derivatives(call):
    op, problem = call

    def gradient_penalty(**arguments):
        # The square makes the `grad_output` depend on the inputs as well.
        inputs = [arguments[name] for name in leaves(problem)]
        gradients = torch.autograd.grad(op(**arguments).square().mean(), inputs, create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    results = check(gradient_penalty, problem, slack=10)
    assert all(result.any() for result in results.values())


@pytest.mark.repeatable
def test_checkpointing(call):
    op, problem = call
    recomputed = evaluate(lambda **arguments: checkpoint(op, use_reentrant=False, **arguments), problem)
    assert_same_bits(recomputed, evaluate(op, problem))


def test_the_loss_may_be_scaled_in_place(draw, soft):
    problem = draw(masks.ladder(9), 6, soft=soft)
    for reduction in ["mean", "none"]:
        check(lambda **problem: mf.masking_loss(**problem).div_(4), problem | {"reduction": reduction})


def test_logits_changed_before_backward_are_noticed_or_harmless(draw):
    problem = draw(masks.ladder(9), 6)
    expected = evaluate(mf.masking_loss, problem, torch.ones_like)["logits"]
    leaf = leaves(problem)["logits"]
    logits = leaf.clone()
    loss = mf.masking_loss(**problem | {"logits": logits})
    logits.neg_()
    try:
        loss.backward()
    except RuntimeError as error:
        if "inplace" not in str(error):
            raise
    else:
        torch.testing.assert_close(leaf.grad, expected)
