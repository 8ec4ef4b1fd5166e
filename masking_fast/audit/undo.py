"""A model trained with cross-entropy predicts the given label: q = p @ T. This finds p, the true class's."""

from collections.abc import Callable

import torch
from torch import Tensor

from masking_fast.audit.flips import lookup
from masking_fast.audit.shortlist import Shortlist
from masking_fast.backends.rule import TINY
from masking_fast.transition import Transition

STEPS = 8
_DENSE_UP_TO = 2**25  # cells
_CELLS = 2**18  # at a time, in cache
FAINT, LEAST_LENGTH = 0.01, 4  # A class below this share of a sample's top probability is not iterated on.


def emission(transition: Transition) -> Callable[[Tensor, Tensor], Tensor]:
    """P(given | true) as a function of two tensors of class numbers."""
    classes = transition.support.num_classes
    if classes**2 <= _DENSE_UP_TO:
        dense = transition.to_dense().flatten()

        def emits(true: Tensor, given: Tensor) -> Tensor:
            cells = true.int() * classes + given.int()
            return dense.index_select(0, cells.flatten()).view(cells.shape)

        return emits
    keys, values = transition.support.layout().keys(), (1 - transition.leak) * transition.values
    return lambda true, given: lookup(keys, values, true * classes + given) + transition.leak / classes


def undo(outputs: Shortlist, transition: Transition) -> Shortlist:
    """A few steps of Richardson and Lucy's iteration on each shortlist, from p = q.

    Unlike an inverse it keeps p positive, and stopping early keeps it from magnifying the model's errors.
    """
    emits, (classes, chances) = emission(transition), outputs
    lengths = (1 + (chances[1:] >= FAINT * chances.amax(0)).sum(0)).clamp(LEAST_LENGTH, len(chances))
    beliefs = torch.empty_like(chances)
    for length in lengths.bincount().nonzero()[:, 0].tolist():
        for samples in (lengths == length).nonzero()[:, 0].split(_CELLS // length**2):
            listed, q = classes[:length].index_select(1, samples), chances.index_select(1, samples)
            p = _iterate(q[:length], emits(listed[:, None], listed[None]))
            # The faint classes shrink as the last one has, so that no score jumps at the cut.
            faint = (q[length:] * (p[-1] / q[length - 1]).clamp(max=1)).clamp_(min=TINY)
            beliefs.index_copy_(1, samples, torch.cat([p * (q.sum(0) - faint.sum(0)) / p.sum(0), faint]))
    return outputs._replace(probabilities=beliefs)


def _iterate(q: Tensor, flips: Tensor) -> Tensor:
    """`flips` is `[true, given, sample]`. The labels that are not listed count as one more."""
    q = torch.cat([q, (1 - q.sum(0, keepdim=True)).clamp_(min=TINY)])
    flips = torch.cat([flips, (1 - flips.sum(1, keepdim=True)).clamp_(min=TINY)], 1)
    p, listed, terms = q[:-1].clone(), q[:-1].sum(0), torch.empty_like(flips)
    for _ in range(STEPS):
        ratio = q / torch.mul(p[:, None], flips, out=terms).sum(0)
        ratio[-1].clamp_(max=1)  # More of them than expected come from true classes that are not listed.
        p *= torch.mul(flips, ratio, out=terms).sum(1).square_()  # squared, for half the steps
        p.mul_(listed / p.sum(0)).clamp_(min=TINY)
    return p
