"""The same maths in plain PyTorch, as fast as we can write it. Each forward mirrors one in `ours`.

The peers get every fair advantage: index tables built beforehand, θ already in a padded layout whose
long axis is last, and, in eager mode, 16-bit intermediates that the kernels keep in float32.
"""

import math

import torch
import torch.nn.functional as F

from benchmarks.inputs import ALPHA, BETA, LEAK, SMOOTHING, STRUCTURE_WEIGHT

# Labels with more sources than this would blow the padded table up to C×C, so they go through a matmul.
WIDE = 64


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


def structure_term(s, tables):
    return (
        STRUCTURE_WEIGHT
        / tables.classes
        * (F.softplus((ALPHA - s) / BETA) * tables.real).sum((-2, -1)).mean()
    )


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


def loss(logits, target, theta, tables):
    s, sources = theta.softmax(-2), tables.sources[target].movedim(-1, 1)
    flips = (pick(s, tables.source_cells[target]) * tables.source_real[target]).movedim(-1, 1)
    if torch.compiler.is_compiling() and not len(tables.wide_cells):
        # Fused, this form writes nothing of size B×C in the forward pass.
        p = (logits.gather(1, sources).float() - logits.float().logsumexp(1, keepdim=True)).exp()
    else:
        # In eager mode the softmax is one kernel each way, where `logsumexp` is several.
        softmax = logits.softmax(1)
        p = softmax.gather(1, sources).float()
    probability = (p * flips).sum(1)
    if len(tables.wide_cells):
        wide = F.linear(softmax, (pick(s, tables.wide_cells) * tables.wide_real).to(logits.dtype))
        probability = (
            probability + wide.gather(1, tables.wide_slot[target, None])[:, 0] * tables.is_wide[target]
        )
    return structure_term(s, tables) - with_leak(probability, tables).mean()


def log_probabilities(logits, s, tables):
    softmax, flips = logits.softmax(1), pick(s, tables.source_cells) * tables.source_real
    terms = (
        softmax.gather(1, sources.expand_as(softmax)) * flip
        for sources, flip in zip(tables.sources.T.contiguous(), flips.T.contiguous(), strict=True)
    )
    return with_leak(sum(terms, start=next(terms)), tables)


def smoothed_loss(logits, target, theta, tables):
    s = theta.softmax(-2)
    log_p = log_probabilities(logits, s, tables)
    return structure_term(s, tables) + (1 - SMOOTHING) * F.nll_loss(log_p, target) - SMOOTHING * log_p.mean()


def soft_loss(logits, target, theta, tables):
    s = theta.softmax(-2)
    return structure_term(s, tables) - (target * log_probabilities(logits, s, tables)).sum() / len(logits)


def tempered_sigmoid(s):
    return ((s - ALPHA) / BETA).sigmoid()


def dense_loss(logits, target, theta, tables):
    """`softmax(z) @ T`, with T learned as θ is."""
    s = theta.softmax(-2)
    cells = tables.unpad(s).to(logits.dtype)
    dense = cells.new_zeros(tables.classes, tables.classes).index_put_((tables.true, tables.given), cells)
    probability = (logits.softmax(1) @ dense).gather(1, target[:, None]).float()
    return structure_term(s, tables) - with_leak(probability, tables).mean()


FORWARDS = {
    "loss": loss,
    "smoothing": smoothed_loss,
    "soft": soft_loss,
    "sliced": loss,
    "pixels": loss,
    "per-sample": loss,
    "product": lambda logits, target, theta, tables: log_probabilities(logits, theta.softmax(-2), tables),
    "structure": lambda logits, target, theta, tables: tempered_sigmoid(theta.softmax(-2)),
    "sigmoid": lambda logits, target, theta, tables: tempered_sigmoid(logits),
}
