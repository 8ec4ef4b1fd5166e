"""A model trained with cross-entropy predicts the given label: q = p @ T. This finds p, the true class's."""

from collections.abc import Callable

import torch
from torch import Tensor

from masking_fast._base import chunks
from masking_fast.audit.flips import lookup
from masking_fast.audit.shortlist import Shortlist
from masking_fast.backends.rule import TINY
from masking_fast.transition import Transition

STEPS = 8
_DENSE_UP_TO = 2**25  # cells
_SAMPLES = 2048  # at a time, in cache


def emission(transition: Transition) -> Callable[[Tensor, Tensor], Tensor]:
    """P(given | true) as a function of two tensors of class numbers."""
    classes = transition.support.num_classes
    if classes**2 <= _DENSE_UP_TO:
        dense = transition.to_dense()
        return lambda true, given: dense.take(true * classes + given)
    keys, values = transition.support.layout().keys(), (1 - transition.leak) * transition.values
    return lambda true, given: lookup(keys, values, true * classes + given) + transition.leak / classes


def undo(outputs: Shortlist, transition: Transition) -> Shortlist:
    """A few steps of Richardson and Lucy's iteration on each shortlist, from p = q.

    Unlike an inverse it keeps p positive, and stopping early keeps it from magnifying the model's errors.
    """
    emits, beliefs = emission(transition), outputs.probabilities.clone()
    for samples in chunks.split(beliefs.shape[1], _SAMPLES):
        classes, p, q = outputs.classes[:, samples], beliefs[:, samples], outputs.probabilities[:, samples]
        flips = emits(classes[:, None], classes[None])  # [true, given, sample]
        unlisted = (1 - flips.sum(1)).clamp_(min=0)
        listed, terms = q.sum(0), torch.empty_like(flips)
        for _ in range(STEPS):
            ratio = q / torch.mul(p[:, None], flips, out=terms).sum(0)
            p *= (torch.mul(flips, ratio, out=terms).sum(1) + unlisted) ** 2  # squared, for half the steps
            p.mul_(listed / p.sum(0)).clamp_(min=TINY)
    return outputs._replace(probabilities=beliefs)
