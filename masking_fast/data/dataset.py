"""What every layout is read into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

ImageSource = str | np.ndarray
"""The path of an image file, or uint8 pixels."""


@dataclass(frozen=True)
class Split:
    """Images and their labels, `[N]` class indices. `names` identify the samples in a run's files."""

    names: Sequence[str]
    images: Sequence[ImageSource]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Dataset:
    """Two splits over the same classes. `notes` tell the user of choices made while reading them."""

    source: str
    classes: list[str]
    train: Split
    test: Split
    notes: Sequence[str] = ()
