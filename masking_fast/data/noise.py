"""The paper's three label noises, and drawing labels from a transition. Nothing here is C×C."""

import numpy as np
import torch
from torch import Tensor

from masking_fast._base.errors import require_known
from masking_fast.data.structures import named_mask
from masking_fast.transition import Transition

# The probability of each single flip: where a class has one possible flip, and where it has more.
# The rest of the row stays on the diagonal. A noise's flips are those of the mask of the same name.
FLIP_RATES = {"tridiagonal": (0.4, 0.3), "column": (0.4, 0.3), "block": (0.15, 0.15)}


def named_noise(name: str, classes: list[str]) -> Transition:
    """The true transition of the noise `name`."""
    require_known("noise", name, FLIP_RATES)
    support = named_mask(name, classes)
    true, given = support.indices()
    flips = torch.bincount(true)[true] - 1
    rate = torch.where(flips == 1, *FLIP_RATES[name])
    return Transition(support, torch.where(true == given, 1 - flips * rate, rate))


def corrupt(labels: Tensor, noise: Transition, seed: int) -> Tensor:
    """Draw a given label for each true one from its row of `noise.values`, by inverting their running sum."""
    true, given = noise.support.indices()
    widths = torch.bincount(true)
    last = widths.cumsum(0) - 1
    first = last - widths + 1
    values = noise.values.double()
    ends = values.cumsum(0)
    # The spawn key keeps these draws apart from the shuffles of the same seed.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))
    points = (ends - values)[first[labels]] + torch.from_numpy(rng.random(len(labels)))
    cells = torch.searchsorted(ends, points, right=True)
    return given[cells.clamp(first[labels], last[labels])].long()  # Rounding must not leave the row.
