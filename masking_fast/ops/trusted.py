"""Training with checked labels.

A checked row's loss is the cross-entropy of its true class, with extra weight. Counts over the checked rows
decide that weight, and how far the transition moves from the rule's towards the flips that they show:

- Corrections alone, or the top suspects, do not stand for the other rows (`trust`). They get a weight of 4,
  and leave the transition alone.
- Where the noise depends on the class alone, they get a weight of 4. Each row of the transition moves towards
  their counts, against 60 pseudo-rows.
- Where a class's own label is not its commonest, its counts all but replace its row.
- Where the classifier is learning the wrong labels, as with labels from rules, they get a weight of 8 at a
  temperature of 2, and the transition is blurred (`_blur`).
- Rows with no given label show no flip. They always get the higher weight, and cause the blur when their
  class shares differ from the labels'.

On the CPU an eager step picks the checked rows out. Any other makes four passes over the logits, so that
nothing waits for the device and a compiled graph stays whole. The CPU counts in NumPy, whose calls on a few
numbers cost a fraction of torch's. On several ranks there is one all-reduce in the forward pass. A row's miss
is 1 − P(true class).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from masking_fast._base import operators
from masking_fast.backends import rule, value_checks
from masking_fast.backends.rule import TINY, ramp
from masking_fast.ops import learners
from masking_fast.sparse.grid import Grid, grid_of
from masking_fast.sparse.layout import Layout

# Each pair goes from noise that depends on the class alone to noise that the classifier can learn.
WEIGHT, TEMPERATURE, PSEUDO_ROWS, BLUR = (4, 8), (1, 2), (60, 2), (0, 0.7)
# Each pair is a ramp: the values at which it leaves 0 and reaches 1.
CONFIRMED, MISS_RATIO, OVER_CHANCE = (0.1, 0.3), (0.5, 0.9), (0.2, 0.7)
ON_GIVEN_LABEL, OVER_DISAGREEMENT, OUTVOTED = (0.28, 0.43), (1.0, 1.3), (0.8, 1.2)
OTHER_SHARES, ONE_LABELS_EXCESS, LABELS_COVERED = (0.15, 0.25), (0.07, 0.14), (0.97, 0.995)
MOST_OVER_DISAGREEMENT, MOST_FROM_VOTES, FADE, MANY_CELLS = 2.5, 0.9, 2, 16

# From class numbers for each row and a temperature, each row's cross-entropy of logits / temperature.
CrossEntropy = Callable[[Tensor, Tensor | None], Tensor]
Array = Any  # a tensor, or on the CPU a NumPy array
_keys: WeakIdKeyDictionary = WeakIdKeyDictionary()


class Counts(NamedTuple):
    """Views of `rule.State.checked`."""

    cells: Tensor  # [nnz]: checked rows, by true class and given label
    unlabelled: Tensor  # [C]: those with no given label, by true class
    rows: Tensor  # [2]: all rows, and the checked ones
    recent: Tensor  # [5], faded: wrong labels, confirmed ones, the misses of each, and P(wrong label)
    systematic: Tensor  # [1]: from 0 to 1, how far the classifier learns the wrong labels

    @classmethod
    def of(cls, flat: Array, layout: Layout) -> "Counts":
        nnz = layout.nnz
        return cls(flat[:nnz], flat[nnz:-8], flat[-8:-6], flat[-6:-1], flat[-1:])


class Rows(NamedTuple):
    """A batch, split into its unchecked rows and its checked ones."""

    rest: Tensor  # the target, in its own shape, with the checked rows ignored
    unchecked: Any  # the number of labels in `rest`
    labels: Array  # [2, rows]: the checked rows' true classes, and their given labels
    picked: Any = None  # a tensor of the checked rows' numbers, if `labels` holds no other rows


def split(target: Any, checked: Any, classes: int, ignore_index: int, most_picked: float | None) -> Rows:
    """With `most_picked`, the labels' values may be read, and up to so many checked rows are picked out."""
    _require_labels(target, checked)
    if most_picked is not None and target.is_cpu and type(target) is type(checked) is Tensor:
        both = torch.stack([checked.long(), target.long()]).numpy().reshape(2, target.numel())
        (picked,) = (both[0] != ignore_index).nonzero()
        labels, rest = both.take(picked, 1), both[1]
        found = {*labels.ravel().tolist()} - {ignore_index} | {0}
        if len(picked) <= most_picked and min(found) >= 0 and max(found) < classes:
            rest[picked] = ignore_index
            unchecked = int(np.count_nonzero(rest != ignore_index))
            return Rows(
                torch.from_numpy(rest.reshape(target.shape)), unchecked, labels, torch.from_numpy(picked)
            )
    try:
        checked = value_checks.labels(checked.long(), classes, ignore_index)
    except IndexError as error:
        raise IndexError(str(error).replace("target", "the checked class")) from None
    known, target = checked != ignore_index, target.long()
    rest, given = target.masked_fill(known, ignore_index), target.masked_fill(~known, ignore_index)
    return Rows(rest, (rest != ignore_index).sum(), torch.stack([checked.flatten(), given.flatten()]))


def at_labels(log_p: Tensor, labels: Array) -> Array:
    """The picked rows' log-softmax at their `labels`, for `count`, which reads none at an ignored label."""
    values = log_p.numpy(force=True)
    return values.take(labels + np.arange(0, values.size, values.shape[1]), mode="clip")


def _require_labels(target: Any, checked: Any) -> None:
    if not isinstance(target, Tensor) or target.is_floating_point():
        raise ValueError("target must be a tensor of class numbers when checked is given")
    if not isinstance(checked, Tensor):
        raise ValueError(f"checked must be a tensor, got {type(checked).__name__}")
    if checked.is_floating_point() or checked.is_complex() or checked.dtype == torch.bool:
        raise ValueError(
            f"checked must hold class numbers, and ignore_index where nobody has looked, got {checked.dtype}"
        )
    if checked.shape != target.shape or checked.device != target.device:
        raise ValueError(
            f"checked is {list(checked.shape)} on {checked.device}, but target is {list(target.shape)} on "
            f"{target.device}"
        )


def as_array(tensor: Tensor) -> Array:
    """`count`, `take_in` and `weights` take either kind of `Array`."""
    return tensor.numpy() if tensor.is_cpu else tensor


def count(labels: Array, log_p: Array, unchecked: Any, ignore_index: int, layout: Layout) -> Array:
    """A batch's `Counts`, flat, from its `Rows` and the log-softmax at their `labels`."""
    xp: Any = torch if isinstance(labels, Tensor) else np
    size = layout.nnz + layout.classes + rule.CHECKED_TOTALS
    flat: Array = labels.new_zeros(size, dtype=torch.float32) if xp is torch else np.zeros(size, np.float32)
    counts, true, given = Counts.of(flat, layout), labels[0], labels[1]
    counts.rows[0] = unchecked
    if not len(true):
        return flat
    checked = stored = true != ignore_index
    paired, cell = checked & (given != ignore_index), true * layout.classes + given
    if layout.nnz < layout.classes**2:
        keys, wanted = layout.keys() if xp is torch else _keys_on_cpu(layout), cell * paired
        cell = xp.searchsorted(keys, wanted)
        stored = checked & (keys[cell] == wanted)
    place = xp.where(paired, cell, true * checked + layout.nnz)  # in `cells`, or else in `unlabelled`
    if xp is torch:
        flat.index_add_(0, place, stored.float())
    else:
        np.add.at(flat, place[stored], np.float32(1))
    with np.errstate(under="ignore"):
        miss, on_given = -xp.expm1(log_p[0]), xp.exp(log_p[1])
        wrong = paired & (true != given)
        confirmed = paired ^ wrong
        terms = xp.concatenate([checked, wrong, confirmed, wrong * miss, confirmed * miss, wrong * on_given])
        sums = xp.where(terms == terms, terms, 0).reshape(-1, len(true)).sum(1)  # NaN adds nothing.
        counts.rows[:] += sums[0]
        counts.recent[:] = sums[1:]
    return flat


def _keys_on_cpu(layout: Layout) -> Array:
    if (keys := _keys.get(layout.packed)) is None:
        keys = _keys[layout.packed] = layout.keys().numpy()
    return keys


def take_in(flat: Array, new: Array, layout: Layout) -> None:
    counts = Counts.of(flat, layout)
    seen = counts.rows[0] + rule.FADE_OFFSET
    counts.recent[:] *= (seen / (seen + Counts.of(new, layout).rows[0])) ** FADE
    flat += new


def weights(flat: Array, layout: Layout) -> tuple[Any, Any, Any]:
    """An unchecked row's weight and a checked one's, whose mean over all rows is 1; and the temperature.
    Rows with no given label cannot show that the noise is systematic, so they are weighted as if it were."""
    counts, larger = Counts.of(flat, layout), torch.maximum if isinstance(flat, Tensor) else max
    rows, checked, unlabelled = counts.rows[0], counts.rows[1], counts.unlabelled.sum()
    emphasis = larger(counts.systematic[0], unlabelled / larger(checked + TINY, unlabelled))
    weight, share = _between(WEIGHT, emphasis), checked / (rows + TINY)
    unchecked = 1 / (1 + share * (weight - 1))
    temperature = _between(TEMPERATURE, emphasis * (1 - share))  # It only serves against unchecked rows.
    return unchecked, unchecked * weight, temperature


def trust(counts: Counts) -> Tensor:
    """From 0 to 1: whether the checked rows may stand for the others. It is 0 for corrections alone, which
    confirm no label. It is 0 for the top suspects too: of those, the classifier knows the wrong labels'
    true classes best, and gives the wrong labels less than it gives any other class."""
    wrong, confirmed, wrong_miss, confirmed_miss, on_given = counts.recent
    miss_ratio = (wrong_miss * confirmed) / (confirmed_miss * wrong + TINY)
    over_chance = on_given * (len(counts.unlabelled) - 1) / (wrong_miss + TINY)
    confirms = ramp(confirmed / (wrong + confirmed + TINY), CONFIRMED)
    return confirms * ramp(miss_ratio, MISS_RATIO) * ramp(over_chance, OVER_CHANCE)


@torch.no_grad()
def anchor(state: rule.State, layout: Layout) -> None:
    """Moves the transition that `rule.refresh` has just written, and sets `Counts.systematic`."""
    grid, counts, sums = grid_of(layout), Counts.of(state.checked, layout), rule.Sums.of(state.counts, layout)
    votes, trusted = grid.shaped(sums.votes), trust(counts)
    wrong, confirmed, wrong_miss, _, on_given = counts.recent
    disagreement = 1 - grid.diagonal(votes).sum() / (votes.sum() + sums.off_support.sum() + TINY)
    excess = wrong / ((wrong + confirmed) * disagreement.clamp(min=0) + TINY)
    learned = trusted * ramp(on_given / (wrong_miss + TINY), ON_GIVEN_LABEL) * ramp(excess, OVER_DISAGREEMENT)
    shifted = _class_shares_differ(counts, grid.column_sums(votes))
    counts.systematic.copy_(learned.maximum(shifted))

    seen = grid.shaped(_distinct_rows(counts.cells))
    size, largest_flip = grid.row_sums(seen), grid.row_maxima(grid.fill_diagonal_(seen.clone(), 0))
    outvoted = ramp(largest_flip / (grid.diagonal(seen) + 1), OUTVOTED)
    pull = trusted * size / (size + _between(PSEUDO_ROWS, outvoted.maximum(learned)))

    # Doubtful rows are checked first, so the unchecked rows limit how common the flips are taken to be.
    stay = grid.fill_diagonal_(torch.zeros_like(votes), 1)
    shown = stay.lerp(_rates(seen + TINY * stay, grid), (MOST_OVER_DISAGREEMENT / excess).clamp(max=1))
    s = grid.shaped(state.columns.index_select(0, layout.cells().place))
    s = s.lerp(_rates(votes + TINY * stay, grid), MOST_FROM_VOTES * shifted).lerp(shown, grid.of_row(pull))
    state.columns.copy_(rule.columns_of(s.lerp(*_blur(state, layout)).clamp_(min=0), grid))


def without_blur(s: Tensor, state: rule.State, layout: Layout) -> Tensor:
    """The estimate of the transition, from the `[nnz]` values that `anchor` gave the kernels."""
    blind, blur = _blur(state, layout)
    return ((s - blur * blind.flatten()) / (1 - blur)).clamp(min=0)


def _blur(state: rule.State, layout: Layout) -> tuple[Tensor, Tensor]:
    """The transition of labels that say nothing about the class, and how far the kernels' moves towards it.
    That weights a row's gradient by (1 − blur) · P(label | input) against blur · P(label), so a common label
    counts for less, and so does one that the classifier doubts."""
    grid = grid_of(layout)
    votes = grid.shaped(rule.Sums.of(state.counts, layout).votes)
    blind = _rates(grid.of_label(grid.column_sums(votes) + TINY).expand_as(votes), grid)
    return blind, _between(BLUR, Counts.of(state.checked, layout).systematic)


def _distinct_rows(cells: Tensor) -> Tensor:
    """A row is counted again in each epoch. Of many cells the rarest holds one row, and so gives the unit."""
    filled = cells > 0
    in_rarest = (MANY_CELLS / filled.sum().clamp(min=1)).clamp(min=1)
    return cells * (in_rarest / cells.where(filled, torch.inf).amin())


def _class_shares_differ(counts: Counts, by_label: Tensor) -> Tensor:
    """Rows with no given label have one sign of systematic noise: other class shares than the labels."""
    unlabelled, labels = counts.unlabelled.sum(), by_label / (by_label.sum() + TINY)
    excess = (labels - counts.unlabelled / (unlabelled + TINY)).clamp(min=0)
    differ = ramp(excess.sum(), OTHER_SHARES).maximum(ramp(excess.max(), ONE_LABELS_EXCESS))
    covered = ramp((labels * (counts.unlabelled > 0)).sum(), LABELS_COVERED)
    return (differ * covered * unlabelled / (counts.rows[1] + TINY)).clamp(max=1)


def _rates(counted: Tensor, grid: Grid) -> Tensor:
    """Each cell's share of its row."""
    return counted / grid.of_row(grid.row_sums(counted))


def _between(ends: tuple[float, float], share: Tensor) -> Tensor:
    low, high = ends
    return low + (high - low) * share


def _weigh(
    handle: Tensor, labels: Tensor, log_p: Tensor, unchecked: Tensor, ignore_index: int, learns: bool
) -> Tensor:
    if (learner := learners.find(handle)) is None:
        raise RuntimeError("this graph was traced from a loss that is gone")
    batch = as_array(labels), as_array(log_p), as_array(unchecked)
    found = learner._weigh_checked(labels.device, *batch, ignore_index, learns)
    return torch.stack([torch.as_tensor(x, dtype=torch.float32, device=labels.device) for x in found])


# Has a learner count a batch, and gives its `weights`. As an operator, it keeps a compiled graph whole.
weigh = operators.define(
    "weigh_checked",
    "(Tensor handle, Tensor labels, Tensor log_p, Tensor unchecked, SymInt ignore_index, bool learns)"
    " -> Tensor",
    _weigh,
    lambda handle, labels, log_p, *_: log_p.new_empty(3, dtype=torch.float32),
    stateful=True,
)
