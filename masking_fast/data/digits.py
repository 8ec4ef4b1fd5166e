"""scikit-learn's 1,797 handwritten digits, which install with it."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from masking_fast.data.dataset import Dataset, Split


def read_digits() -> Dataset:
    """The 8×8 digits, with a fixed fifth of each class held out. A sample's name is its row."""
    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    parts = train_test_split(np.arange(len(pixels)), test_size=0.2, stratify=digits.target, random_state=0)
    train, test = (
        Split([str(row) for row in rows], list(pixels[rows]), torch.from_numpy(digits.target[rows]).long())
        for rows in map(np.sort, parts)
    )
    return Dataset([str(name) for name in digits.target_names], train, test)
