"""How often each possible flip happens."""

from typing import Any

import torch
from torch import Tensor

from masking_fast import _unpickle
from masking_fast.mask import Classes, Mask, square_matrix
from masking_fast.sparse.layout import locate

_SUM_TOLERANCE = 0.01  # lets through a matrix that was printed with two or three digits


class Transition:
    """How often each flip happens: `P(given | true) = (1 - leak) * s[true, given] + leak / C`.

    `values` holds `s` in the order of `support.indices()`. Each row of `s` must sum to 1 within 0.01.
    """

    def __init__(self, support: Mask, values: Tensor, leak: float = 0.0) -> None:
        if not isinstance(support, Mask):
            raise ValueError(
                f"support must be a Mask, got {type(support).__name__}; see Transition.from_dense"
            )
        values = torch.as_tensor(values, device="cpu").detach()
        if values.shape != (support.nnz,):
            raise ValueError(f"values must have shape [{support.nnz}], got {list(values.shape)}")
        if not 0 <= leak <= 1:
            raise ValueError(f"leak must be between 0 and 1, got {leak}")
        true, given = support.indices()
        if len(odd := (~(values.isfinite() & (values >= 0))).nonzero()):
            cell = int(odd[0])
            raise ValueError(
                f"transition must hold probabilities, but has the negative or non-finite value "
                f"{values[cell].item():g} at [{true[cell]}, {given[cell]}]"
            )
        rows, columns = (index.bincount(values.double()) for index in (true, given))
        if (rows - 1).abs().max() > _SUM_TOLERANCE:
            row = int((rows - 1).abs().argmax())
            transposed = (columns - 1).abs().max() <= _SUM_TOLERANCE
            hint = "; its columns sum to 1, so pass its transpose" if transposed else ""
            raise ValueError(
                f"transition's rows are true classes and must sum to 1, but row {row} sums to "
                f"{rows[row].item():g}{hint}"
            )
        self.support = support
        self.values = (values / rows[true]).float()
        self.leak = float(leak)

    @classmethod
    def from_dense(cls, matrix: Any) -> "Transition":
        """From a `[C, C]` matrix whose rows are true classes. Its support is the cells that are not 0."""
        dense = square_matrix("transition", matrix)
        support = Mask.from_dense(dense != 0)
        return cls(support, dense[tuple(support.indices())])

    def on(self, support: Mask) -> "Transition":
        """The same transition, stored on another support."""
        self.support.check_same_classes(support, "transition and mask")
        found, present = locate(self.support.layout(), support.layout())
        if len(outside := (~present & (self.values > 0)).nonzero()):
            cell = int(outside[0])
            true, given = self.support.indices()[:, cell].tolist()
            raise ValueError(
                f"transition has mass outside the support: {self.values[cell].item():g} at [{true}, {given}]"
                "; if that is a leak, pass the Transition itself and not its to_dense()"
            )
        values = self.values.new_zeros(support.nnz).index_copy_(0, found[present], self.values[present])
        return Transition(support, values, self.leak)

    def carried_to(self, mask: Mask | Classes) -> "Transition":
        """A start value for another mask, or for other classes, which are matched by name or else by number.

        A dropped flip's rate goes to the class's own label. A new class starts with no flips.
        """
        target = mask if isinstance(mask, Mask) else Mask.identity(mask)
        count, old_names, new_names = target.num_classes, self.support.classes, target.classes
        place = torch.arange(self.support.num_classes, device="cpu")
        if old_names and new_names:
            number = {name: row for row, name in enumerate(new_names)}
            place = place.new_tensor([number.get(name, count) for name in old_names])
        true, given = place[self.support.indices()]
        kept = (true < count) & (given < count) & (true != given)
        true, given, rates = true[kept], given[kept], self.values[kept]
        if not isinstance(mask, Mask):
            target = Mask.from_pairs(torch.stack([true, given], 1), new_names or count)
        rows, labels = target.indices()
        cells, flips = rows * count + labels, true * count + given
        found = torch.searchsorted(cells, flips)  # The last cell is on the diagonal, so none lies beyond it.
        allowed = cells[found] == flips
        values = rates.new_zeros(target.nnz).index_copy_(0, found[allowed], rates[allowed])
        values[rows == labels] = (1 - rows.bincount(values.double())).clamp(min=0).float()
        return Transition(target, values, self.leak)

    def probabilities(self) -> Tensor:
        """`[nnz]`: `P(given | true)` on the support, leak included. Every other cell is `leak / C`."""
        return (1 - self.leak) * self.values + self.leak / self.support.num_classes

    def to_dense(self) -> Tensor:
        """`[C, C]`: `P(given | true)`, leak included. Rows are true classes and sum to 1."""
        classes = self.support.num_classes
        dense = self.values.new_full((classes, classes), self.leak / classes)
        dense[tuple(self.support.indices())] = self.probabilities()
        return dense

    def distance(self, other: "Transition") -> float:
        """The total variation between the two, leaks included, as a mean over the true classes."""
        support = self.support | other.support
        classes = support.num_classes
        stored = (self.on(support).probabilities() - other.on(support).probabilities()).abs().sum().item()
        elsewhere = (classes * classes - support.nnz) * abs(self.leak - other.leak) / classes
        return (stored + elsewhere) / (2 * classes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, ("Transition", self.support, self.values, self.leak)

    @classmethod
    def _from_fields(cls, support: Mask, values: Tensor, leak: float) -> "Transition":
        transition = cls(support, values, leak)
        transition.values = values.to("cpu", torch.float32)  # Normalising again may change the last bit.
        return transition

    def __repr__(self) -> str:
        return f"Transition(support={self.support}, leak={self.leak:.4g})"
