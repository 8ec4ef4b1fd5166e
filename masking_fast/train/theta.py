"""What the methods that hold transition logits θ have in common."""

import torch
from torch import Tensor

from masking_fast.backends.reference import log_transition
from masking_fast.mask import Mask
from masking_fast.ops.estimator import MOST_FULL_CLASSES
from masking_fast.transition import Transition

SAMPLED_PER_ROW = 8
LEAK = 0.02


def widen(mask: Mask) -> tuple[Mask, float]:
    """A support on which data can overrule `mask`, and the leak that stands for the cells that it lacks.

    It is full, as in the paper, up to 100 classes. Past that it is the mask and a fixed sample of others.
    """
    count = mask.num_classes
    if count <= MOST_FULL_CLASSES:
        return Mask.full(mask.classes or count), 0.0
    true = torch.arange(count).repeat(SAMPLED_PER_ROW)
    given = torch.randint(count, true.shape, generator=torch.Generator().manual_seed(0))
    return mask | Mask.from_pairs(torch.stack([true, given], 1), count), LEAK


def transition_of(theta: Tensor, support: Mask, leak: float = 0.0) -> Transition:
    """The transition of `[nnz]` logits, or the mean of those of `[draws, nnz]`."""
    values = log_transition(theta.detach().cpu(), support.layout()).exp()
    return Transition(support, values.reshape(-1, support.nnz).mean(0), leak)
