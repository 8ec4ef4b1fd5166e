"""The rule by which MaskingLoss learns. docs/maths.md has the outline.

Kernels add each batch's votes to the evidence, as `count` specifies. All the rest is in `refresh`.

Counting
- A sample labelled j whose likeliest class is y adds v = p[y]² to the cell [y, j], so sure samples count for
  more. A soft target votes with its heaviest label, by that label's share.
- A vote for a cell that is not stored goes to one of its row's two buckets. They tell a missing flip from
  scattered errors, in O(C) memory.
- After n samples, B more scale the counts by ((n + 1024) / (n + B + 1024))⁸. So about the last ninth of the
  run counts, whatever its length or batch size.
- The effective counts N scale each row to sum to (Σv)² / Σv²: its number of samples, however small their
  votes.
- The leak is the mean share of P(j | x) that the leak explains, with samples weighted by v.

A flip's odds are s[y, j] / s[y, y]. The new odds are anchor + step · (target − anchor).
- The anchor is the odds of a given start. Otherwise it is 0 off the mask, and on the mask one value fitted to
  all its flips, times the belief in the mask. One shared rate is known long before any single row is. It
  gives the classes their right names from the start, and serves the rare classes.
- The belief grows with the R² of that one value over all flips. Flips off the mask, or none on it, lower the
  R², so a wrong mask acts as no mask. Common classes decide the R², so `_where_mask_fits` also judges each
  row.
- The target is the counted odds (N[y, j] + 6 · anchor) / (N[y, y] + 6), discounted as below, but not under
  the anchor.
- The step is 0.8, or 0.4 for a believed mask, and rises to 1 as the top probabilities near 0.9. It is scaled
  by the clarity ΣN[y, y]² / ΣN², since an untrained classifier confuses everything. It falls to 0 where most
  flips lie off the support, so a contradicted sparse mask gives cross-entropy.
- With many classes, the mask's value and the step wait until the classifier fits its labels (`_fitted`).
  A flip that a believed mask allows in only one direction does not wait: look-alikes are confused both ways.
- The alarm is raised if the mask's flips have odds above 0.9 beyond chance. The classes have then been
  renamed to fit the mask. Belief and step drop to 0, and cross-entropy names them back. The step returns by
  half each time the run doubles, and the belief when the run is about ten times as long.

A flip y → j is discounted where
- the output y may stand for class j (`_not_renamed`), or is taking j over (`_not_taken_over`, `_alive`);
- it is small beside its row's largest, and may be the echo of a neighbour's flips;
- it is small and the classifier is still learning (`_confusion`). Correcting the classifier's own mistakes as
  noise would slow it down;
- label j is dominant and y's samples are unsure (`_lent_by_larger`).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from masking_fast._base.torch_private import is_fake
from masking_fast.backends.jobs import Votes
from masking_fast.sparse.grid import FullGrid, Grid, grid_of
from masking_fast.sparse.layout import Layout
from masking_fast.transition import Transition

# Counting
SHARPNESS = 2
FADE, FADE_OFFSET = 8, 1024
HASH_FACTOR = 0x61C88647
TOTALS = 3  # The evidence ends with the leak's votes, their weight, and the number of samples.
CHECKED_TOTALS = 8
LEAST_LEAK, START_LEAK, MOST_LEAK, LEAK_PSEUDO_COUNTS = 0.001, 0.02, 0.3, 100
START_DIAGONAL = 10.0
TINY = 1e-30

# The schedule, in backward passes
LEAST_GAP, CELLS_PER_PASS = 16, 2**14
MOST_GAP = 256  # Votes are added one by one in float32, where a sum stops growing at 2**24.

# Ramps: each pair is the values at which a factor leaves 0 and reaches 1.
CLEAR, DISTINCT = (0.3, 0.6), (0.7, 0.9)  # of the clarity
SURE = (0.75, 0.92)  # of the mean top probability
ROWS_TELL_SIZE = (0.45, 0.65)  # of the same
FITTED = (0.25, 0.45)  # of the same, with very many classes
STORED = (0.6, 0.85)  # of the support's share of the squared flips
RENAMED, MASK_RENAMES = (0.8, 1.1), (0.9, 0.95)  # of a flip's odds, and of the mask's
MASK_DISTRUSTED = (0.015, 0.15)  # of the alarm
MASK_FITS = (0.27, 0.47)  # of the share of the squared flips that the mask explains
RARE, SINK = (0.2, 0.35), (2.0, 2.5)  # of a label's votes over the commonest label's, and over the mean
MOSTLY_OWN = (0.4, 0.6)  # of the diagonal's share of a label's votes
LARGER, FAR_LARGER = (1.1, 1.4), (2.5, 4)  # of one label's votes, over another's
ONLY_FLIP = (0.35, 0.65)  # of a flip's share of its row's flips
ROW_MISFITS = (1.3, 2.0)  # of a row's largest flip off the mask, over its mean flip on it
SINK_MISFITS = (4.0, 6.0)  # of the same, in a sink's row
IMPROVING = (0.06, 0.2)  # of the diagonal's growth, over the flips' total odds
CLASSES_LEARNED = (0.4, 0.6)  # of the share of the diagonal that is beyond chance
DOMINANT = (0.3, 0.9)  # of one label's share of the votes, less another's

# Pseudo-counts, for each class
PSEUDO_COUNTS, PSEUDO_SQUARES, FIT_PSEUDO_SQUARES = 6, 30, 0.1
OWN_PSEUDO_VOTES, LABEL_PSEUDO_VOTES, ROW_PSEUDO_FLIPS = 2, 0.2, 3
SAMPLES_FOR_OWN_RATES = 100  # With far fewer, a mask is not doubted for uneven rates among its flips.

STRICTER_FIT = 0.5  # This times the clarity, up to a half, is taken off the mask's fit.
MOST_POOLED_ODDS, POOLED_OVER_OWN, POOLED_HELD_POWER = 0.7, 3, 0.25
BUDGET, SOONER_RENAMED = 0.85, 0.6
CONFUSION_PER_SPREAD, MOST_SPREAD, PSEUDO_ODDS, FEW_CLASSES = 2.5, 0.5, 0.2, 10
ALARM_DEVIATIONS = 2
STEP, STEP_IF_MASK_FITS = 0.8, 0.4
ECHO_POWER, SIZE_POWER, LEAST_OWN_SHARE, OWN_SIZE_MARGIN = 0.4, 3, 0.025, 1.3


class State(NamedTuple):
    columns: Tensor  # [nnz]: s in label order. Kernels read only this and the leak.
    leak: Tensor  # []
    evidence: Tensor  # the `Sums` since the last refresh
    counts: Tensor  # the faded `Sums` before it
    recent: Tensor  # [2]: the samples in the counts, faded as the votes are, and as the squares are
    past: Tensor  # [2]: the diagonal's share of the votes, summed over the run, and that sum's weight
    prior: Tensor  # [nnz]: the odds of a given start's flips, or zeros
    prior_leak: Tensor  # []
    alarm: Tensor  # []: 1 when the classes seem renamed to fit the mask, and fading afterwards
    checked: Tensor  # the `Counts` of ops/trusted.py, which the rule does not read


# Losses pickled in format 1 hold a State of six fields, which must unpickle before it is replaced.
State.__new__.__defaults__ = (None,) * (len(State._fields) - 6)


class Sums(NamedTuple):
    """Views of the evidence, or of the counts."""

    votes: Tensor  # [nnz]
    off_support: Tensor  # [C, 2]: each class's votes off the support, in two buckets by a hash of the label
    squares: Tensor  # [C]: the squares of each class's votes
    totals: Tensor  # [TOTALS]

    @classmethod
    def of(cls, flat: Tensor, layout: Layout) -> "Sums":
        votes, off_support, squares, totals = flat.split(
            [layout.nnz, 2 * layout.classes, layout.classes, TOTALS]
        )
        return cls(votes, off_support.view(-1, 2), squares, totals)


def evidence_size(layout: Layout) -> int:
    return layout.nnz + 3 * layout.classes + TOTALS


def start(layout: Layout, allowed: Tensor | None, given: Transition | None, learn: bool) -> State:
    """The state before any sample: `given`, or else a transition that mostly keeps each label."""
    grid, prior = grid_of(layout), torch.zeros(layout.nnz, dtype=torch.float32)
    if given is None:
        odds = grid.shaped(prior + (1 if allowed is None else allowed))
        grid.fill_diagonal_(odds, max(START_DIAGONAL, 2 * int(odds.count_nonzero()) / layout.classes))
    else:
        odds = grid.shaped(given.values)
        prior = grid.fill_diagonal_(odds / grid.of_row(grid.diagonal(odds).clamp(min=1e-3)), 0).flatten()
    leak = 0.0 if given is None else given.leak
    leak = min(max(leak or START_LEAK, LEAST_LEAK), MOST_LEAK) if learn else leak
    return State(
        columns=columns_of(odds.double(), grid).float(),
        leak=prior.new_tensor(leak),
        evidence=prior.new_zeros(evidence_size(layout)),
        counts=prior.new_zeros(evidence_size(layout)),
        recent=prior.new_zeros(2),
        past=prior.new_zeros(2),
        prior=prior,
        prior_leak=prior.new_tensor(leak),
        alarm=prior.new_zeros(()),
        checked=prior.new_zeros(layout.nnz + layout.classes + CHECKED_TOTALS),
    )


def assume_seen(state: State, layout: Layout, sure_samples: Tensor, samples: float) -> None:
    """Fills the counts as if each class's `sure_samples` had voted for the present transition."""
    counts, cells = Sums.of(state.counts, layout), layout.cells()
    counts.votes.copy_(state.columns[cells.place] * sure_samples[cells.row_of])
    counts.squares.copy_(sure_samples)
    counts.totals[-1] = samples
    state.recent.copy_(sure_samples.sum())


def is_sound(state: State, classes: int) -> bool:
    """False for memory that nobody has filled. It waits for a GPU, so it is not asked during a capture."""
    s = state.columns
    if s.is_meta or is_fake(s) or (s.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    rows_sum_to_one = (s.sum() / classes - 1).abs() < 0.02
    in_range = [((part >= 0) & (part < torch.inf)).all() for part in state]
    return bool(torch.stack([rows_sum_to_one, state.leak <= 1, *in_range]).all())


def columns_of(odds: Tensor, grid: Grid) -> Tensor:
    """s in label order, from values that are in proportion to it within each row."""
    return grid.in_label_order(odds / grid.of_row(grid.row_sums(odds)))


def next_refresh(last: int, nnz: int) -> int:
    """The pass after which to refresh: 1, 2, 4, 8, 12 and so on. The gap grows to 16, and later to an eighth
    of the run, up to MOST_GAP. A large support waits longer, so that refreshing stays cheap."""
    gap = max(1, min(last, 4), min(last // 4, LEAST_GAP), min(last // 8, MOST_GAP))
    return last + max(gap, nnz // CELLS_PER_PASS)


@torch.no_grad()
def count(votes: Votes, layout: Layout, evidence: Tensor) -> None:
    """Adds a batch's votes to the `Sums` in `evidence`. csrc/maths/learning.h does the same."""
    classes, nnz, top, label = layout.classes, layout.nnz, votes.top.long(), votes.label.long()
    cell = top * classes + label
    if nnz < classes**2:
        keys = layout.keys()
        found = torch.searchsorted(keys, cell)
        bucket = label * (2 * top + 1) * HASH_FACTOR >> 31 & 1
        cell = found.where(keys[found] == cell, nnz + 2 * top + bucket)
    strength, sureness = votes.weight * votes.probability**SHARPNESS, votes.weight * votes.probability**2
    places = torch.cat([cell, top + (nnz + 2 * classes)])
    evidence.index_add_(0, places, torch.cat([strength, strength**2]))
    evidence[-TOTALS:] += torch.stack([sureness * votes.leaked, sureness, votes.weight]).sum(1)


def rates(counts: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """`[nnz]` each cell's share of its row's votes, and `[C]` how many samples each row is worth."""
    grid = grid_of(layout)
    tally = _Tally(Sums.of(counts, layout), grid)
    return (tally.votes / grid.of_row(tally.total + TINY)).flatten(), tally.samples


@torch.no_grad()
def refresh(state: State, layout: Layout, allowed: Tensor | None) -> None:
    """Takes in the evidence, and writes the new transition. It never waits for the device."""
    grid, counts = grid_of(layout), Sums.of(state.counts, layout)
    new_share = _take_in(state, counts)
    leak_votes, leak_weight, _ = counts.totals
    leak = leak_votes.add(state.prior_leak, alpha=LEAK_PSEUDO_COUNTS) / (leak_weight + LEAK_PSEUDO_COUNTS)
    torch.clamp(leak, LEAST_LEAK, MOST_LEAK, out=state.leak)

    tally, anchor = _Tally(counts, grid), grid.shaped(state.prior)
    mean_vote = tally.total.sum() / (state.recent[0] + TINY)
    top, row_tops = mean_vote ** (1 / SHARPNESS), _row_tops(tally, mean_vote)
    sure, fitted = ramp(top, SURE), _fitted(top, grid)
    alive = _alive(tally, grid, mean_vote + TINY)
    held, step = _not_taken_over(tally, grid, mean_vote + TINY, sure) * alive, torch.full_like(leak, STEP)
    ready = fitted * grid.of_row(_fitted(row_tops, grid))
    if allowed is not None or layout.nnz < layout.classes**2:
        on_mask = torch.ones_like(anchor) if allowed is None else grid.shaped(allowed).float()
        pooled, belief = _judge_mask(tally, grid.fill_diagonal_(on_mask, 0), grid, state.alarm)
        belief = belief * (anchor.amax() == 0)  # A given start says more than the mask does.
        one_way = on_mask * (1 - grid.transposed(on_mask))
        expected = on_mask * held**POOLED_HELD_POWER * pooled * one_way.maximum(fitted)
        if isinstance(grid, FullGrid):
            belief = belief * _where_mask_fits(tally, on_mask)
            # A believed mask that allows only one direction has said which class is which. That does not
            # excuse a class that is gone: the flips into its label would keep it so.
            held = held + (alive - held) * belief * one_way * (1 - _is_sink(tally))
        anchor = anchor + _within_budget(expected * belief, tally, grid, mean_vote)
        step, ready = step.add(belief, alpha=STEP_IF_MASK_FITS - STEP), ready.maximum(belief * one_way)

    odds = tally.flips.add(anchor, alpha=PSEUDO_COUNTS) / grid.of_row(tally.own + PSEUDO_COUNTS)
    anchor = anchor.minimum(POOLED_OVER_OWN * odds)
    largest = grid.row_maxima(odds) + TINY
    # A small flip beside a large one is often the echo of a neighbour's, and one near 1 a renamed class.
    echo = ECHO_POWER * (1 - sure.maximum(ramp(tally.clarity, DISTINCT)))
    trusted = (odds / grid.of_row(largest)) ** echo * _not_renamed(odds, tally, grid) * held
    target = odds * trusted / grid.of_row(largest.clamp(min=1)) - _lent_by_larger(tally, grid, row_tops)
    target = target / (1 + (_confusion(tally, state, new_share) / (odds + TINY)).square())
    target = target.maximum(anchor).minimum(odds)

    clear = ((tally.clarity - CLEAR[0]) / ((CLEAR[1] - CLEAR[0]) * (1 - sure / 2))).clamp(0, 1)
    step = (step + sure * (1 - step)) * clear * ramp(tally.stored_share, STORED) * (1 - state.alarm)
    state.columns.copy_(columns_of(grid.fill_diagonal_(anchor.lerp(target, step * ready), 1), grid))


def ramp(x: Tensor, ends: tuple[float, float]) -> Tensor:
    low, high = ends
    return ((x - low) / (high - low)).clamp_(0, 1)


def _take_in(state: State, counts: Sums) -> Tensor:
    """Fades the counts and adds the evidence. It returns the share of the run that is new."""
    new, samples = state.evidence.clone(), counts.totals[-1] + FADE_OFFSET
    state.evidence.sub_(new)  # Another thread may be adding to it.
    older = samples / (samples + new[-1])
    kept = older**FADE
    state.counts[:-1].mul_(kept)
    counts.squares.mul_(kept)  # Twice, so that fading leaves a row's effective sample size alone.
    state.counts.add_(new)
    state.recent.mul_(torch.stack([kept, kept**2])).add_(new[-1])
    state.alarm.mul_(older)
    return new[-1] / (samples + new[-1])


class _Tally:
    """The votes as effective samples: each row is scaled to sum to (Σv)² / Σv²."""

    def __init__(self, counts: Sums, grid: Grid) -> None:
        self.votes, off_support = grid.shaped(counts.votes), counts.off_support.sum(1)
        self.total = grid.row_sums(self.votes) + off_support
        self.squares, scale = counts.squares, self.total / (counts.squares + TINY)
        self.samples, seen = self.total * scale, self.votes * grid.of_row(scale)
        self.own = grid.diagonal(seen)
        self.flips = grid.fill_diagonal_(seen, 0)
        self.by_label = grid.column_sums(self.votes) + TINY
        self.label_share = self.by_label / self.by_label.sum()

        # Sums of squared counts, less the part that is sampling noise. Off the support, the squared
        # difference of the two buckets estimates that sum (Alon, Matias and Szegedy, 1996).
        difference = counts.off_support.diff()[:, 0] * scale
        self.squared_flips = self.flips * (self.flips - 1)
        parts = self.own * (self.own - 1), self.squared_flips, difference.square() - off_support * scale
        sums = torch.stack([part.sum() for part in parts]).clamp(min=0)
        own_squares, stored_squares, _ = sums
        self.flip_squares = sums[1:].sum()
        self.clarity = own_squares / (sums.sum() + PSEUDO_SQUARES * grid.classes)
        self.stored_share = (stored_squares + TINY) / (self.flip_squares + TINY)


def _row_tops(tally: _Tally, mean_vote: Tensor) -> Tensor:
    """`[C]`: the typical top probability of each row's samples."""
    # Σv² / Σv is a row's typical vote, but for a factor that fading gives every row alike.
    scale = mean_vote * tally.total.sum() / (tally.squares.sum() + TINY)
    return (tally.squares / (tally.total + TINY) * scale).clamp(min=1e-6) ** (1 / SHARPNESS)


def _thinning(classes: int) -> float:
    """1 for a few classes, and falling to 0 for many, whose votes spread over more cells."""
    return math.sqrt(min(1, FEW_CLASSES / classes))


def _fitted(top: Tensor, grid: Grid) -> Tensor:
    """From 0 to 1: whether a classifier with that top probability is ready to be corrected.

    Under a correction, the gradient that raises a class is in proportion to its probability. So where a weak
    classifier cannot yet tell look-alikes apart, one of them takes the others' samples, and those never
    recover. Even the true transition does that, and cross-entropy does not. With few classes the ramp
    vanishes: they are told apart early, and the mask must be there by then to name them.
    """
    return ramp(top / (1 - _thinning(grid.classes) + 1e-6), FITTED)


def _confusion(tally: _Tally, state: State, new_share: Tensor) -> Tensor:
    """The odds below which a flip is more likely the classifier's mistake than the label's.

    It is 0 unless two signs agree. The diagonal is still growing, which noise alone would not let it do. And
    some samples are much surer than others, unlike those of a network that is memorising.

        growth = (the diagonal's share of the votes) / (its mean over the run) − 1
        c = 2.5 · spread · min(1, √(10 / C)) · ramp(growth / (the flips' total odds + 0.2))

    `refresh` scales a flip's target by odds² / (odds² + c²).
    """
    samples, (faded_once, faded_twice) = tally.samples.sum() + TINY, state.recent
    own_share = (tally.own.sum() / samples).clamp(min=1e-6)
    state.past.lerp_(torch.stack([own_share, torch.ones_like(own_share)]), new_share)
    past_sum, past_weight = state.past
    growth = own_share * past_weight / (past_sum + TINY) - 1
    improving = ramp(growth / (1 / own_share - 1 + PSEUDO_ODDS), IMPROVING)
    # The variance of a row's votes, over their squared mean: equal votes would be worth more samples.
    spread = (faded_once / (faded_twice + TINY) * faded_once / samples - 1).clamp(0, MOST_SPREAD)
    return CONFUSION_PER_SPREAD * _thinning(len(tally.own)) * spread * improving


def _not_taken_over(tally: _Tally, grid: Grid, mean_vote: Tensor, sure: Tensor) -> Tensor:
    """For each flip y → j, a factor that falls below 1 where y seems to have taken j's samples over.

    The sign is that the flip has more votes than j's diagonal, although y is not the larger class.

    Classes are sized by their labels, which a takeover does not change. But a rare class's label may be a
    sink for larger ones. So y is also larger if its row without the flip outweighs j's diagonal with it.
    That rests on the classifier, so it counts for less if that is unsure or has many classes. It does not
    count if y's own label is much flipped to, as y and j may then be sharing their samples.
    """
    own, pseudo = grid.diagonal(tally.votes), OWN_PSEUDO_VOTES * mean_vote
    by_labels = grid.of_row(tally.label_share) / grid.of_label(tally.label_share)
    by_rows = (grid.of_row(tally.total) - tally.votes) / (grid.of_label(own + pseudo) + tally.votes)
    reliance = OWN_SIZE_MARGIN * _thinning(grid.classes) * ramp(mean_vote ** (1 / SHARPNESS), ROWS_TELL_SIZE)
    reliance = reliance * grid.of_row(ramp(own / tally.by_label, MOSTLY_OWN))
    larger = by_labels.maximum(reliance * by_rows).clamp_(1, 1e3) ** SIZE_POWER
    lead = larger * grid.of_label((own + pseudo) * (1 + sure)) / (tally.votes + pseudo)
    return lead.clamp_(max=1)


def _alive(tally: _Tally, grid: Grid, mean_vote: Tensor) -> Tensor:
    """For each flip y → j, a factor that falls to 0 as j's diagonal loses all the votes with label j."""
    pseudo = LABEL_PSEUDO_VOTES * mean_vote
    own_share = (grid.diagonal(tally.votes) + pseudo) / (tally.by_label + pseudo)
    return grid.of_label((own_share / LEAST_OWN_SHARE).clamp_(max=1))


def _not_renamed(odds: Tensor, tally: _Tally, grid: Grid) -> Tensor:
    """For each flip y → j, a factor that falls to 0 as its odds pass 1: the output y may stand for class j.

    It falls sooner where y is rare, j is a little larger, and y has no other large flip. A rare class is
    learned late, and if j's samples often carry the label y, the output y starts by learning those.
    """
    share = tally.label_share
    size = grid.of_label(share) / grid.of_row(share)
    neighbour = (ramp(size, LARGER) - ramp(size, FAR_LARGER)) * grid.of_row(
        1 - ramp(share / share.amax(), RARE)
    )
    only = ramp(odds / grid.of_row(grid.row_sums(odds) + TINY), ONLY_FLIP)
    return 1 - ramp(odds * (1 + SOONER_RENAMED * neighbour * only), RENAMED)


def _lent_by_larger(tally: _Tally, grid: Grid, row_tops: Tensor) -> Tensor:
    """The odds that a class whose samples are unsure shows for a dominant label, even with no noise."""
    unsure = (1 / row_tops - 1).clamp_(min=0)
    lead = grid.of_label(tally.label_share) - grid.of_row(tally.label_share)
    return ramp(lead, DOMINANT) * grid.of_row(unsure)


def _judge_mask(tally: _Tally, on_mask: Tensor, grid: Grid, alarm: Tensor) -> tuple[Tensor, Tensor]:
    """The one value of the odds that fits the mask's flips best, and the belief in it. It raises `alarm`."""
    samples, share = tally.samples, tally.label_share
    width, on = grid.row_sums(on_mask), grid.row_sums(tally.flips * on_mask)
    off = (samples - tally.own - on).clamp_(min=0)
    # What a classifier that had learned nothing would put on the mask and the diagonal, going by `off`.
    mask_share = grid.row_sums(on_mask * grid.of_label(share))
    blind = (off / (1 - share - mask_share).clamp(min=1e-4)).minimum(samples)

    # Least-squares rates for a cell on the mask, off it, and on the diagonal.
    rows = [samples * width, samples * (grid.classes - 1 - width), on, off, tally.own * width]
    rows += [blind * mask_share, blind * share * width, samples * (on + tally.own * width**2)]
    sums = (torch.stack(rows) * samples).sum(1) + TINY
    on_size, off_size, on_sum, off_sum, own_sum, blind_on, blind_own, variance = sums
    on_rate, off_rate, mean_samples = on_sum / on_size, off_sum / off_size, samples.mean()
    excess = (on_rate - off_rate).clamp(min=0)
    pooled = excess / (own_sum / on_size - off_rate).clamp(min=1e-4)
    pooled = (pooled * mean_samples / (mean_samples + PSEUDO_COUNTS)).clamp(max=MOST_POOLED_ODDS)

    # The fit is an R²: of the flips' spread around the rate off the mask, the share that `excess` explains.
    explained = excess**2 * on_size
    uneven = ((tally.squared_flips * on_mask).sum() - on_rate * on_sum).clamp(min=0)
    spread = tally.flip_squares - off_rate * (off_sum + 2 * on_sum - off_rate * on_size)
    spread = spread - uneven / (1 + mean_samples / SAMPLES_FOR_OWN_RATES)
    fit = explained / (spread.maximum(explained) + FIT_PSEUDO_SQUARES * grid.classes)

    learned = (own_sum - blind_own).clamp(min=TINY)
    least_odds = (on_sum - blind_on).sub(variance.sqrt(), alpha=ALARM_DEVIATIONS) / learned
    renamed = ramp(least_odds, MASK_RENAMES) * ramp(learned / own_sum, CLASSES_LEARNED)
    torch.maximum(alarm, renamed * ramp(fit, MASK_FITS), out=alarm)
    belief = ramp(fit.sub(tally.clarity.clamp(max=0.5), alpha=STRICTER_FIT), MASK_FITS)
    return pooled, belief * (1 - ramp(alarm, MASK_DISTRUSTED))


def _where_mask_fits(tally: _Tally, on_mask: Tensor) -> Tensor:
    """`[C, C]`: a factor that falls to 0 in each row whose largest flip is one that the mask lacks.

    The reverse of one of the mask's flips is excused, as the classifier's own mistakes put votes there. If
    the row's label is a sink for many classes, the flips into it fall to 0 too, or its class would be lost.
    """
    mean_on = (tally.flips * on_mask).sum(1) / on_mask.sum(1).clamp(min=1) + ROW_PSEUDO_FLIPS
    off = tally.flips * (1 - on_mask) / mean_on[:, None]
    misfit = ramp((off * (1 - on_mask.T)).amax(1), ROW_MISFITS)
    sink_misfit = ramp(off.amax(1), SINK_MISFITS) * _is_sink(tally)
    return torch.outer(1 - misfit, 1 - sink_misfit)


def _is_sink(tally: _Tally) -> Tensor:
    return ramp(tally.label_share * len(tally.own), SINK)


def _within_budget(odds: Tensor, tally: _Tally, grid: Grid, mean_vote: Tensor) -> Tensor:
    """`odds`, scaled down where the flips into a label would explain all its votes, and its class none."""
    claimed = grid.column_sums(odds * grid.of_row(tally.by_label / (1 + grid.row_sums(odds))))
    budget = BUDGET * (tally.by_label + PSEUDO_COUNTS * mean_vote)
    return odds * grid.of_label(budget / claimed.maximum(budget))
