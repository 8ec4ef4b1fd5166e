"""The maths in plain PyTorch: the specification of every kernel. Any device, float64, any derivative."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast.backends.jobs import REDUCTIONS, Elbo, Head, Product, Sigmoid, Structure
from masking_fast.sparse.layout import Layout


class Sources(NamedTuple):
    """One item for each source of each row's label: the row, the cell, and the log-softmax there."""

    row: Tensor
    cell: Tensor
    log_p: Tensor


def sigmoid(call: Sigmoid) -> Tensor:
    """f(s)"""
    return _tempered(widen(call.s), call.alpha, call.beta).to(call.s.dtype)


def structure(call: Structure) -> Tensor:
    """f(softmax(theta))"""
    s = log_transition(widen(call.theta), call.layout).exp()
    return _tempered(s, call.alpha, call.beta).to(call.theta.dtype)


def product(call: Product) -> Tensor:
    """ln P(j | x) = ln sum_y P(j | y) softmax(z)[y], for every label j."""
    log_p = widen(call.logits).log_softmax(1)
    return _all_labels(log_p, log_transition(call.theta.to(log_p.dtype), call.layout), call.leak, call.layout)


def elbo(call: Elbo, sources: Sources | None = None) -> Tensor:
    """-sum_j w_j t_j ln P(j | x) + m * structure_weight * K(s) for each row, reduced.

    For hard targets, `sources` may stand for the logits.
    """
    layout, logits = call.layout, widen(call.logits) if sources is None else sources.log_p
    weight = logits.new_ones(layout.classes) if call.weight is None else call.weight
    live, label = live_labels(call.target, call.ignore_index)
    theta = call.theta.to(logits.dtype)
    log_s = log_transition(theta.where(live[:, None], 0) if theta.dim() == 2 else theta, layout)
    log_p = logits.where(live[:, None], 0).log_softmax(1) if sources is None else logits

    if label is not None and call.smoothing == 0:
        if sources is None:
            source, log_column = _columns(label, log_s, layout)
            log_emitted = _logsumexp(log_p.gather(1, source) + log_column)
        else:
            shift, total = _grouped_sums(log_p + log_s[sources.cell], sources.row, len(label))
            log_emitted = shift + _log(total)
        log_likelihood = _add_leak(log_emitted, call.leak, layout)
        loss = -_weighted(weight.index_select(0, label), log_likelihood)
    else:
        given = call.target.to(logits.dtype) if label is None else _one_hot(label, logits)
        given = (1 - call.smoothing) * given + call.smoothing / layout.classes
        loss = -_weighted(weight * given, _all_labels(log_p, log_s, call.leak, layout)).sum(1)

    mass = live.to(logits.dtype) if label is None else weight.index_select(0, label) * live
    if call.structure_weight != 0:
        x = (log_s.exp() - call.alpha) / call.beta
        bce = -F.logsigmoid(x if call.allowed is None else x.where(call.allowed, -x))
        loss = loss + mass * call.structure_weight * bce.sum(-1) / layout.classes

    loss = call.sign * loss.where(live, 0)
    if call.reduction == REDUCTIONS["none"]:
        return loss
    return loss.sum() / mass.sum() if call.reduction == REDUCTIONS["mean"] else loss.sum()


def head(call: Head) -> Tensor:
    return elbo(call.unfused())


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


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
    cells = layout.cells()
    begin = cells.column_start[:-1].index_select(0, label)[:, None]
    end = cells.column_start[1:].index_select(0, label)[:, None]
    place = begin + torch.arange(layout.widest_column, device=label.device)
    return cells.cell[place.where(place < end, begin)].long(), place < end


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
