"""Infinite, huge and tiny values: everything is in log space, and nothing is clipped."""

import math

import pytest
import torch
from kit import masks
from kit.compare import assert_finite, check, evaluate
from kit.problems import for_product

import masking_fast as mf

INF = math.inf
ROWS = {"reduction": "none", "structure_weight": 0.0}


@pytest.mark.parametrize("leak", [0.0, 0.1])
@pytest.mark.parametrize(("classes", "leading"), [(10, 4), (100, 64), (5000, 4200)])
def test_leading_logits_of_minus_infinity(draw, dtype, classes, leading, leak):
    problem = draw(mf.Mask.column(classes, [1]) | mf.Mask.tridiagonal(classes), 5, dtype=dtype, leak=leak)
    problem["logits"][:, :leading] = -INF
    problem["target"][:] = torch.tensor([1, leading - 1, leading, classes - 1, 1])
    results = check(mf.masked_elbo, problem)
    assert_finite(results)
    assert not results["logits"][:, :leading].any()


@pytest.mark.large
def test_a_very_long_row_that_is_mostly_minus_infinity(draw):
    problem = draw(mf.Mask.identity(110_000), 1, **ROWS)
    problem["logits"][:, :109_000] = -INF
    problem["target"][:] = 109_500
    assert_finite(check(mf.masking_loss, problem))


@pytest.mark.parametrize("family", ["tridiagonal", "column", "groups"])
def test_logits_of_ten_thousand(draw, soft, family):
    problem = draw(masks.FAMILIES[family](40), 19, soft=soft, **ROWS)
    problem["logits"] += 1e4 * problem["logits"].roll(1, 0).sign()
    # Logits 2·10⁴ below the top are 2·10⁻³ apart in float32, and so are the posteriors among them.
    assert_finite(check(mf.masking_loss, problem, slack=1000))


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_a_common_offset_costs_no_precision(draw, soft, offset):
    problem = draw(masks.ladder(40), 19, soft=soft, leak=0.01, **ROWS)
    problem["logits"] += offset
    check(mf.masking_loss, problem)


@pytest.mark.parametrize("classes", [300, 2500])
def test_long_rows_with_no_positive_logit(draw, dtype, classes):
    problem = draw(mf.Mask.tridiagonal(classes), 9, dtype=dtype, **ROWS)
    problem["logits"] -= 200
    problem["logits"][:, 7] = -400
    check(mf.masking_loss, problem)


@pytest.mark.parametrize("gap", [40.0, 70.0, 200.0])
def test_a_full_column_whose_likeliest_source_hardly_emits_it(draw, gap):
    mask = mf.Mask.column(1500, [4])
    problem = draw(mask, 8, **ROWS)
    true, given = mask.indices()
    problem["transition_logits"][(true == 9) & (given == 4)] = -gap
    problem["logits"][::2, 9] = gap
    problem["target"][:] = 4
    assert_finite(check(mf.masking_loss, problem, slack=gap / 20))


@pytest.mark.parametrize("sources", [3, 30])
@pytest.mark.parametrize("gap", [90.0, 200.0, 1e4])
def test_a_label_whose_sources_are_far_below_the_top_class(draw, gap, sources):
    problem = draw(masks.ladder(40), 5, **ROWS)
    problem["logits"][:, -1] = gap
    problem["target"][:] = sources - 1
    results = evaluate(mf.masking_loss, problem, torch.ones_like)
    pull = results["logits"][:, :sources].sum(1)
    torch.testing.assert_close(pull, -torch.ones_like(pull), rtol=0, atol=2e-7 * gap)
    assert_finite(check(mf.masking_loss, problem, slack=gap / 20))
    assert_finite(check(mf.transition_product, for_product(problem), slack=gap / 20))


def test_the_largest_finite_logits(draw, dtype):
    problem = draw(mf.Mask.tridiagonal(20), 5, dtype=dtype, leak=0.1, **ROWS)
    problem["logits"][:, ::2] = torch.finfo(dtype).min
    problem["logits"][0, 3] = torch.finfo(dtype).max
    assert_finite(check(mf.masking_loss, problem))


@pytest.mark.parametrize("per_sample", [False, True])
def test_an_impossible_label_costs_infinity_and_adds_no_gradient(draw, per_sample):
    problem = draw(mf.Mask.tridiagonal(20), 5, per_sample=per_sample, **ROWS)
    problem["target"][2] = 7
    problem["logits"][2, 6:9] = -INF
    results = check(mf.masking_loss, problem)
    assert results["value"][2] == INF
    assert not results["logits"][2].any()
    assert_finite(results, "logits", "transition_logits")


def test_zero_cells_of_a_soft_target_add_nothing_even_where_impossible(draw):
    hard = draw(mf.Mask.tridiagonal(20), 5, **ROWS)
    hard["logits"][:, 10:] = -INF
    hard["target"] %= 10
    soft = hard | {"target": torch.nn.functional.one_hot(hard["target"], 20).float()}
    actual = evaluate(mf.masking_loss, soft)
    del actual["target"]
    torch.testing.assert_close(actual, evaluate(mf.masking_loss, hard))


def test_impossible_labels_in_the_product(draw):
    problem = draw(mf.Mask.tridiagonal(20), 5, label_smoothing=0.1, **ROWS)
    problem["logits"][:3, 10:] = -INF
    product = check(mf.transition_product, for_product(problem))
    assert product["value"][:3, 11:].isneginf().all()
    smoothed = check(mf.masking_loss, problem)
    assert smoothed["value"][:3].isposinf().all()
    for results in (product, smoothed):
        assert_finite(results, "logits", "transition_logits")


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
@pytest.mark.parametrize("garbage", [math.nan, INF, -INF])
def test_ignored_rows_may_hold_anything(draw, garbage, label_smoothing):
    problem = draw(masks.ladder(20), 19, leak=0.1, tensor_leak=True, label_smoothing=label_smoothing)
    problem["target"][::3] = -100
    expected = evaluate(mf.masking_loss, problem)
    problem["logits"][::3] = garbage
    actual = evaluate(mf.masking_loss, problem)
    torch.testing.assert_close(actual, expected)
    assert not actual["logits"][::3].any()


@pytest.mark.parametrize("garbage", [math.nan, INF])
@pytest.mark.parametrize("classes", [10, 300])
def test_a_broken_row_shows_in_its_own_loss_and_gradient_only(draw, dtype, classes, garbage):
    # A loss scaler finds an overflow by the gradient, so it must not come out finite.
    problem = draw(mf.Mask.tridiagonal(classes), 19, dtype=dtype, leak=0.1, **ROWS)
    problem["target"][4] = 0
    expected = evaluate(mf.masking_loss, problem)
    problem["logits"][4, -1] = garbage
    actual = evaluate(mf.masking_loss, problem)
    others = [row for row in range(19) if row != 4]
    for name in ("value", "logits"):
        assert not actual[name][4].isfinite().all(), name
        torch.testing.assert_close(actual[name][others], expected[name][others])


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("low", [-INF, -300.0])
def test_transition_cells_at_or_near_zero(draw, soft, per_sample, low):
    problem = draw(masks.ladder(20), 19, soft=soft, per_sample=per_sample, reduction="none")
    true, given = problem["mask"].indices()
    problem["transition_logits"][..., (true != given) & (given % 2 == 0)] = low
    assert_finite(check(mf.masking_loss, problem))


def test_a_label_that_only_a_tiny_cell_can_emit(draw, soft):
    problem = draw(masks.ladder(20), 19, soft=soft, **ROWS)
    problem["transition_logits"][problem["mask"].indices()[1] == 5] -= 150
    if not soft:
        problem["target"][::2] = 5
    assert_finite(check(mf.masking_loss, problem, slack=10))
