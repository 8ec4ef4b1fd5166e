"""What a model of known quality would say of samples with known label noise."""

import torch
import torch.nn.functional as F

from masking_fast.data.noise import corrupt


def simulate(noise, count=6000, margin=3.0, shares=None):
    """The calibrated chances of the true classes and of the given labels, the given labels, and the true."""
    generator, classes = torch.Generator().manual_seed(0), noise.support.num_classes
    true = torch.randint(classes, (count,), generator=generator)
    if shares is not None:
        true = torch.multinomial(shares, count, replacement=True, generator=generator)
    evidence = margin * F.one_hot(true, classes) + torch.randn(count, classes, generator=generator)
    of_true = (margin * evidence + (0 if shares is None else shares.log())).softmax(1)
    return of_true, of_true @ noise.to_dense(), corrupt(true, noise, 0), true
