"""The rule by which MaskingLoss learns, in plain PyTorch: the specification of its kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from masking_fast.backends import reference
from masking_fast.backends.jobs import Elbo
from masking_fast.layout import Layout
from masking_fast.transition import Transition

SHARPNESS = 4
FADE = 8
PSEUDO_COUNTS = 20.0
START_DIAGONAL = 4.0
START_LEAK = 0.02
TOTALS = 3  # after the cells, the evidence and the counts hold: votes for the leak, all votes, samples


class State(NamedTuple):
    counts: Tensor  # [nnz + TOTALS]
    prior: Tensor  # [nnz] pseudo-counts
    theta: Tensor  # [nnz]
    leak: Tensor  # []


def start(layout: Layout, allowed: Tensor | None, given: Transition | None, learn: bool) -> State:
    cells = layout.cells()
    if given is None:
        share = torch.where(cells.row_of == cells.label_of, START_DIAGONAL, 1.0).float()
        share = share if allowed is None else share.where(allowed, share / 1000)
    else:
        share = given.values.clamp(min=1e-4) if learn else given.values
    prior = PSEUDO_COUNTS * share / cells.row_of.bincount(share)[cells.row_of]
    leak = (given and given.leak) or (START_LEAK if learn else 0.0)
    return State(prior.new_zeros(layout.nnz + TOTALS), prior, prior.log(), prior.new_tensor(leak))


@torch.no_grad()
def evidence(call: Elbo) -> Tensor:
    """`[nnz + TOTALS]`: the votes of a batch."""
    layout, cells, logits = call.layout, call.layout.cells(), reference.widen(call.logits)
    live, label = reference.live_labels(call.target, call.ignore_index)
    p = logits.softmax(1)
    live = live & p.isfinite().all(1)
    p = p.where(live[:, None], 1)
    confidence = p.amax(1, keepdim=True)
    sharp = (p / confidence) ** SHARPNESS
    log_s = reference.log_transition(call.theta.to(p.dtype), layout)
    leak = 0 if call.leak is None else call.leak
    leaked = leak / layout.classes * sharp.sum(1, keepdim=True)
    votes = p.new_zeros(layout.nnz)
    if label is None:
        given = call.target.to(p.dtype).clamp(min=0)
        given = (given / given.sum(1, keepdim=True)).nan_to_num(0, 0, 0) * live[:, None]
        raw = (1 - leak) * sharp[:, cells.row_of] * log_s.exp()
        unit = given * confidence**2 / leaked.expand_as(p).index_add(1, cells.label_of, raw)
        votes += (unit[:, cells.label_of] * raw).sum(0)
    else:
        given = live[:, None].to(p.dtype)
        cell, present = reference.column_cells(label, layout)
        raw = (1 - leak) * sharp.gather(1, cells.row_of[cell].long()) * log_s[cell].exp() * present
        unit = given * confidence**2 / (leaked + raw.sum(1, keepdim=True))
        votes.index_add_(0, cell.flatten(), (unit * raw).flatten())
    totals = torch.stack([(unit * leaked).sum(), (given * confidence**2).sum(), given.sum()])
    return torch.cat([votes, totals]).float()


@torch.no_grad()
def update(state: State, layout: Layout, evidence: Tensor) -> None:
    counts = state.counts
    seen, new = counts[-1], evidence[-1]
    fade = (seen / (seen + new).clamp(min=1)) ** FADE
    counts[:-1] *= fade
    counts += evidence
    state.theta.copy_((counts[:-TOTALS] + state.prior).log())
