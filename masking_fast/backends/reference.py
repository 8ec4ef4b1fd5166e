"""The maths in plain PyTorch: the specification of every kernel. Any device, float64, any derivative."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast.backends.jobs import MEAN, Elbo, Head, LossOptions, Product, Sigmoid, Structure, Votes
from masking_fast.sparse.layout import Layout


class Sources(NamedTuple):
    """One item for each source of each row's label: the row, the cell, and the log-softmax there."""

    row: Tensor
    cell: Tensor
    log_p: Tensor


def sigmoid(job: Sigmoid) -> Tensor:
    """f(s)"""
    return _tempered(widen(job.s), job.alpha, job.beta).to(job.s.dtype)


def structure(job: Structure) -> Tensor:
    """f(softmax(theta))"""
    s = log_transition(widen(job.theta), job.layout).exp()
    return _tempered(s, job.alpha, job.beta).to(job.theta.dtype)


def product(job: Product) -> Tensor:
    """ln P(j | x) = ln sum_y P(j | y) softmax(z)[y], for every label j."""
    log_p = widen(job.logits).log_softmax(1)
    return _all_labels(log_p, log_transition(job.theta.to(log_p.dtype), job.layout), job.leak, job.layout)


def elbo(job: Elbo, sources: Sources | None = None) -> Tensor:
    """-sum_j w_j t_j ln P(j | x) + m * structure_weight * K(s) for each row, reduced.

    For hard targets, `sources` may stand for the logits.
    """
    options, layout = job.options, job.options.layout
    logits, target = as_rows(job.logits, job.target) if sources is None else (sources.log_p, job.target)
    logits = widen(logits)
    live, label = live_labels(target, options.ignore_index)
    log_s = _log_s(job, logits.dtype, live)
    mass = masses(live, label, job.weight).to(logits.dtype)
    log_p = logits.where(live[:, None], 0).log_softmax(1) if sources is None else logits

    if label is not None and options.smoothing == 0:
        log_emitted = _log_emitted(log_p if sources is None else sources, label, log_s, layout)
        loss = -_weighted(mass, _add_leak(log_emitted, job.leak, layout))
    else:
        weights = label_weights(target, label, options.smoothing, job.weight, logits)
        loss = -_weighted(weights, _all_labels(log_p, log_s, job.leak, layout)).sum(1)
    if options.structure_weight != 0:
        loss = loss + mass * options.structure_weight * structure_term(log_s.exp(), options)

    loss = reduced(loss, live, mass, options)
    return loss.view(job.target.shape) if job.logits.dim() > 2 and not options.reduction else loss


def reduced(losses: Tensor, live: Tensor, mass: Tensor, options: LossOptions) -> Tensor:
    losses = options.sign * losses.where(live, 0)
    if not options.reduction:
        return losses
    return losses.sum() / mass.sum() if options.reduction == MEAN else losses.sum()


def structure_term(s: Tensor, options: LossOptions) -> Tensor:
    """K(s)"""
    x = (s - options.alpha) / options.beta
    bce = -F.logsigmoid(x if options.allowed is None else x.where(options.allowed, -x))
    return bce.sum(-1) / options.layout.classes


def masses(live: Tensor, label: Tensor | None, weight: Tensor | None) -> Tensor:
    """What each row adds to the denominator of the mean."""
    return live if label is None or weight is None else weight.index_select(0, label) * live


def label_weights(
    target: Tensor, label: Tensor | None, smoothing: float, weight: Tensor | None, like: Tensor
) -> Tensor:
    """w_j t_j, with t the target after smoothing."""
    given = target.to(like.dtype) if label is None else _one_hot(label, like)
    if smoothing:
        given = (1 - smoothing) * given + smoothing / like.shape[1]
    return given if weight is None else weight * given


@torch.no_grad()
def votes(job: Elbo) -> Votes:
    logits, target = (part[:: job.voter_stride] for part in as_rows(job.logits, job.target))
    log_p, (weight, label) = widen(logits).log_softmax(1), live_labels(target, job.options.ignore_index)
    if label is None:
        label, weight = heaviest_labels(target)
    return votes_of(job, log_p, label, weight, logits.argmax(1), log_p.amax(1).exp())


def votes_of(
    job: Elbo, log_p: Tensor | Sources, label: Tensor, weight: Tensor, top: Tensor, probability: Tensor
) -> Votes:
    """From some rows' log-softmax, or only its values at their labels' sources."""
    layout, leak = job.options.layout, probability.new_zeros(()) if job.leak is None else job.leak
    log_emitted = _log_emitted(log_p, label, _log_s(job, probability.dtype), layout)
    log_likelihood = _add_leak(log_emitted, leak, layout)
    leaked = ((leak / layout.classes).log() - log_likelihood).exp()
    return kept_votes(label, top, probability, leaked, weight, log_likelihood.isfinite())


def kept_votes(
    label: Tensor, top: Tensor, probability: Tensor, leaked: Tensor, weight: Tensor, finite: Tensor
) -> Votes:
    fields = label.int(), top.int(), probability.float(), leaked.float(), weight.float()
    counts = finite & (weight > 0)
    return Votes._make(field.where(counts, 0) for field in fields)


def heaviest_labels(target: Tensor) -> tuple[Tensor, Tensor]:
    """Of soft targets: each row's heaviest label, and its share of the row's positive part."""
    positive = widen(target).clamp(min=0)
    heaviest, label = positive.max(1)
    return label, (heaviest / positive.sum(1)).nan_to_num(0)


def head(job: Head) -> Tensor:
    return elbo(job.unfused())


def widen(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def as_rows(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return (logits, target) if logits.dim() == 2 else (logits.movedim(1, -1).flatten(0, -2), target.flatten())


def _log_s(job: Elbo, dtype: torch.dtype, live: Tensor | None = None) -> Tensor:
    """In row-major order. The theta of a row that is not `live` may hold anything."""
    theta, layout = job.theta.to(dtype), job.options.layout
    if job.options.normalised:
        return theta.index_select(0, layout.cells().place).log()
    return log_transition(
        theta if live is None or theta.dim() == 1 else theta.where(live[:, None], 0), layout
    )


def _log_emitted(log_p: Tensor | Sources, label: Tensor, log_s: Tensor, layout: Layout) -> Tensor:
    """ln sum_y s[y, label] p[y]"""
    if isinstance(log_p, Sources):
        shift, total = _grouped_sums(log_p.log_p + log_s[log_p.cell], log_p.row, len(label))
        return shift + _log(total)
    source, log_column = _columns(label, log_s, layout)
    return _logsumexp(log_p.gather(1, source) + log_column)


def _one_hot(label: Tensor, like: Tensor) -> Tensor:
    return (label[:, None] == torch.arange(like.shape[1], device=like.device)).to(like.dtype)


def live_labels(target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor | None]:
    """Which rows count, and for hard targets each row's label, with 0 in place of an ignored one."""
    if target.is_floating_point() or ignore_index is None:
        live = target.new_ones(target.shape[0], dtype=torch.bool)
    else:
        live = target != ignore_index
    return live, None if target.is_floating_point() else target.where(live, 0)


def log_transition(theta: Tensor, layout: Layout) -> Tensor:
    """ln s: the log-softmax of theta over each row's cells."""
    row_of = layout.cells().row_of.long()
    shift, total = _grouped_sums(theta, row_of, layout.classes)
    return (theta - shift.index_select(-1, row_of)) - total.log().index_select(-1, row_of)


def column_cells(label: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """`[B, widest column]` twice: the cells that can emit each label, and which of them are not padding."""
    place, present = column_places(label, layout)
    return layout.cells().cell[place].long(), present


def column_places(label: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The same, by the cells' places in label order."""
    start = layout.cells().column_start
    begin, end = (part.index_select(0, label)[:, None] for part in (start[:-1], start[1:]))
    place = begin + torch.arange(layout.widest_column, device=label.device)
    present = place < end
    return place.where(present, begin), present


def _columns(label: Tensor, log_s: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The true classes that can emit each label, and their ln s."""
    cell, present = column_cells(label, layout)
    log_column = log_s[cell] if log_s.dim() == 1 else log_s.gather(1, cell)
    return layout.cells().row_of[cell].long(), log_column.where(present, -math.inf)


def _all_labels(log_p: Tensor, log_s: Tensor, leak: Tensor | None, layout: Layout) -> Tensor:
    cells = layout.cells()
    terms = log_p.index_select(1, cells.row_of) + log_s
    shift, total = _grouped_sums(terms, cells.label_of.long(), layout.classes)
    return _add_leak(shift + _log(total), leak, layout)


def _add_leak(log_emitted: Tensor, leak: Tensor | None, layout: Layout) -> Tensor:
    """ln((1 - leak) * emitted + leak / C), in a form that can be differentiated at a leak of 0 or 1."""
    if leak is None:
        return log_emitted
    leak = leak.to(log_emitted.dtype)
    floor = leak / layout.classes
    shift = _as_shift(torch.maximum(log_emitted + (-leak).log1p(), floor.log()))
    cap = 700 if shift.dtype == torch.float64 else 80  # with no leak its slope, 1 / (C P), would overflow
    return shift + _log((1 - leak) * (log_emitted - shift).exp() + floor * (-shift).clamp(max=cap).exp())


def _tempered(s: Tensor, alpha: float, beta: float) -> Tensor:
    return F.logsigmoid((s - alpha) / beta).exp()  # sigmoid's own slope is lost once it rounds to 1


# Where a probability is 0, these give -inf and a gradient of 0; torch's own would give NaN.


def _log(x: Tensor) -> Tensor:
    return x.where(x != 0, 1).log().where(x != 0, -math.inf)


def _as_shift(largest: Tensor) -> Tensor:
    return largest.detach().clamp(min=torch.finfo(largest.dtype).min)


def _logsumexp(x: Tensor) -> Tensor:
    shift = _as_shift(x.amax(1))
    return shift + _log((x - shift[:, None]).exp().sum(1))


def _grouped_sums(x: Tensor, group: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Along the last axis: each group's largest value, and its sum of exp(x - largest)."""
    zeros, index = x.new_zeros(*x.shape[:-1], groups), group.expand_as(x)
    shift = _as_shift(zeros.scatter_reduce(-1, index, x.detach(), "amax", include_self=False))
    return shift, zeros.scatter_add(-1, index, (x - shift.gather(-1, index)).exp())


def _weighted(weight: Tensor, log_likelihood: Tensor) -> Tensor:
    impossible = log_likelihood == -math.inf
    infinite = (weight.detach() * -math.inf).where(impossible & (weight != 0), 0)
    return weight * log_likelihood.where(~impossible, 0) + infinite
