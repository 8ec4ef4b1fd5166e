"""Sums over the rows and columns of a support, for tensors with one value for each cell."""

import torch.nn.functional as F
from torch import Tensor

from masking_fast.sparse.layout import Layout, reverse_cells


class Grid:
    """Cell values are `[nnz]`, in row-major order."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.classes, self.index = layout, layout.classes, layout.cells()

    def shaped(self, values: Tensor) -> Tensor:
        """`[nnz]` values in the shape that the other methods take and give."""
        return values

    def row_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.classes).index_add_(0, self.index.row_of, values)

    def column_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.classes).index_add_(0, self.index.label_of, values)

    def row_maxima(self, values: Tensor) -> Tensor:
        """Of values that are not negative."""
        return values.new_zeros(self.classes).scatter_reduce_(0, self.index.row_of.long(), values, "amax")

    def of_row(self, per_class: Tensor) -> Tensor:
        """For each cell, the value of its true class."""
        return per_class.index_select(0, self.index.row_of)

    def of_label(self, per_class: Tensor) -> Tensor:
        return per_class.index_select(0, self.index.label_of)

    def diagonal(self, values: Tensor) -> Tensor:
        return values.view(-1).index_select(0, self.index.diagonal)

    def fill_diagonal_(self, values: Tensor, value: float) -> Tensor:
        return values.index_fill_(0, self.index.diagonal.long(), value)

    def in_label_order(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.index.cell)

    def transposed(self, values: Tensor) -> Tensor:
        """For each cell `[y, j]`, the value of `[j, y]`, or 0 if that is not stored."""
        return F.pad(values, (0, 1)).index_select(0, reverse_cells(self.layout))


class FullGrid(Grid):
    """Cell values are `[C, C]`, which needs no index and is several times as fast."""

    def shaped(self, values: Tensor) -> Tensor:
        return values.view(self.classes, self.classes)

    def row_sums(self, values: Tensor) -> Tensor:
        return values.sum(1)

    def column_sums(self, values: Tensor) -> Tensor:
        return values.sum(0)

    def row_maxima(self, values: Tensor) -> Tensor:
        return values.amax(1)

    def of_row(self, per_class: Tensor) -> Tensor:
        return per_class[:, None]

    def of_label(self, per_class: Tensor) -> Tensor:
        return per_class

    def fill_diagonal_(self, values: Tensor, value: float) -> Tensor:
        return values.fill_diagonal_(value)

    def in_label_order(self, values: Tensor) -> Tensor:
        return values.T.flatten()

    def transposed(self, values: Tensor) -> Tensor:
        return values.T


def grid_of(layout: Layout) -> Grid:
    return FullGrid(layout) if layout.nnz == layout.classes**2 else Grid(layout)
