"""Which flips are common, from rates that were counted on a limited number of samples."""

import torch
from torch import Tensor

COMMON, RARE = 0.06, 0.03  # A flip is common if its rate is at least the first, and surely above the second.
LEAST_SAMPLES = 2.5  # A flip seen less often would be little but its own sample's excuse.
# Of a class's commonest flip. A model that confuses two classes lends each a little of the other's.
ECHO = 0.5
DEVIATIONS = 2.0


def common_flips(true: Tensor, given: Tensor, rate: Tensor, samples: Tensor, by_a_model: bool) -> Tensor:
    """For each cell `[true, given]`, whether it is common. `samples` is `[C]`: what each row rests on."""
    seen = samples[true]
    low, high = interval(rate, seen)
    common = (rate >= COMMON) & (rate * seen >= LEAST_SAMPLES) & (low > RARE)
    if by_a_model:
        commonest = torch.zeros_like(samples).scatter_reduce(0, true, rate * (true != given), "amax")
        common &= high >= ECHO * commonest[true]
    return common


def interval(rate: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Wilson's, which holds at a rate of 0 and for a class with no sample."""
    square = DEVIATIONS**2
    reach = DEVIATIONS * (samples * rate * (1 - rate) + square / 4).sqrt()
    low, high = ((samples * rate + square / 2 + side * reach) / (samples + square) for side in (-1, 1))
    return low.clamp(min=0), high.clamp(max=1)
