"""The library's ops. Each forward takes the logits, the target, θ and the mask."""

from functools import partial

import torch

import masking_fast as mf
from benchmarks.cases import LOSSES
from benchmarks.inputs import ALPHA, BETA, LEAK, SMOOTHING, STRUCTURE_WEIGHT

AGE = 3000  # the learning passes that a loss module has made before it is timed
WITH_STRUCTURE = {"leak": LEAK, "alpha": ALPHA, "beta": BETA, "structure_weight": STRUCTURE_WEIGHT}
_loss = partial(mf.masking_loss, leak=LEAK, structure_weight=0.0)


def aged(criterion, device):
    """A loss refreshes its transition ever more rarely. After this, it does so at a training run's rate."""
    smoothing, criterion.label_smoothing = criterion.label_smoothing, 0.0
    logits = torch.randn(2, criterion.mask.num_classes, device=device, requires_grad=True)
    for target in logits.detach().argmax(1).expand(AGE, -1):
        criterion(logits, target).sum().backward()
    criterion.label_smoothing = smoothing
    return criterion


FORWARDS = {
    **dict.fromkeys(LOSSES, _loss),
    "smoothing": partial(_loss, label_smoothing=SMOOTHING),
    **dict.fromkeys(["theta", "per-sample"], partial(mf.masking_loss, **WITH_STRUCTURE)),
    "product": lambda logits, target, theta, mask: mf.transition_product(logits, theta, mask, leak=LEAK),
    "structure": lambda logits, target, theta, mask: mf.transition_structure(theta, mask, ALPHA, BETA),
    "sigmoid": lambda logits, target, theta, mask: mf.tempered_sigmoid(logits, ALPHA, BETA),
}
