"""Which rows to check, and which of the checked rows may be taken for a random sample.

Every row has a fixed random number u. It is offered for checking in the order of u / worth, so the first rows
of that order are a random sample in which a row's chance is proportional to its worth (priority sampling).

The checked rows count as a sample if they are the first rows on offer, whatever else was checked. They also
count if they are spread like random rows, with or without a list of the top suspects, unless the model has
trained on them. Top suspects alone, corrections alone, rows that are uneven by label and fewer than
`LEAST_ROWS` do not count, and leave the other rows' scores as they are.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SEED = 20180521  # Changing it would keep an audit from recognising the rows that an earlier one offered.
DOUBT_BOOST = 3.0  # The most doubtful row is worth 1 + this, and the least doubtful 1.
MOST_INFLATION = 1.15  # of an estimate's variance, by the unequal chances
SIGNIFICANT = 10.0  # a log-likelihood ratio, which random rows reach about once in 1,000 times
LEAST_ROWS = 20  # Fewer measure little, and do not show how they were picked.
LEAST_ANSWERED = 0.7  # of a list that a person has worked through
MOST_DEVIATIONS = 3.3  # of the mean rank of random rows
MOST_IF_ALL_RIGHT = 1.3  # the same, downwards, for rows that may have been picked for being right
MOST_WRONG = 0.75  # Rows that are wrong more often than this were picked for being wrong.


class Sample(NamedTuple):
    """`rows` were drawn with these chances, from all rows but `outside`. Some may have been skipped.

    `offered`: they are the rows that `to_check` offers. Any others only look random, and may include
    corrections that were found in another way.
    """

    rows: Tensor
    chance: Tensor
    outside: Tensor
    offered: bool = True


def worth_of(score: Tensor, given: Tensor) -> Tensor:
    """More for a row whose label is in doubt, and for a rare label. It is never far from even."""
    doubt = ranks(-(score - 0.5).abs())
    worth = (1 + DOUBT_BOOST * doubt**2) / given.bincount()[given].sqrt()
    while worth.mean() * worth.reciprocal().mean() > MOST_INFLATION:
        worth = worth**0.95
    return worth / worth.mean()


def priority(worth: Tensor) -> Tensor:
    """Rows are offered from the lowest up."""
    return torch.from_numpy(np.random.default_rng(SEED).random(len(worth))) / worth


def ranks(values: Tensor) -> Tensor:
    """Between 0 and 1. Ties rank alike."""
    _, tie, tied = values.unique(return_inverse=True, return_counts=True)
    return (tied.cumsum(0) - tied / 2).double()[tie] / len(values)


def find_sample(
    is_checked: Tensor, is_wrong: Tensor, score: Tensor, given: Tensor, seen: bool
) -> Sample | None:
    """`seen`: the model has trained on the checked rows, so their scores do not show how they were picked."""
    if not is_checked.any():
        return None
    if is_checked.all():
        return Sample(torch.arange(len(given)), torch.ones_like(score), given[:0])
    # Whichever model made a list of rows to check, the list holds the first rows of the even order.
    even = torch.ones_like(score)
    if _crowded_start(is_checked[priority(even).argsort()]):
        lists = [_offered(is_checked, worth) for worth in (even, *([] if seen else [worth_of(score, given)]))]
        sample: Sample | None = min(lists, key=lambda found: found[0])[1]
    else:
        sample = None if seen else _drawn_evenly(is_checked, is_wrong, score, given)
    if sample is None:
        return None
    answered = is_wrong[sample.rows[is_checked[sample.rows]]]
    enough = len(answered) >= max(LEAST_ROWS, LEAST_ANSWERED * len(sample.rows))
    return sample if enough and answered.double().mean() <= MOST_WRONG else None


def _offered(is_checked: Tensor, worth: Tensor) -> tuple[float, Sample]:
    """The first rows on offer, which are a sample whatever else was checked, and the width of the interval
    that they promise. The list is cut where that is narrowest."""
    keys, order = priority(worth).sort()
    length, skipped = torch.arange(1, len(order) + 1), (~is_checked[order]).cumsum(0)
    width, last = (2 / length.sqrt() + skipped / length).min(0)
    rows, threshold = order[: last + 1], keys[min(int(last) + 1, len(keys) - 1)]
    return float(width), Sample(rows, (threshold * worth[rows]).clamp(max=1), rows[:0])


def _drawn_evenly(is_checked: Tensor, is_wrong: Tensor, score: Tensor, given: Tensor) -> Sample | None:
    """The checked rows below any list of the top suspects, if they are spread as random rows would be."""
    order = score.argsort(descending=True, stable=True)
    top = _crowded_start(is_checked[order])
    outside, rest = order[:top], order[top:]
    rows = rest[is_checked[rest]]
    if not len(rows) or is_checked[outside].sum() < LEAST_ANSWERED * top:
        return None
    drift = (ranks(score[rest])[is_checked[rest]].mean() - 0.5) * (12 * len(rows)) ** 0.5
    even = -(MOST_DEVIATIONS if is_wrong.any() else MOST_IF_ALL_RIGHT) <= drift <= MOST_DEVIATIONS
    if not even or _crowded_start(is_checked[rest]) or _uneven(given[rows], given[rest]):
        return None
    return Sample(rows, score.new_full(rows.shape, len(rows) / len(rest)), outside, offered=False)


def _crowded_start(is_checked: Tensor) -> int:
    """The length of the start in which rows are checked significantly more often than after it, or 0."""
    found, length = is_checked.cumsum(0).double(), torch.arange(1, len(is_checked) + 1).double()
    total, size = found[-1], length[-1]

    def fit(hits: Tensor, tries: Tensor) -> Tensor:
        return hits.xlogy(hits) + (tries - hits).xlogy(tries - hits) - tries.xlogy(tries)

    gain = fit(found, length) + fit(total - found, size - length) - fit(total, size)
    most, last = gain.where(found * size > total * length, 0).max(0)
    return int(last) + 1 if most > SIGNIFICANT else 0


def _uneven(picked: Tensor, everyone: Tensor) -> bool:
    """Pearson's test, at a level of 0.001. Labels that are expected less than 5 times count as one."""
    expected = everyone.bincount().double() * len(picked) / len(everyone)
    group = torch.arange(1, len(expected) + 1) * (expected >= 5)
    seen, expected = group.bincount(picked.bincount(minlength=len(group)).double()), group.bincount(expected)
    terms = ((seen - expected) ** 2 / expected.clamp(min=5))[expected > 0]
    return bool(
        torch.special.gammaincc(terms.new_tensor(max(len(terms) - 1, 1) / 2), terms.sum() / 2) < 0.001
    )
