"""The index of a sparse set of cells, packed into the one tensor that every back end reads."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from masking_fast._base import operators
from masking_fast._base.torch_private import lasting

Integers = NDArray[np.int64]


class Cells(NamedTuple):
    """The parts of a packed index, as `Layout` in csrc/problem.h describes them.

    A cell's number is its position in row-major order, and its place is its position in label order.
    """

    row_start: Tensor
    column_start: Tensor
    diagonal: Tensor
    row_of: Tensor
    place: Tensor
    cell: Tensor
    source: Tensor
    label_of: Tensor


class Layout(NamedTuple):
    packed: Tensor
    classes: int
    nnz: int
    widest_row: int
    widest_column: int

    def cells(self) -> Cells:
        return Cells(*self.packed.split([self.classes + 1] * 2 + [self.classes] + [self.nnz] * 5))

    def keys(self) -> Tensor:
        """One ascending number for each cell, comparable between layouts of the same classes."""
        cells = self.cells()
        return cells.row_of.long() * self.classes + cells.label_of


def pack(true: Integers, given: Integers, classes: int) -> Layout:
    """Indexes the cells `[true, given]` and the diagonal, in any order and with any repeats."""
    own = np.arange(classes, dtype=np.int64)
    keys = np.concatenate([true << 32 | given, own << 32 | own])
    keys.sort()
    keys = keys[np.concatenate([[True], keys[1:] != keys[:-1]])]
    row_of, label_of = (keys >> 32).astype(np.int32), keys.astype(np.int32)

    nnz = len(keys)
    keys <<= 32
    keys |= np.arange(nnz)
    keys.sort()
    cell = keys.astype(np.int32)
    place = np.empty_like(cell)
    place[cell] = np.arange(nnz, dtype=np.int32)

    sizes = [np.bincount(index, minlength=classes) for index in (row_of, label_of)]
    starts = [np.concatenate([[0], size.cumsum()]).astype(np.int32) for size in sizes]
    stays = np.flatnonzero(row_of == label_of).astype(np.int32)
    packed = np.concatenate([*starts, stays, row_of, place, cell, row_of[cell], label_of])
    with lasting():
        return Layout(torch.from_numpy(packed), classes, nnz, int(sizes[0].max()), int(sizes[1].max()))


def diagonal(classes: int, device: torch.device) -> Layout:
    """What `pack` gives for no flips, by ops that a compiler can trace."""
    steps = torch.arange(classes + 1, dtype=torch.int32, device=device)
    return Layout(torch.cat([steps] * 2 + [steps[:-1]] * 6), classes, classes, 1, 1)


def locate(inner: Layout, outer: Layout) -> tuple[Tensor, Tensor]:
    """Each cell of `inner`: its number in `outer`, and whether it is there at all."""
    wanted, keys = inner.keys(), outer.keys()
    found = torch.searchsorted(keys, wanted)  # in range, since both end with the last diagonal cell
    return found, keys[found] == wanted


_copies: WeakIdKeyDictionary = WeakIdKeyDictionary()
_allowed: WeakIdKeyDictionary = WeakIdKeyDictionary()
_reverses: WeakIdKeyDictionary = WeakIdKeyDictionary()


def reverse_cells(layout: Layout) -> Tensor:
    """For each cell `[y, j]`, the number of `[j, y]`, or nnz if that is not stored. Worked out once."""
    if layout.packed not in _reverses:
        with lasting():
            cells, keys = layout.cells(), layout.keys()
            wanted = cells.label_of.long() * layout.classes + cells.row_of
            found = torch.searchsorted(keys, wanted, out_int32=True)
            _reverses[layout.packed] = found.where(keys[found] == wanted, layout.nnz)
    return _reverses[layout.packed]


def on_device(index: Tensor, device: torch.device) -> Tensor:
    """A tensor that never changes, copied to each device once."""
    if index.device == device:
        return index
    known = _copies.setdefault(index, {})
    if device not in known:
        with lasting():
            known[device] = index.to(device)
    return known[device]


def allowed_cells(
    mask: Tensor, support: Tensor, classes: int, mask_nnz: int, nnz: int, device: torch.device
) -> Tensor:
    """For each cell of the packed `support`, whether the packed `mask` has it. Worked out once a pair."""
    known = _allowed.get(support)
    if known is None:
        known = _allowed[support] = WeakIdKeyDictionary()
    if mask not in known:
        inner = Layout(mask, classes, mask_nnz, 0, 0)
        with lasting():
            found, present = locate(inner, Layout(support, classes, nnz, 0, 0))
            if not present.all():
                true, given = divmod(int(inner.keys()[~present][0]), classes)
                raise ValueError(f"support must contain the mask, but lacks the flip {true} -> {given}")
            known[mask] = torch.zeros(nnz, dtype=torch.bool, device=support.device).index_fill_(0, found, 1)
    return on_device(known[mask], device)


# The two functions above, for compiled code, which may reuse the memory of what an operator returns.
copy_on_device = operators.define(
    "copy_on_device",
    "(Tensor index, Device device) -> Tensor",
    lambda index, device: on_device(index, device).clone(),
    lambda index, device: torch.empty_like(index, device=device),
    stateful=True,
)
copy_of_allowed_cells = operators.define(
    "allowed_cells",
    "(Tensor mask, Tensor support, SymInt classes, SymInt mask_nnz, SymInt nnz, Device device) -> Tensor",
    lambda *arguments: allowed_cells(*arguments).clone(),
    lambda mask, support, classes, mask_nnz, nnz, device: torch.empty(nnz, dtype=torch.bool, device=device),
    stateful=True,
)
