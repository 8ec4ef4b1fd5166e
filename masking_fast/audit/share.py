"""The share of wrong labels, with a 95% interval."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from masking_fast.audit.calibration import Calibration
from masking_fast.audit.sampling import Sample

Z, ONE_SIDED_Z = 1.96, 1.75
CAUTION = 0.4  # This share of the variance that the predictions seem to save is not counted on.
SURE = 0.9  # A label is surely wrong, by the model, if one other class has this posterior.
FALSE_ALARMS = 0.02  # On clean labels of real data, a model is that sure against up to this share.
ROWS_TO_CHECK = 200


@dataclass(frozen=True)
class WrongShare:
    """The share of the labels that are wrong. `str()` says it in words.

    Attributes:
        estimate, low, high: the share, with a 95% interval. With no random sample of checked rows, `estimate`
            is usually too low, and `high` allows every unchecked label to be wrong.
        checked, sampled: the number of checked rows, and of those that count as a random sample.
        low_if_random: for a sample that is not from `to_check`, `low` allows for corrections added to it.
            This is the lower end if there are none.
    """

    estimate: float
    low: float
    high: float
    checked: int = 0
    sampled: int = 0
    low_if_random: float | None = None

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.estimate:.1%} of the labels are wrong: all of them were checked"
        if self.low_if_random is not None:
            return (
                f"{self.low:.0%} to {self.high:.0%} of the labels are wrong (95% interval), by "
                f"{self.sampled:,} checked rows that look random. If they are, and no corrections were added "
                f"to them, it is about {self.estimate:.0%}"
                + f", and at least {self.low_if_random:.0%}"
                * (self.low_if_random >= self.low + 0.01)
            )
        if self.sampled:
            of_all = f", out of {self.checked:,}" * (self.checked > self.sampled)
            return (
                f"{self.estimate:.0%} of the labels are wrong (95% interval {self.low:.0%} to "
                f"{self.high:.0%}), by a random sample of {self.sampled:,} checked rows{of_all}"
            )
        return (
            f"the outputs cast doubt on {self.estimate:.0%} of the labels. Many more may be wrong, as a "
            "model cannot see the errors that it has learned"
            + ". The checked rows cannot be taken for a random sample"
            * bool(self.checked)
        )


def from_outputs(score: Tensor, of_suggested: Tensor, is_checked: Tensor, is_wrong: Tensor) -> WrongShare:
    """With no random sample. `of_suggested` is the posterior of each row's suggested class.

    The estimate is the mean score. The lower end counts the errors that were found, and the labels that the
    model is sure against, beyond `FALSE_ALARMS` of all.
    """
    sure = int(((of_suggested > SURE) & ~is_checked).sum()) / len(score)
    low = int(is_wrong.sum()) / len(score) + max(sure - FALSE_ALARMS, 0)
    return _within_the_known(
        float(is_wrong.double().where(is_checked, score).mean()), low, 1, is_checked, is_wrong
    )


def from_sample(sample: Sample, predicted: Calibration, is_checked: Tensor, is_wrong: Tensor) -> WrongShare:
    """The mean prediction, plus its mean error on the sample: a regression estimator, which is right on
    average whether or not the predictions are. The interval is Wilson's, for the effective sample size.

    A row of the sample that was skipped, or an unchecked row outside it, may be either right or wrong.
    """
    count, score, answered = len(is_checked), predicted.score, is_checked[sample.rows]
    inside = torch.ones_like(is_checked).index_fill(0, sample.outside, False)
    weight = sample.chance.reciprocal() / sample.chance.reciprocal().sum()
    rows, wrong = sample.rows[answered], is_wrong[sample.rows[answered]].double()
    share = float((score[inside].mean() + weight[answered] @ (wrong - score[rows])).clamp(0, 1))

    terms = weight[answered] ** 2 * (1 - sample.chance[answered])
    # Both are 1 over an effective sample size. The first is that of a plain mean of the sample.
    plain = float(terms.sum())
    by_errors = (float(terms @ (wrong - predicted.left_out) ** 2) + 2 * plain / len(rows)) / (
        share * (1 - share)
        + 2 / len(rows)  # Two made-up surprises, as a sample may miss the few that there are.
    )
    per_unit = max(by_errors, by_errors + (plain - by_errors) * CAUTION)
    skipped = weight[~answered], score[sample.rows[~answered]]
    low = _wilson(max(share - float(skipped[0] @ skipped[1]), 0), per_unit, -1)
    high = _wilson(min(share + float(skipped[0] @ (1 - skipped[1])), 1), per_unit, 1)

    unknown, known = ~inside & ~is_checked, int((~inside & is_wrong).sum())

    def of_all(inside_share: float, more: Tensor | int = 0) -> float:
        return (inside_share * int(inside.sum()) + known + float(more)) / count

    ends = of_all(low), of_all(high, unknown.sum())
    found = _within_the_known(of_all(share, score[unknown].sum()), *ends, is_checked, is_wrong, len(rows))
    if sample.offered:
        return found
    least = of_all(_least_by_scores(predicted.left_out, is_wrong[rows], score[inside]))
    return replace(
        found, low=min(found.low, max(least, int(is_wrong.sum()) / count)), low_if_random=found.low
    )


def _least_by_scores(checked: Tensor, is_wrong: Tensor, everyone: Tensor) -> float:
    """A lower bound that does not use how many of the checked rows are wrong, so added corrections do not
    raise it. The arguments are the checked rows' scores, which of those rows are wrong, and all rows' scores.

    If a share p is wrong, the mean of all scores is p · mean(wrong) + (1 − p) · mean(right). The bound is the
    least p for which the checked rows do not put that significantly below the actual mean (Fieller's method).
    """
    wrong, right = checked[is_wrong], checked[~is_wrong]
    if min(len(wrong), len(right)) < 2:
        return 0.0
    p = torch.linspace(0, 1, 1001, dtype=checked.dtype)
    variance = p**2 * wrong.var() / len(wrong) + (1 - p) ** 2 * right.var() / len(right)
    plausible = right.mean().lerp(wrong.mean(), p) + ONE_SIDED_Z * variance.sqrt() >= everyone.mean()
    return float(p[plausible.int().argmax()])


def _wilson(share: float, per_unit: float, side: int) -> float:
    """`per_unit` is 1 over the effective sample size."""
    square = Z**2 * per_unit
    return (share + square / 2 + side * math.sqrt(square * share * (1 - share) + square**2 / 4)) / (
        1 + square
    )


def _within_the_known(
    estimate: float, low: float, high: float, is_checked: Tensor, is_wrong: Tensor, sampled: int = 0
) -> WrongShare:
    count, checked, wrong = len(is_checked), int(is_checked.sum()), int(is_wrong.sum())
    least, most = wrong / count, (wrong + count - checked) / count
    estimate, low, high = (min(max(x, least), most) for x in (estimate, low, high))
    return WrongShare(estimate, min(low, estimate), max(high, estimate), checked, sampled)
