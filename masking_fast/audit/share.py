"""The share of wrong labels, with a 95% interval."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from masking_fast.audit.calibration import Calibration
from masking_fast.audit.sampling import Sample

Z = 1.96
CAUTION = 0.4  # This share of the variance that the predictions seem to save is not counted on.
SURE = 0.9  # A label is surely wrong, by the model, if one other class has this posterior.
FALSE_ALARMS = 0.02  # On clean labels of real data, a model is that sure against up to this share.
ROWS_TO_CHECK = 200


@dataclass(frozen=True)
class WrongShare:
    """`sampled` is how many checked rows were taken for a random sample.

    With none, `estimate` counts only the errors that the model can see and those that were checked, so it is
    mostly too low, and `high` allows every unchecked label to be wrong.
    """

    estimate: float
    low: float
    high: float
    checked: int = 0
    sampled: int = 0

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.estimate:.1%} of the labels are wrong: all of them were checked"
        if self.sampled:
            return (
                f"{self.estimate:.0%} of the labels are wrong (95% interval {self.low:.0%} to "
                f"{self.high:.0%}), by a random sample of {self.sampled:,} checked rows"
            )
        return (
            f"the outputs cast doubt on {self.estimate:.0%} of the labels. Many more may be wrong, as a "
            "model cannot see the errors that it has learned"
            + f". The {self.checked:,} checked rows cannot be taken for a random sample"
            * bool(self.checked)
        )


def from_outputs(score: Tensor, of_suggested: Tensor, is_checked: Tensor, is_wrong: Tensor) -> WrongShare:
    """`of_suggested` is the posterior of each row's suggested class."""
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
    estimate, low, high = (
        (x * int(inside.sum()) + known + float(more)) / count
        for x, more in ((share, score[unknown].sum()), (low, 0), (high, unknown.sum()))
    )
    return _within_the_known(estimate, low, high, is_checked, is_wrong, len(rows))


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
