"""The fused head gives what `F.linear` and then the loss give in float64."""

from functools import partial

import pytest
import torch
from kit import heads
from kit.backends import threads
from kit.compare import evaluate, upstream_like
from kit.problems import LOSS_FEATURES, in_float64
from kit.training import assert_learned_the_same

import masking_fast as mf

MASK = mf.Mask.tridiagonal(13)


@pytest.fixture
def draw(backend, monkeypatch):
    heads.shrink_chunks(monkeypatch)
    return partial(heads.draw, device=backend.device)


def check(problem, upstream=upstream_like):
    """A 16-bit gradient is rounded in the logits, in each chunk's product, and at the end."""
    actual = evaluate(mf.linear_masking_loss, problem, upstream)
    with mf.backend("reference"):
        expected = evaluate(heads.unfused, in_float64(problem), upstream)
    for name, truth in expected.items():
        assert name == "value" or actual[name].dtype == problem[name].dtype
        allowed = max(2 * torch.finfo(actual[name].dtype).eps, 2e-5) * float(truth.abs().max()) + 1e-6
        torch.testing.assert_close(
            actual[name].to(truth), truth, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize(
    "feature", ["plain", "weighted", "per-sample-structure", "smoothed-with-all", "soft-with-all"]
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_features(draw, feature, reduction):
    check(draw(MASK, 7, reduction=reduction, **LOSS_FEATURES[feature]))


@pytest.mark.parametrize("bias", [True, False])
def test_dtypes(draw, dtype, bias):
    check(draw(MASK, 7, dtype=dtype, bias=bias, reduction="sum", **LOSS_FEATURES["tensor-leak"]))


@pytest.mark.parametrize(
    ("batch", "classes", "width"),
    [(5, 1, 1), (11, 63, 15), (13, 65, 17), (14, 97, 48), (195, 200, 65), (205, 1031, 131), (9, 33, 512)],
)
@pytest.mark.large
def test_shapes_around_the_tiles_of_the_products(draw, monkeypatch, batch, classes, width):
    heads.shrink_chunks(monkeypatch, batch - 1)
    problem = draw(mf.Mask.tridiagonal(classes), batch, width, leak=0.1, structure_weight=0.0)
    problem["head_weight"] /= 8
    with threads(3):
        check(problem)


@pytest.mark.parametrize("frozen", heads.OPERANDS)
def test_a_frozen_operand(draw, frozen):
    problem = draw(MASK, 7)
    everything = evaluate(mf.linear_masking_loss, problem)
    found = evaluate(partial(mf.linear_masking_loss, **{frozen: problem.pop(frozen)}), problem)
    torch.testing.assert_close(found, {name: x for name, x in everything.items() if name != frozen})


def test_a_module_learns_once_from_all_its_chunks(backend, draw):
    fused, linear, criterion = heads.twins(MASK)
    problem = draw(MASK, 7, ignored=0.2)
    fused.to(backend.device)(problem["features"], problem["target"]).backward()
    with mf.backend("reference"):
        criterion(linear(problem["features"].cpu()), problem["target"].cpu()).backward()
    assert_learned_the_same(fused, criterion, rtol=1e-4)
    torch.testing.assert_close(fused.linear.weight.grad.cpu(), linear.weight.grad)
