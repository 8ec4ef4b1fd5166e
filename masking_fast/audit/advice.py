"""Which flips to allow: those that the data insists on, and not those that never happen."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from masking_fast.audit.flips import Counts
from masking_fast.data.arrays import class_numbers
from masking_fast.mask import Classes, Mask
from masking_fast.sparse.rates import RARE, common_flips, interval


@dataclass(frozen=True)
class Advice:
    """Which flips to add to a mask, and which to drop. Each tensor has an item for each cell of `cells`.

    Attributes:
        cells: the mask that was given, with the flips to add.
        rate, low, high: how often the flip happens, with Wilson's 95% interval.
        samples: how many samples of the true class that rate rests on.
        add: the rate is at least 6%, surely above 3%, and rests on about three flips or more. From a model's
            outputs, it must also be near half the rate of its class's commonest flip, or above.
        drop: the rate is surely below 3%, which takes at least 130 samples.
    """

    cells: Mask
    rate: Tensor
    low: Tensor
    high: Tensor
    samples: Tensor
    add: Tensor
    drop: Tensor

    @property
    def mask(self) -> Mask:
        """The mask with the advice taken. If no mask was given, this is the proposal."""
        return Mask.from_pairs(
            self.cells.indices().T[~self.drop], self.cells.classes or self.cells.num_classes
        )

    @classmethod
    def of(cls, counts: Counts, mask: Mask, by_a_model: bool = False) -> "Advice":
        common = common_flips(counts.true, counts.given, counts.rate, counts.samples, by_a_model)
        cells = mask | counts.where(common, mask.num_classes)
        true, given = cells.indices()
        rate, samples = counts.rate_on(cells), counts.samples[true]
        low, high = interval(rate, samples)
        new = ~torch.isin(cells.layout().keys(), mask.layout().keys(), assume_unique=True)
        return cls(cells, rate, low, high, samples, new, (high < RARE) & (true != given))


def advise_from_trusted(true: Any, given: Any, mask: Mask | Classes) -> Advice:
    """`Advice` from samples whose true class is known. Give a mask, or the classes to have one proposed."""
    mask = mask if isinstance(mask, Mask) else Mask.identity(mask)
    true, given = (
        class_numbers(name, x, len(true), mask.num_classes) for name, x in (("true", true), ("given", given))
    )
    if len(true) == 0:
        raise ValueError("true has no samples")
    return Advice.of(
        Counts.of_votes(true, given, torch.ones(len(true), dtype=torch.float64), mask.num_classes), mask
    )
