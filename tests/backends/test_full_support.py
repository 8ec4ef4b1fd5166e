"""Where every cell is stored and theta takes a gradient, soft targets go through torch's matrix products."""

import pytest
import torch
from kit.compare import check
from kit.problems import LOSS_FEATURES, draw, for_product

import masking_fast as mf
from masking_fast.backends.full_support import LEAST_CLASSES_WITH_THETA as CLASSES

FULL = mf.Mask.full(CLASSES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("feature", ["smoothed", "soft", "smoothed-with-all", "soft-with-all"])
def test_the_loss_is_the_references(feature, reduction, dtype):
    features = LOSS_FEATURES[feature] | {"wider": False, "per_sample": False, "structure_weight": 0.1}
    problem = draw(FULL, 9, dtype=dtype, reduction=reduction, support=FULL, **features)
    check(mf.masking_loss, problem | {"mask": mf.Mask.tridiagonal(CLASSES)})


def test_the_product_is_the_references():
    check(mf.transition_product, for_product(draw(FULL, 9, leak=0.1, tensor_leak=True)))


def test_a_likelihood_too_small_for_float32_keeps_its_logarithm():
    theta, logits = (200 * torch.eye(CLASSES)).flatten().requires_grad_(), 200 * torch.eye(CLASSES)[:1]
    assert mf.transition_product(logits, theta, FULL)[0, 1].item() == pytest.approx(-200 + 0.693, abs=0.01)


def test_an_ignored_row_may_hold_anything():
    problem = draw(FULL, 4, label_smoothing=0.1)
    problem["logits"][0], problem["target"][0] = torch.nan, -100
    assert all(part.isfinite().all() for part in check(mf.masking_loss, problem).values())
