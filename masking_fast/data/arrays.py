"""Arrays in `.npy` and safetensors files. Nothing is unpickled.

They are mapped read-only: Linux refuses a writable map, which is all that torch has, larger than memory.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from masking_fast._base.errors import InputError

SUFFIXES = (".npy", ".safetensors")
PADDING = -100  # the `ignore_index` of PyTorch and Hugging Face
_BFLOAT16 = np.dtype([("bfloat16", "<u2")])  # which numpy lacks
_KINDS = {"F": "f", "I": "i", "U": "u"}


def open_array(file: Path, names: Sequence[str]) -> np.ndarray:
    """Of a safetensors file, its only tensor or the one with one of these names."""
    if not file.is_file():
        raise InputError(f"the file {file} does not exist")
    try:
        if file.suffix.lower() == ".safetensors":
            return _tensor(file, names)
        return np.lib.format.open_memmap(file, "r")
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:  # numpy parses a header
        raise InputError(
            f"{file} is not a plain array of numbers, as numpy.save or safetensors writes it: {error}"
        ) from error


def _tensor(file: Path, names: Sequence[str]) -> np.ndarray:
    """The library checks the file, and would copy a tensor out of it. Its header says where that lies."""
    from safetensors import SafetensorError, safe_open  # of the extra `train`

    try:
        with safe_open(file, "numpy") as tensors:
            held = list(tensors.keys())
    except SafetensorError as error:
        raise ValueError(error) from error
    found = [name for name in held if name.lower() in names or len(held) == 1]
    if len(found) != 1:
        raise InputError(f"{file} must hold one tensor named {' or '.join(names)}, and has {', '.join(held)}")
    with file.open("rb") as stream:
        entry = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[found[0]]
        start, (kind, *bits) = stream.tell() + entry["data_offsets"][0], entry["dtype"]
    if entry["dtype"] != "BF16" and not (kind in _KINDS and "".join(bits).isdecimal()):
        raise InputError(
            f"{file} holds {found[0]} as {entry['dtype']}: save it as floats of 16 bits or more, or integers"
        )
    dtype: Any = _BFLOAT16 if entry["dtype"] == "BF16" else f"<{_KINDS[kind]}{int(''.join(bits)) // 8}"
    return np.memmap(file, dtype, "r", start, tuple(entry["shape"]))


def as_array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu().double() if values.is_floating_point() else values.cpu()
    try:
        return np.asarray(values)
    except Exception as error:  # Each library refuses with a type of its own.
        raise InputError(
            f"cannot read {name}: pass one tensor, NumPy array or list of numbers, joining any batches "
            f"with torch.cat ({error})"
        ) from error


def class_numbers(
    name: str, labels: Any, rows: int, classes: int | None = None, padded: bool = False
) -> Tensor:
    """With `padded`, a label may be `PADDING`."""
    array = as_array(name, labels)
    if array.ndim == 1 and len(array) != rows:
        raise InputError(f"{name} has {len(array):,} labels for {rows:,} rows")
    if array.shape not in ((rows,), (rows, 1)) or array.dtype.kind not in "iuf":
        raise InputError(
            f"{name} must have a class number for each of {rows:,} rows, "
            f"not {array.dtype} of shape {list(array.shape)}"
        )
    array = array.ravel()
    valid = (array >= 0) & (array < float(classes or 2**53)) & (array == np.floor(array))
    if len(odd := np.flatnonzero(~(valid | (padded and array == PADDING)))):
        below = f" below {classes:,}" if classes else ""
        raise InputError(f"{name} has {array[odd[0]]} in row {odd[0]}, which is no class number{below}")
    return torch.from_numpy(array.astype(np.int64))


class FloatTable:
    """A mapped `[N, D]` table of floats, whose rows come out as float32. A `nested` one has more axes."""

    def __init__(self, table: np.ndarray, file: Path, nested: bool = False) -> None:
        shaped = table.size and (table.ndim == 2 or (nested and table.ndim > 2))
        if not shaped or (table.dtype.kind != "f" and table.dtype != _BFLOAT16):
            raise InputError(
                f"{file} must hold a table of floats, not {table.dtype} of shape {list(table.shape)}"
            )
        self.stored, self.shape = np.asarray(table), table.shape

    def __getitem__(self, rows: Any) -> np.ndarray:
        stored = self.stored[rows]
        if stored.dtype == _BFLOAT16:
            return (stored["bfloat16"].astype(np.uint32) << 16).view(np.float32)
        with np.errstate(over="ignore"):  # What overflows is named later, as not finite.
            return stored.astype(np.float32, order="C")
