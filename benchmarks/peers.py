"""The same maths in plain PyTorch, as fast as we can write it. Each forward mirrors one in `ours`.

The peers get every fair advantage: index tables built beforehand, θ already in a padded layout whose
long axis is last, and, in eager mode, 16-bit intermediates that the kernels keep in float32. Where θ is a
constant, its transition is worked out beforehand too, and they do none of `MaskingLoss`'s learning.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.inputs import ALPHA, BETA, LEAK, SMOOTHING, STRUCTURE_WEIGHT

# Labels with more sources than this would blow the padded table up to C×C, so they get whole columns.
WIDE = 64
FEW_WIDE = 8  # Up to this many, a matmul with all of them beats a gather of each row's own.


def rank_within(keys):
    """For each key, how many equal ones come before it."""
    order, counts = keys.argsort(stable=True), keys.bincount()
    return (torch.arange(len(keys)) - (counts.cumsum(0) - counts)[keys[order]])[order.argsort()]


class Tables:
    """A mask as padded tables. θ is `[width, C]`, with each true class's cells down one column."""

    def __init__(self, mask, device):
        self.classes = classes = mask.num_classes
        self.true, self.given = true, given = mask.indices()
        slot = rank_within(true)
        self.cell = slot * classes + true
        self.width = int(slot.max()) + 1
        self.real = self.pad(torch.ones(mask.nnz), 0.0)

        # For each narrow label, its sources and their cells: `[C, k]`.
        is_wide = given.bincount() > WIDE
        narrow = ~is_wide[given]
        at = given[narrow], rank_within(given)[narrow]
        blank = torch.zeros(classes, len(at[1].bincount(minlength=1)), dtype=torch.int64)
        self.sources = blank.index_put(at, true[narrow])
        self.source_cells = blank.index_put(at, self.cell[narrow])
        self.source_real = blank.float().index_put(at, torch.tensor(1.0))

        # For each wide label, the cell of every class: `[wide labels, C]`.
        self.is_wide, self.wide_slot = is_wide, (is_wide.cumsum(0) - 1).clamp(min=0)
        self.wide_labels = is_wide.nonzero()[:, 0]
        at = self.wide_slot[given[~narrow]], true[~narrow]
        blank = torch.zeros(int(is_wide.sum()), classes, dtype=torch.int64)
        self.wide_cells = blank.index_put(at, self.cell[~narrow])
        self.wide_real = blank.float().index_put(at, torch.tensor(1.0))
        vars(self).update({name: x.to(device) for name, x in vars(self).items() if torch.is_tensor(x)})

    def pad(self, cells, fill=-math.inf):
        padded = cells.new_full((*cells.shape[:-1], self.width * self.classes), fill)
        return padded.index_copy(-1, self.cell, cells).unflatten(-1, (self.width, self.classes))

    def unpad(self, padded):
        return padded.flatten(-2)[..., self.cell]


class Fixed(NamedTuple):
    """A transition, as `[C, k]` for the narrow labels and `[wide labels, C]` for the others."""

    flips: torch.Tensor
    wide: torch.Tensor

    @classmethod
    def of(cls, s, tables):
        return cls(
            pick(s, tables.source_cells) * tables.source_real, pick(s, tables.wide_cells) * tables.wide_real
        )

    @classmethod
    def dense(cls, s, tables):
        """For `dense_loss`: every label is wide."""
        empty = s.new_zeros(tables.classes, tables.classes)
        return cls(None, empty.index_put_((tables.given, tables.true), tables.unpad(s)))


def structure_term(s, tables):
    cost = F.softplus((ALPHA - s) / BETA) * tables.real
    return STRUCTURE_WEIGHT / tables.classes * cost.sum((-2, -1)).mean()


def with_leak(probability, tables):
    """ln P. The leak bounds P below, so the short sums over sources need no log space."""
    return ((1 - LEAK) * probability + LEAK / tables.classes).log()


def pick(s, cells):
    """The `[B, k]` cells of a shared or per-sample `s`."""
    return (
        s.flatten(-2).gather(1, cells)
        if s.ndim == 3
        else s.flatten().gather(0, cells.flatten()).view_as(cells)
    )


def likelihood(logits, target, flips, wide, tables):
    """The mean of -ln P, where `flips` is `[B, k]`: the cells of each label's narrow sources."""
    sources, flips = tables.sources[target].movedim(-1, 1), flips.movedim(-1, 1)
    if torch.compiler.is_compiling() and not len(wide):
        # Fused, this form writes nothing of size B×C in the forward pass.
        p = (logits.gather(1, sources).float() - logits.float().logsumexp(1, keepdim=True)).exp()
        return -with_leak((p * flips).sum(1), tables).mean()
    # In eager mode the softmax is one kernel each way, where `logsumexp` is several.
    softmax, slot = logits.softmax(1), tables.wide_slot[target]
    all_wide = len(wide) == tables.classes
    probability = 0 if all_wide else (softmax.gather(1, sources).to(flips.dtype) * flips).sum(1)
    if len(wide) > FEW_WIDE:
        emitted = (softmax * wide[slot].movedim(-1, 1)).sum(1)
    elif len(wide):
        emitted = F.linear(softmax, wide.to(logits.dtype)).gather(1, slot[:, None])[:, 0]
    if len(wide):
        probability = probability + emitted * tables.is_wide[target]
    return -with_leak(probability, tables).mean()


def loss(logits, target, fixed, tables):
    return likelihood(logits, target, fixed.flips[target], fixed.wide, tables)


def loss_with_theta(logits, target, theta, tables):
    s = theta.softmax(-2)
    flips = pick(s, tables.source_cells[target]) * tables.source_real[target]
    wide = pick(s, tables.wide_cells) * tables.wide_real if len(tables.wide_cells) else ()
    return structure_term(s, tables) + likelihood(logits, target, flips, wide, tables)


def log_probabilities(logits, fixed, tables):
    softmax = logits.softmax(1)
    if len(fixed.wide) == tables.classes:
        return with_leak(F.linear(softmax, fixed.wide.to(logits.dtype)).float(), tables)
    terms = (
        softmax.gather(1, sources.expand_as(softmax)) * flip
        for sources, flip in zip(tables.sources.T.contiguous(), fixed.flips.T.contiguous(), strict=True)
    )
    emitted = sum(terms, start=next(terms))
    if len(fixed.wide):
        emitted = emitted.index_add(
            1, tables.wide_labels, F.linear(softmax, fixed.wide.to(logits.dtype)).float()
        )
    return with_leak(emitted, tables)


def smoothed_loss(logits, target, fixed, tables):
    log_p = log_probabilities(logits, fixed, tables)
    return (1 - SMOOTHING) * F.nll_loss(log_p, target) - SMOOTHING * log_p.mean()


def soft_loss(logits, target, fixed, tables):
    return -(target * log_probabilities(logits, fixed, tables)).sum() / len(logits)


def product(logits, target, theta, tables):
    return log_probabilities(logits, Fixed.of(theta.softmax(-2), tables), tables)


def tempered_sigmoid(s):
    return ((s - ALPHA) / BETA).sigmoid()


def dense_loss(logits, target, fixed, tables):
    """`softmax(z) @ T`"""
    probability = F.linear(logits.softmax(1), fixed.wide.to(logits.dtype)).gather(1, target[:, None])
    return -with_leak(probability.float(), tables).mean()


FORWARDS = {
    **dict.fromkeys(["loss", "sliced", "pixels"], loss),
    "smoothing": smoothed_loss,
    **dict.fromkeys(["mixup", "soft"], soft_loss),
    **dict.fromkeys(["theta", "per-sample"], loss_with_theta),
    "product": product,
    "structure": lambda logits, target, theta, tables: tempered_sigmoid(theta.softmax(-2)),
    "sigmoid": lambda logits, target, theta, tables: tempered_sigmoid(logits),
}
