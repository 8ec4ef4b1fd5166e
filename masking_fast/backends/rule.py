"""The rule by which MaskingLoss learns. docs/maths.md gives the reason for each part.

Kernels add each batch's votes to the evidence, as `count` specifies. All the rest is in `refresh`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from masking_fast._base.torch_private import is_fake
from masking_fast.backends.jobs import Votes
from masking_fast.sparse.layout import Layout
from masking_fast.transition import Transition

SHARPNESS = 8
FADE, FADE_OFFSET = 8, 1024
PSEUDO_COUNTS, TILT_PSEUDO_COUNTS, LEAK_PSEUDO_COUNTS = 40, 2.5, 100
LEAST_LEAK, START_LEAK, MOST_LEAK = 0.001, 0.02, 0.3
START_DIAGONAL, OFF_MASK_SHARE, LEAST_LEAD = 10.0, 1e-3, 1.25
FAINT, TINY = 1e-12, 1e-20
HASH_FACTOR = 0x61C88647

TOTALS = 3  # after the cells' votes, evidence and counts hold: the leak's votes, their weight, the samples


class State(NamedTuple):
    counts: Tensor  # [nnz + TOTALS]
    prior: Tensor  # [nnz], each row summing to 1
    least_tilt: Tensor  # [C]
    prior_leak: Tensor  # []
    odds: Tensor  # [nnz]: exp(theta), which unlike theta is finite and so can be averaged
    leak: Tensor  # []
    columns: Tensor  # [nnz]: s in label order
    evidence: Tensor  # as `count` lays it out


def start(layout: Layout, allowed: Tensor | None, given: Transition | None, learn: bool) -> State:
    """The state before any sample: `given`, or else a transition that mostly keeps each label."""
    cells = layout.cells()
    row_of, diagonal = cells.row_of.long(), cells.diagonal.long()
    if given is None:
        on_mask = torch.ones_like(row_of, dtype=torch.bool) if allowed is None else allowed
        share = torch.where(on_mask, 1.0, OFF_MASK_SHARE).float()
        share[diagonal] = max(START_DIAGONAL, 2 * int(on_mask.sum()) / layout.classes)
    else:
        share = given.values
    prior = share / row_of.bincount(share.double())[row_of].float()

    flips = prior.index_fill(0, diagonal, 0)
    top_flip = prior.new_zeros(layout.classes).scatter_reduce(0, row_of, flips, "amax")
    least_tilt = (LEAST_LEAD * top_flip / prior[diagonal].clamp(min=TINY)).clamp(1e-6, 1)
    leak = 0.0 if given is None else given.leak
    leak = min(max(leak or START_LEAK, LEAST_LEAK), MOST_LEAK) if learn else leak
    counts, prior_leak = prior.new_zeros(layout.nnz + TOTALS), prior.new_tensor(leak)
    evidence, columns = prior.new_zeros(evidence_size(layout)), columns_of(prior, layout)
    return State(counts, prior, least_tilt, prior_leak, prior.clone(), prior_leak.clone(), columns, evidence)


def is_sound(state: State) -> bool:
    """False for memory that nobody has filled. It waits for a GPU, so it is not asked during a capture."""
    prior = state.prior
    if prior.is_meta or is_fake(prior) or (prior.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    rows_sum_to_one = (prior.sum() / len(state.least_tilt) - 1).abs() < 0.02
    in_range = [((part >= 0) & (part < torch.inf)).all() for part in state]
    return bool(torch.stack([rows_sum_to_one, state.leak <= 1, state.odds.sum() > 0, *in_range]).all())


def evidence_size(layout: Layout) -> int:
    return layout.nnz + 3 * layout.classes + TOTALS


def columns_of(odds: Tensor, layout: Layout) -> Tensor:
    """s in label order, as kernels read it."""
    cells = layout.cells()
    s = odds / odds.new_zeros(layout.classes).index_add_(0, cells.row_of, odds)[cells.row_of]
    return s[cells.cell]


@torch.no_grad()
def count(votes: Votes, layout: Layout, evidence: Tensor) -> None:
    """Adds to the sums in `evidence`, which are `[nnz]` the votes for each cell; `[C, 2]` those of each
    class that fell off the support, in two buckets by a hash of the label; `[C]` the squares of each class's
    votes; and the TOTALS. csrc/maths/learning.h does the same.
    """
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


@torch.no_grad()
def refresh(state: State, layout: Layout) -> None:
    """Takes in the evidence and clears it, and writes the new transition."""
    counts, prior, cells = state.counts, state.prior, layout.cells()
    evidence = torch.cat([state.evidence[: layout.nnz], state.evidence[-TOTALS:]])
    state.evidence.zero_()
    seen = counts[-1] + FADE_OFFSET
    counts[:-1] *= (seen / (seen + evidence[-1])) ** FADE
    counts += evidence
    votes, (leak_votes, leak_weight, _) = counts[:-TOTALS], counts[-TOTALS:]
    leak = (leak_votes + LEAK_PSEUDO_COUNTS * state.prior_leak) / (leak_weight + LEAK_PSEUDO_COUNTS)
    state.leak.copy_(leak.clamp(LEAST_LEAK, MOST_LEAK))

    total = votes.new_zeros(layout.classes).index_add(0, cells.row_of, votes)
    diagonal, stay = votes[cells.diagonal], prior[cells.diagonal]
    stayed, flipped = (diagonal * (1 - stay)).sum(), ((total - diagonal) * stay).sum()
    tilt = state.least_tilt.clamp(min=(stayed + TILT_PSEUDO_COUNTS) / (flipped + TILT_PSEUDO_COUNTS))
    known = diagonal / (diagonal + FAINT)  # 0 for a class that the classifier has never suspected
    tilt = 1 - known + known * tilt
    pooled = prior.index_put((cells.diagonal,), stay * tilt) / (1 - stay + tilt * stay)[cells.row_of]
    trust = known * (total.mean() / (total + TINY)).sqrt()
    state.odds.copy_(PSEUDO_COUNTS * pooled + trust[cells.row_of] * votes)
    state.columns.copy_(columns_of(state.odds, layout))
