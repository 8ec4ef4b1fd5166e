"""Saved features and their labels, as `.npy` or safetensors files.

They are mapped read-only: Linux refuses a writable map, which is all that torch has, larger than memory.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from masking_fast.data.errors import InputError

SUFFIXES = (".npy", ".safetensors")
_BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # which numpy lacks
_FLOATS: dict[str, Any] = {"F16": "<f2", "BF16": _BFLOAT16, "F32": "<f4", "F64": "<f8"}
_SCAN = 2**22  # numbers at a time


@dataclass(frozen=True, eq=False)
class Features(Sequence[np.ndarray]):
    """Some rows of a mapped `[N, D]` table, read as float32. They stand where a split has its images."""

    file: Path
    table: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Any:
        stored = np.asarray(self.table)[self.rows[rows]]
        if stored.dtype == _BFLOAT16:
            return (stored["bfloat16"].astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, order="C")

    @property
    def width(self) -> int:
        return self.table.shape[1]

    def select(self, rows: Tensor) -> "Features":
        return replace(self, rows=self.rows[rows.numpy()])

    def batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return (torch.from_numpy(self[rows.numpy()]) for rows in batches)

    def require_finite(self) -> None:
        step = max(_SCAN // self.width, 1)
        for rows in (slice(top, top + step) for top in range(0, len(self), step)):
            if len(odd := self.rows[rows][~np.isfinite(self[rows]).all(1)]):
                raise InputError(f"{self.file} has a value that is not finite in row {odd[0]}")


def read_features(file: Path, beside: dict[str, Path]) -> tuple[Features, Tensor]:
    """`NAME.npy` with `NAME_labels.npy`, or `NAME.safetensors` with the tensors `features` and `labels`."""
    if file.suffix.lower() == ".npy":
        label_file = beside.get(name := f"{file.stem.lower()}_labels.npy")
        if label_file is None:
            raise InputError(f"{file} needs its labels beside it, in {name}")
        table, labels = _array(file), _array(label_file)
    else:
        label_file, (table, labels) = file, _tensors(file)
    if table.ndim != 2 or not table.size or (table.dtype.kind != "f" and table.dtype != _BFLOAT16):
        raise InputError(f"{file} must hold floats of shape [N, D], not {table.dtype} of {list(table.shape)}")
    if labels.shape not in ((len(table),), (len(table), 1)) or labels.dtype.kind not in "iuf":
        raise InputError(
            f"{label_file} must hold a class number for each of {len(table):,} rows, "
            f"not {labels.dtype} of {list(labels.shape)}"
        )
    numbers = torch.from_numpy(np.array(labels, np.float64).ravel())
    if len(odd := (~((numbers >= 0) & (numbers < 2**53) & (numbers == numbers.floor()))).nonzero()):
        row = int(odd[0])
        raise InputError(
            f"{label_file} has the label {labels.flat[row]} in row {row}, which is no class number"
        )
    return Features(file, table, np.arange(len(table))), numbers.long()


def _array(file: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file, "r")
    except ValueError as error:
        raise InputError(
            f"{file} is not a plain array of numbers, as numpy.save writes it: {error}"
        ) from error


def _tensors(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """The library checks the file, and would copy the features out of it. Its header says where they lie."""
    try:
        with safe_open(file, "numpy") as tensors:
            names = {name.lower(): name for name in tensors.keys()}  # noqa: SIM118
            if not {"features", "labels"} <= names.keys():
                raise InputError(
                    f"{file} must hold tensors named features and labels, and has {', '.join(names)}"
                )
            labels = tensors.get_tensor(names["labels"])
    except (SafetensorError, TypeError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    with file.open("rb") as stream:
        entry = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[names["features"]]
        start = stream.tell() + entry["data_offsets"][0]
    if entry["dtype"] not in _FLOATS or 0 in entry["shape"]:
        raise InputError(f"{file} must hold floats of shape [N, D], not {entry['dtype']} of {entry['shape']}")
    return np.memmap(file, _FLOATS[entry["dtype"]], "r", start, tuple(entry["shape"])), labels
