"""The softmax of a head whose classes are split over ranks, at a few classes of each row.

Every rank scores every rank's rows against its own classes, a chunk at a time. Beyond the features and their
gradient, ranks exchange k + 3 numbers going forward, and k going back, for a row of k such classes.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from masking_fast._base import chunks
from masking_fast._base.lineage import only_probes
from masking_fast.backends.reference import widen
from masking_fast.ops import fusion
from masking_fast.sparse.layout import Layout


class Batch(NamedTuple):
    """How many rows each rank has brought."""

    counts: list[int]
    group: "dist.ProcessGroup"

    @classmethod
    def of(cls, rows: Tensor, group: "dist.ProcessGroup") -> "Batch":
        ones = cls([1] * group.size(), group)
        return cls(ones.gather(torch.tensor([len(rows)], device=rows.device)).tolist(), group)

    def gather(self, rows: Tensor) -> Tensor:
        padded = torch.cat([rows, rows.new_zeros(max(self.counts) - len(rows), *rows.shape[1:])])
        pieces = [torch.empty_like(padded) for _ in self.counts]
        dist.all_gather(pieces, padded, self.group)
        return torch.cat([piece[:count] for piece, count in zip(pieces, self.counts, strict=True)])

    def own(self, rows: Tensor) -> Tensor:
        return rows.split(self.counts)[self.group.rank()]


class Sums(NamedTuple):
    """Each row's sum of exp(z) is exp(shift) * total, and its largest probability is 1 / total."""

    shift: Tensor
    total: Tensor

    @classmethod
    def empty(cls, features: Tensor) -> "Sums":
        total = widen(features.new_zeros(len(features), 1))
        return cls(torch.full_like(total, torch.finfo(total.dtype).min), total)

    def take(self, rows: slice, scores: Tensor) -> None:
        """Overwrites `scores`."""
        shift = self.shift[rows].clamp_(min=scores.amax(1, keepdim=True))
        self.total[rows] = scores.sub_(shift).exp_().sum(1, keepdim=True)

    def joined(self, parts: Tensor, group: "dist.ProcessGroup") -> tuple["Sums", Tensor]:
        """Over all ranks' classes, and with them the sum of `parts`."""
        shift = self.shift.clone()
        dist.all_reduce(shift, dist.ReduceOp.MAX, group)
        summed = torch.cat([(self.total * (self.shift - shift).exp())[:, 0], parts])
        dist.all_reduce(summed, group=group)
        return Sums(shift, summed[: len(shift), None]), summed[len(shift) :]


class Picks(NamedTuple):
    """Some classes of each of all ranks' rows, row after row. Classes count from this rank's first."""

    row: Tensor
    column: Tensor
    starts: list[int]  # of each row's items, and then their end
    first: int  # this rank's first class

    @classmethod
    def of_sources(cls, label: Tensor, live: Tensor, layout: Layout, first: int) -> tuple["Picks", Tensor]:
        """The sources of the live rows' labels, and their cells."""
        cells = layout.cells()
        begin = cells.column_start[label]
        counts = (cells.column_start[label + 1] - begin).long() * live
        starts, row = F.pad(counts.cumsum(0), (1, 0)), torch.repeat_interleave(counts)
        place = torch.arange(len(row), device=row.device) + (begin - starts[:-1])[row]
        return cls(row, cells.source[place].long() - first, starts.tolist(), first), cells.cell[place].long()

    def by_rank(self, batch: Batch) -> Batch:
        ends = [self.starts[row] for row in accumulate(batch.counts, initial=0)]
        return Batch([end - begin for begin, end in pairwise(ends)], batch.group)

    def within(self, rows: slice, classes: int) -> tuple[slice, tuple[Tensor, Tensor], Tensor]:
        """A chunk's items, safe places for them in its scores, and which of them are truly there."""
        items = slice(self.starts[rows.start], self.starts[rows.stop])
        here = (self.column[items] >= 0) & (self.column[items] < classes)
        return items, (self.row[items] - rows.start, self.column[items].where(here, 0)), here


def _scores(features: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """A rank with no class has none."""
    pieces = chunks.logits(features, weight, bias, products=fusion.products(weight)) if len(weight) else ()
    return ((rows, widen(logits)) for rows, logits in pieces)


class LogSoftmaxAt(torch.autograd.Function):
    """At the picks of this rank's rows. As under DDP, the head's gradient is the mean of the ranks'.

    The first backward pass that trains gives `learn` the log-softmax at all picks, and each row's likeliest
    class and its probability.
    """

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, picks: Picks, learn: Any
    ) -> Tensor:
        features = batch.gather(own)
        sums = Sums.empty(features)
        picked, top = sums.total.new_zeros(len(picks.row)), picks.row.new_zeros(len(features))
        for rows, scores in _scores(features, weight, bias):
            items, places, here = picks.within(rows, len(weight))
            picked[items] = scores[places].where(here, 0)
            if learn is not None:
                top[rows] = chunks.top_k(scores, 1)[1][:, 0] + picks.first
            sums.take(rows, scores)
        own_shift, (sums, picked) = sums.shift, sums.joined(picked, batch.group)
        if learn is not None:
            top = top.where((own_shift == sums.shift)[:, 0], torch.iinfo(torch.int32).max)
            dist.all_reduce(top, dist.ReduceOp.MIN, batch.group)
        log_p = (picked - sums.shift[picks.row, 0]) - sums.total.log()[picks.row, 0]
        ctx.save_for_backward(features, weight, bias, log_p, top, *sums)
        ctx.batch, ctx.picks, ctx.learn = batch, picks, learn
        return picks.by_rank(batch).own(log_p).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, own: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, log_p, top, shift, total = ctx.saved_tensors
        batch, picks = ctx.batch, ctx.picks
        grad_output = picks.by_rank(batch).gather(own)
        pull = torch.zeros_like(total).index_add_(0, picks.row, grad_output[:, None])
        inputs = zip((features, weight, bias), ctx.needs_input_grad, strict=False)
        gradients = [total.new_zeros(x.shape) if want else None for x, want in inputs]
        for rows, scores in _scores(features, weight, bias):
            items, places, here = picks.within(rows, len(weight))
            grad_logits = scores.sub_(shift[rows]).exp_().mul_(-pull[rows] / total[rows])
            grad_logits.index_put_(places, grad_output[items].where(here, 0), accumulate=True)
            grad_logits = grad_logits.to(weight.dtype)
            chunks.pull_back(grad_logits, rows, features, weight, gradients, fusion.products(weight))

        in_features, *in_head = gradients
        if in_features is not None:
            dist.all_reduce(in_features, group=batch.group)
            in_features = batch.own(in_features)
        if ctx.learn is not None and not only_probes():
            ctx.learn(log_p, top, 1 / total[:, 0])
            ctx.learn = None
        in_head = [None if x is None else x.div_(len(batch.counts)) for x in in_head]
        return in_features, *in_head, None, None, None


def top_k(
    own: Tensor, weight: Tensor, bias: Tensor | None, first: int, k: int, group: "dist.ProcessGroup"
) -> tuple[Tensor, Tensor]:
    """The k largest probabilities of each of this rank's rows, and their classes."""
    batch, spare = Batch.of(own, group), max(k - len(weight), 0)
    features = batch.gather(own)
    sums = Sums.empty(features)
    values = sums.total.new_empty(len(features), k - spare)
    classes = torch.empty_like(values, dtype=torch.int64)
    for rows, scores in _scores(features, weight, bias):
        values[rows], classes[rows] = chunks.top_k(scores, k - spare)
        sums.take(rows, scores)
    sums, _ = sums.joined(values.new_empty(0), group)
    local = (
        F.pad((values - sums.shift).exp() / sums.total, (0, spare), value=-1),
        F.pad(classes + first, (0, spare)),
    )
    ranks = Batch([1] * group.size(), group)
    chances, classes = (batch.own(ranks.gather(part[None]).transpose(0, 1)).flatten(1) for part in local)
    best = chances.topk(k, 1)
    return best.values, classes.gather(1, best.indices)
