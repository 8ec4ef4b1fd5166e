"""The rule by which MaskingLoss learns, in plain PyTorch: the specification of its kernels.

docs/maths.md gives the reason for each part. csrc/maths/learning.h holds the same constants.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast.backends import reference
from masking_fast.backends.jobs import Elbo
from masking_fast.sparse.layout import Layout
from masking_fast.transition import Transition

SHARPNESS = 8
FADE, FADE_OFFSET = 8, 1024
PSEUDO_COUNTS, TILT_PSEUDO_COUNTS, LEAK_PSEUDO_COUNTS = 40, 2.5, 100
LEAST_LEAK, START_LEAK, MOST_LEAK = 0.001, 0.02, 0.3
START_DIAGONAL, OFF_MASK_SHARE, LEAST_LEAD = 10.0, 1e-3, 1.25
FAINT, TINY = 1e-12, 1e-20

TOTALS = 3  # after the cells' votes, evidence and counts hold: the leak's votes, their weight, the samples


class State(NamedTuple):
    counts: Tensor  # [nnz + TOTALS]
    prior: Tensor  # [nnz], each row summing to 1
    least_tilt: Tensor  # [C]
    prior_leak: Tensor  # []
    odds: Tensor  # [nnz]: exp(theta), which unlike theta is finite and so can be averaged
    leak: Tensor  # []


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
    return State(counts, prior, least_tilt, prior_leak, prior.clone(), prior_leak.clone())


def is_sound(state: State) -> bool:
    """False for memory that nobody has filled. It waits for a card, so it is not asked during a capture."""
    prior = state.prior
    if (
        prior.is_meta
        or torch._subclasses.fake_tensor.is_fake(prior)
        or (prior.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return True
    rows_sum_to_one = (prior.sum() / len(state.least_tilt) - 1).abs() < 0.02
    in_range = [((part >= 0) & (part < torch.inf)).all() for part in state]
    return bool(torch.stack([rows_sum_to_one, state.leak <= 1, state.odds.sum() > 0, *in_range]).all())


@torch.no_grad()
def evidence(call: Elbo) -> Tensor:
    """`[nnz + TOTALS]`: what a batch says. Soft targets share a sample out among their labels."""
    cells, log_p = call.layout.cells(), reference.widen(call.logits).log_softmax(1)
    p, label = log_p.exp(), reference.live_labels(call.target, call.ignore_index)[1]
    largest = p.amax(1, keepdim=True)
    if label is not None:
        cell, present = reference.column_cells(label, call.layout)
        row = torch.arange(len(p), device=p.device)[:, None].expand_as(cell)
        picked = log_p.gather(1, cells.row_of[cell].long()).where(present, -torch.inf)
        return hard_evidence(
            call, reference.Sources(row.flatten(), cell.flatten(), picked.flatten()), largest
        )
    live, given = largest.isfinite(), call.target.to(p.dtype).clamp(min=0)
    p, given = p.where(live, 0), (given / given.sum(1, keepdim=True)).nan_to_num(0, 0, 0) * live
    s = reference.log_transition(call.theta.to(p.dtype), call.layout).exp()
    emitted = torch.zeros_like(p).index_add(1, cells.label_of, p[:, cells.row_of] * s)
    votes = ((p**SHARPNESS)[:, cells.row_of] * given[:, cells.label_of]).sum(0)
    return _with_totals(call, votes, given, emitted, largest.where(live, 0))


@torch.no_grad()
def hard_evidence(call: Elbo, sources: reference.Sources, largest: Tensor) -> Tensor:
    """`largest` is `[B, 1]`: each row's largest probability."""
    live = reference.live_labels(call.target, call.ignore_index)[0][:, None] & largest.isfinite()
    p = sources.log_p.exp().where(live[sources.row, 0], 0)
    s = reference.log_transition(call.theta.to(p.dtype), call.layout).exp()
    votes = torch.zeros_like(s).index_add(0, sources.cell, p**SHARPNESS)
    emitted = p.new_zeros(len(live)).index_add(0, sources.row, p * s[sources.cell])[:, None]
    return _with_totals(call, votes, live.to(p.dtype), emitted, largest.where(live, 0))


def _with_totals(call: Elbo, votes: Tensor, given: Tensor, emitted: Tensor, largest: Tensor) -> Tensor:
    leak: Any = call.leak  # a loss that learns has one
    floor = leak / call.layout.classes
    leaked, weight = floor / ((1 - leak) * emitted + floor).clamp(min=TINY), given * largest**2
    return torch.cat([votes, torch.stack([(weight * leaked).sum(), weight.sum(), given.sum()])]).float()


@torch.no_grad()
def update(state: State, layout: Layout, evidence: Tensor) -> None:
    counts, prior, cells = state.counts, state.prior, layout.cells()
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
