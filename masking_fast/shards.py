"""The softmax of a head whose classes are split over ranks, at a few classes of each row.

Every rank scores every rank's rows against its own classes, a chunk at a time. Beyond the features and their
gradient, ranks exchange k + 2 numbers for each row going forward, and k going back.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from masking_fast import chunks, fusion
from masking_fast.backends.reference import widen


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
        summed = torch.cat([self.total * (self.shift - shift).exp(), parts], 1)
        dist.all_reduce(summed, group=group)
        return Sums(shift, summed[:, :1]), summed[:, 1:]


class Wanted(NamedTuple):
    batch: Batch
    columns: Tensor  # [all rows, k]: class numbers, counted from this rank's first
    live: Tensor  # [all rows]
    learn: Callable[[Tensor, Tensor], None] | None  # takes all rows' probabilities there, and their largest


def _scores(features: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """A rank with no class has none."""
    pieces = chunks.logits(features, weight, bias, products=fusion.products(weight)) if len(weight) else ()
    return ((rows, widen(logits)) for rows, logits in pieces)


class LogSoftmaxAt(torch.autograd.Function):
    """For this rank's rows. As under DDP, the head's gradient is the mean of the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, weight: Tensor, bias: Tensor | None, wanted: Wanted) -> Tensor:
        features, (here, columns) = wanted.batch.gather(own), _here(wanted.columns, len(weight))
        sums = Sums.empty(features)
        picked = sums.total.new_zeros(columns.shape)
        for rows, scores in _scores(features, weight, bias):
            picked[rows] = scores.gather(1, columns[rows])
            sums.take(rows, scores)
        sums, picked = sums.joined(picked.where(here, 0), wanted.batch.group)
        log_p = (picked - sums.shift) - sums.total.log()
        ctx.save_for_backward(features, weight, bias, log_p, *sums)
        ctx.wanted = wanted
        return wanted.batch.own(log_p.where(wanted.live[:, None], 0)).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, own: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight, bias, log_p, shift, total), wanted = ctx.saved_tensors, ctx.wanted
        batch, (here, columns) = wanted.batch, _here(wanted.columns, len(weight))
        upstream = batch.gather(own)
        scale, direct = -upstream.sum(1, keepdim=True) / total, upstream.where(here, 0)
        inputs = zip((features, weight, bias), ctx.needs_input_grad, strict=False)
        gradients = [total.new_zeros(x.shape) if want else None for x, want in inputs]
        for rows, scores in _scores(features, weight, bias):
            slopes = (
                scores.sub_(shift[rows]).exp_().mul_(scale[rows]).scatter_add_(1, columns[rows], direct[rows])
            )
            slopes.masked_fill_(~wanted.live[rows, None], 0)
            chunks.pull_back(
                slopes.to(weight.dtype), rows, features, weight, gradients, fusion.products(weight)
            )

        in_features, *in_head = gradients
        if in_features is not None:
            dist.all_reduce(in_features, group=batch.group)
            in_features = batch.own(in_features)
        if wanted.learn is not None:
            wanted.learn(log_p.exp(), 1 / total)
            ctx.wanted = wanted._replace(learn=None)
        return in_features, *(None if x is None else x.div_(len(batch.counts)) for x in in_head), None


def _here(columns: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Which columns are this rank's, and all of them as safe indices."""
    here = (columns >= 0) & (columns < classes)
    return here, columns.where(here, 0)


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
    sums, _ = sums.joined(values[:, :0], group)
    local = (
        F.pad((values - sums.shift).exp() / sums.total, (0, spare), value=-1),
        F.pad(classes + first, (0, spare)),
    )
    ranks = Batch([1] * group.size(), group)
    chances, classes = (batch.own(ranks.gather(part[None]).transpose(0, 1)).flatten(1) for part in local)
    best = chances.topk(k, 1)
    return best.values, classes.gather(1, best.indices)
