"""Scores made to agree with the checked rows, by a logistic regression that starts from the audit's own."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast.audit.sampling import ranks

# The prior of the weights: of a constant, the score's log-odds and the score's rank, and of each offset.
MEANS, DEVIATIONS, OFFSET_DEVIATION = (0.0, 0.5, 0.0), (3.0, 0.4, 1.0), 0.5
MOST_OFFSETS = 50  # The commonest given classes among the checked rows have one, and so do the suggested.
LARGEST_LOG_ODDS = 10.0
STEPS, BISECTIONS = 12, 20


class Calibration(NamedTuple):
    score: Tensor  # of every row
    left_out: Tensor  # of each checked row, had it been left out of the fit


def calibrate(score: Tensor, given: Tensor, suggested: Tensor, rows: Tensor, is_wrong: Tensor) -> Calibration:
    """`is_wrong` has an item for each of `rows`."""
    log_odds = score.logit().clamp(-LARGEST_LOG_ODDS, LARGEST_LOG_ODDS)
    columns = torch.stack([torch.ones_like(score), log_odds, 2 * ranks(score) - 1], 1)
    groups = [_commonest(classes, rows) for classes in (given, suggested)]
    offsets = [F.one_hot(group[rows], int(group.max()) + 1)[:, 1:] for group in groups]
    inputs, widths = torch.cat([columns[rows], *offsets], 1), [offset.shape[1] for offset in offsets]
    mean = score.new_tensor([*MEANS, *[0] * sum(widths)])
    precision = score.new_tensor([*DEVIATIONS, *[OFFSET_DEVIATION] * sum(widths)]) ** -2

    weights = torch.zeros_like(mean)  # Newton's method does not overshoot from here.
    for _ in range(STEPS):
        fitted = (inputs @ weights).sigmoid()
        errors, variance = is_wrong.double() - fitted, fitted * (1 - fitted)
        covariance = (inputs.T * variance @ inputs + precision.diag()).inverse()
        weights += covariance @ (errors @ inputs - precision * (weights - mean))

    spread = (inputs @ covariance * inputs).sum(1)
    left_out = inputs @ weights - errors * spread / (1 - variance * spread)  # one Newton step back
    shared, *by_class = weights.split([len(MEANS), *widths])
    log_odds = columns @ shared + sum(F.pad(w, (1, 0))[g] for w, g in zip(by_class, groups, strict=True))
    return Calibration(log_odds.sigmoid(), left_out.sigmoid())


def shifted_to(score: Tensor, is_checked: Tensor, is_wrong: Tensor, share: float) -> Tensor:
    """With one number added to all log-odds, so that the unchecked rows hold the rest of this share."""
    log_odds, wanted = score.logit(1e-15), share * len(score) - int(is_wrong.sum())
    unchecked, shift = log_odds[~is_checked], 0.0
    for halvings in range(BISECTIONS):
        step = LARGEST_LOG_ODDS / 2**halvings
        shift += step if (unchecked + shift).sigmoid().sum() < wanted else -step
    return (log_odds + shift).sigmoid()


def _commonest(classes: Tensor, rows: Tensor) -> Tensor:
    """For each row, its class's place from 1 among the commonest in `rows`, or 0."""
    counts = classes[rows].bincount(minlength=int(classes.max()) + 1)
    kept = counts.argsort(descending=True, stable=True)[:MOST_OFFSETS]
    return torch.zeros_like(counts).index_put((kept,), torch.arange(1, len(kept) + 1))[classes]
