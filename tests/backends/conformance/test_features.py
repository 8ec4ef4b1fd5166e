"""Each op and each of its options, on small problems."""

import pytest
import torch
from kit import masks
from kit.compare import check, evaluate
from kit.problems import DTYPES, ELBO_FEATURES, LOSS_FEATURES, for_product, leaves

import masking_fast as mf


@pytest.mark.parametrize("feature", LOSS_FEATURES)
def test_masking_loss(draw, dtype, feature):
    problem = draw(masks.random(21, 0.2), 19, dtype=dtype, reduction="none", **LOSS_FEATURES[feature])
    assert check(mf.masking_loss, problem)["value"].dtype == torch.float32


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("feature", ["plain", "weighted", "smoothed-with-all", "soft-with-all"])
def test_reductions(draw, feature, reduction):
    check(mf.masking_loss, draw(mf.Mask.tridiagonal(10), 37, reduction=reduction, **LOSS_FEATURES[feature]))


@pytest.mark.parametrize("feature", ELBO_FEATURES)
def test_masked_elbo(draw, feature):
    check(mf.masked_elbo, draw(mf.Mask.tridiagonal(33), 18, **ELBO_FEATURES[feature]))


@pytest.mark.parametrize("feature", ["plain", "tensor-leak", "per-sample"])
def test_transition_product(draw, dtype, feature):
    problem = for_product(draw(masks.random(21, 0.2), 19, dtype=dtype, **ELBO_FEATURES[feature]))
    log_p = check(mf.transition_product, problem)["value"]
    assert log_p.dtype == torch.float32
    torch.testing.assert_close(log_p.exp().sum(1), log_p.new_ones(19))


@pytest.mark.parametrize("leak", [0.0, 1e-12, 1.0])
def test_a_leak_at_the_ends_of_its_range(draw, soft, leak):
    check(mf.masking_loss, draw(mf.Mask.tridiagonal(12), 9, soft=soft, leak=leak, tensor_leak=True))


@pytest.mark.parametrize("per_sample", [False, True])
def test_every_input_in_low_precision(draw, dtype, soft, per_sample):
    problem = draw(masks.ladder(12), 9, dtype=dtype, soft=soft, per_sample=per_sample, weighted=True)
    problem["leak"] = problem["logits"].new_tensor(0.125)
    for name in ["transition_logits", "weight"] + ["target"] * soft:
        problem[name] = problem[name].to(dtype)
    check(mf.masking_loss, problem)


@pytest.mark.parametrize("wanted", ["logits", "transition_logits", "leak"])
def test_one_gradient_alone(draw, soft, wanted):
    problem = draw(masks.ladder(12), 9, soft=soft, leak=0.1, tensor_leak=True)
    expected = evaluate(mf.masking_loss, problem, torch.ones_like)[wanted]
    leaf = leaves(problem)[wanted]
    mf.masking_loss(**problem | {wanted: leaf}).backward()
    torch.testing.assert_close(leaf.grad, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(draw, soft, mode):
    problem = draw(masks.ladder(12), 9, soft=soft, leak=0.1)
    with mode():
        value = mf.masking_loss(**problem)
    # The mask was first used in that mode; what it cached then must still serve a backward pass.
    torch.testing.assert_close(value, check(mf.masking_loss, problem)["value"])


def test_low_precision_logits_lose_nothing_more(draw):
    for dtype in DTYPES[1:]:
        problem = draw(mf.Mask.tridiagonal(50), 9, dtype=dtype, reduction="none")
        widened = problem | {"logits": problem["logits"].float()}
        torch.testing.assert_close(mf.masking_loss(**problem), mf.masking_loss(**widened))
