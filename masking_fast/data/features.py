"""Saved features and their labels. They are mapped, and never read whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from masking_fast._base.errors import InputError
from masking_fast.data.arrays import FloatTable, class_numbers, open_array

_SCAN = 2**22  # numbers at a time


@dataclass(frozen=True, eq=False)
class Features(Sequence[np.ndarray]):
    """Some rows of a mapped `[N, D]` table, read as float32. They stand where a split has its images."""

    file: Path
    table: "FloatTable | _Joined"
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Any:
        return self.table[self.rows[rows]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (row for rows in self._parts() for row in self[rows])

    @property
    def width(self) -> int:
        return self.table.shape[1]

    def select(self, rows: Tensor) -> "Features":
        return replace(self, rows=self.rows[rows.numpy()])

    def followed_by(self, other: "Features") -> "Features":
        return Features(self.file, _Joined(self, other), np.arange(len(self) + len(other)))

    def batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return (torch.from_numpy(self[rows.numpy()]) for rows in batches)

    def require_finite(self) -> None:
        for rows in self._parts():
            if len(odd := self.rows[rows][~np.isfinite(self[rows]).all(1)]):
                raise InputError(f"{self.file} has a value that is not finite in row {odd[0]}")

    def _parts(self) -> Iterator[slice]:
        step = max(_SCAN // self.width, 1)
        return (slice(top, top + step) for top in range(0, len(self), step))


class _Joined:
    """Two tables as one."""

    def __init__(self, first: Features, second: Features) -> None:
        self.first, self.second, self.shape = first, second, (len(first) + len(second), first.width)

    def __getitem__(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        found, later = np.empty((*rows.shape, self.shape[1]), np.float32), rows >= len(self.first)
        found[~later], found[later] = self.first[rows[~later]], self.second[rows[later] - len(self.first)]
        return found


def read_features(file: Path, beside: dict[str, Path]) -> tuple[Features, Tensor]:
    """`NAME.npy` with `NAME_labels.npy`, or `NAME.safetensors` with the tensors `features` and `labels`."""
    label_file, name = file, f"{file.stem.lower()}_labels.npy"
    if file.suffix.lower() == ".npy":
        if name not in beside:
            raise InputError(f"{file} needs its labels beside it, in {name}")
        label_file = beside[name]
    table = FloatTable(open_array(file, ["features"]), file)
    labels = class_numbers(str(label_file), open_array(label_file, ["labels"]), table.shape[0])
    return Features(file, table, np.arange(len(labels))), labels
