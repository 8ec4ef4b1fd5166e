"""Shapes on both sides of each boundary where a kernel changes its tiling or its path."""

import pytest
import torch
from kit import masks
from kit.backends import threads
from kit.compare import assert_same_bits, check, evaluate
from kit.problems import LOSS_FEATURES, for_product

import masking_fast as mf

LEAKY = {"leak": 0.05, "tensor_leak": True, "reduction": "none"}


def test_class_counts_around_the_vector_widths(draw, dtype):
    for classes in [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257]:
        check(mf.masking_loss, draw(mf.Mask.tridiagonal(classes), 19, dtype=dtype, seed=classes, **LEAKY))


@pytest.mark.parametrize("classes", [10, 100])
def test_batches_around_the_tile_heights(draw, classes):
    mask = mf.Mask.tridiagonal(classes)
    for batch in [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33]:
        check(mf.masking_loss, draw(mask, batch, seed=batch, ignored=0.2, **LEAKY))


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("feature", ["plain", "per-sample", "soft"])
def test_every_count_of_sources_and_width_of_row(draw, dtype, feature, scattered):
    mask = masks.ladder(40, scattered=scattered)
    problem = draw(mask, 40, dtype=dtype, reduction="none", **LOSS_FEATURES[feature])
    if feature != "soft":
        problem["target"] = masks.shuffled(40, seed=1).to(problem["target"])
    check(mf.masking_loss, problem)


@pytest.mark.parametrize("family", masks.FAMILIES)
def test_mask_families(draw, family, soft):
    check(mf.masking_loss, draw(masks.FAMILIES[family](70), 21, soft=soft, **LEAKY))


@pytest.mark.parametrize("classes", [2047, 2048, 2049, 4500])
def test_long_rows(draw, dtype, classes):
    problem = draw(mf.Mask.column(classes, [0, classes - 1]), 6, dtype=dtype, **LEAKY)
    problem["target"][:3] = torch.tensor([0, classes - 1, classes - 2])
    check(mf.masking_loss, problem)


@pytest.mark.parametrize("feature", ["plain", "per-sample-structure", "soft"])
@pytest.mark.large
def test_a_support_row_of_thousands_of_cells(draw, feature):
    check(mf.masking_loss, draw(masks.one_wide_row(4200), 3, reduction="none", **LOSS_FEATURES[feature]))


def test_far_more_cells_than_logits(draw, soft):
    check(mf.masking_loss, draw(mf.Mask.full(200), 2, soft=soft, **LEAKY))


@pytest.fixture(scope="module")
def very_wide_mask():
    return mf.Mask.column(100_003, [77])


@pytest.mark.parametrize(
    ("batch", "count", "dtype"), [(1, 2, torch.float32), (2, 3, torch.bfloat16), (3, 2, torch.float32)]
)
@pytest.mark.large
def test_a_few_very_long_rows(draw, very_wide_mask, batch, count, dtype):
    problem = draw(very_wide_mask, batch, dtype=dtype, **LEAKY)
    problem["target"][:] = torch.tensor([77, 100_002, -100])[:batch]
    with threads(count):
        check(mf.masking_loss, problem)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    ("batch", "classes", "feature"),
    [(10_007, 11, "weighted"), (211, 503, "tensor-leak"), (211, 503, "per-sample"), (53, 2003, "smoothed")],
)
@pytest.mark.repeatable
@pytest.mark.large
def test_work_split_across_threads_is_right_and_repeatable(draw, batch, classes, feature, count):
    problem = draw(mf.Mask.column(classes, [3]), batch, reduction="none", **LOSS_FEATURES[feature])
    with threads(count):
        first = check(mf.masking_loss, problem)
        assert_same_bits(evaluate(mf.masking_loss, problem), first)


@pytest.mark.repeatable
@pytest.mark.large
def test_transition_product_split_across_threads(draw):
    problem = for_product(draw(masks.scattered_groups(503, 3), 211, **LEAKY))
    with threads(3):
        first = check(mf.transition_product, problem)
        assert_same_bits(evaluate(mf.transition_product, problem), first)


@pytest.mark.large
def test_the_thread_count_may_change_between_forward_and_backward(draw):
    def forward_on_one_thread(**problem):
        with threads(1):
            return mf.masking_loss(**problem)

    with threads(3):
        check(forward_on_one_thread, draw(mf.Mask.tridiagonal(503), 211, **LEAKY))
