"""Saved features and their labels, as `.npy` or safetensors files. They are mapped, and never read whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from masking_fast.data.errors import InputError

SUFFIXES = (".npy", ".safetensors")
_SCAN = 2**22  # numbers at a time


@dataclass(frozen=True, eq=False)
class Features(Sequence[np.ndarray]):
    """Some rows of a mapped `[N, D]` table. They stand where a split has its images."""

    file: Path
    table: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return self.table[self.rows[row]].float().numpy()

    @property
    def width(self) -> int:
        return self.table.shape[1]

    def select(self, rows: Tensor) -> "Features":
        return Features(self.file, self.table, self.rows[rows])

    def batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return (self.table[self.rows[rows]].float() for rows in batches)

    def require_finite(self) -> None:
        for rows in self.rows.split(max(_SCAN // self.width, 1)):
            if len(odd := rows[~self.table[rows].float().isfinite().all(1)]):
                raise InputError(f"{self.file} has a value that is not finite in row {int(odd[0])}")


def read_features(file: Path, beside: dict[str, Path]) -> tuple[Features, Tensor]:
    """`NAME.npy` with `NAME_labels.npy`, or `NAME.safetensors` with the tensors `features` and `labels`."""
    if file.suffix.lower() == ".npy":
        label_file = beside.get(name := f"{file.stem.lower()}_labels.npy")
        if label_file is None:
            raise InputError(f"{file} needs its labels beside it, in {name}")
        table, labels = _array(file), _array(label_file)
    else:
        label_file, tensors = file, _tensors(file)
        table, labels = tensors["features"], tensors["labels"]
    if table.dim() != 2 or not table.numel() or not table.is_floating_point():
        raise InputError(f"{file} must hold floats of shape [N, D], not {table.dtype} of {list(table.shape)}")
    if labels.shape not in ((len(table),), (len(table), 1)):
        raise InputError(
            f"{label_file} must hold one label for each of {len(table):,} rows, not {list(labels.shape)}"
        )
    labels = labels.flatten()
    if len(odd := ((labels.long() != labels.double()) | (labels.long() < 0)).nonzero()):
        row = int(odd[0])
        raise InputError(
            f"{label_file} has the label {labels[row].item()} in row {row}, which is no class number"
        )
    return Features(file, table, torch.arange(len(table))), labels.to(torch.int64, copy=True)


def _array(file: Path) -> Tensor:
    try:
        return torch.from_numpy(np.lib.format.open_memmap(file, "c"))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is not a plain array of numbers, as numpy.save writes it: {error}"
        ) from error


def _tensors(file: Path) -> dict[str, Tensor]:
    try:
        tensors = {name.lower(): tensor for name, tensor in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    if not {"features", "labels"} <= tensors.keys():
        raise InputError(f"{file} must hold tensors named features and labels, and has {', '.join(tensors)}")
    return tensors
