"""Which label flips are possible."""

import hashlib
import math
import uuid
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from masking_fast import _allow_unpickling, _unpickle
from masking_fast._base.scalars import positive
from masking_fast.io import mask_files
from masking_fast.io.atomic import write_whole
from masking_fast.sparse.ancestors import Taxonomy, ancestors
from masking_fast.sparse.layout import Integers, Layout, copy_on_device, on_device, pack
from masking_fast.sparse.neighbours import class_vectors, nearest

Classes = int | Sequence[str]
MAX_CELLS = 2**28
_CPU = torch.device("cpu")
_allow_unpickling()


class Mask:
    """The flips `true -> given` that are possible. It is sparse and immutable, and always has the diagonal.

    Build one with a class method, where `classes` is a count or a list of names. `a | b` is the union.
    """

    def __init__(self, layout: Layout, names: tuple[str, ...] | None) -> None:
        self._layouts = {_CPU: layout}
        self._names = names

    @classmethod
    def identity(cls, classes: Classes) -> "Mask":
        """No flips."""
        return cls.block(classes, 1)

    @classmethod
    def full(cls, classes: Classes) -> "Mask":
        """Every flip."""
        count, names = _read_classes(classes)
        return cls.block(names or count, count)

    @classmethod
    def tridiagonal(cls, classes: Classes) -> "Mask":
        """Flips between neighbouring classes."""
        count, names = _read_classes(classes)
        _check_size(3 * count - 2)
        low = np.arange(count - 1)
        return cls(pack(np.concatenate([low, low + 1]), np.concatenate([low + 1, low]), count), names)

    @classmethod
    def column(cls, classes: Classes, columns: Iterable[int | str]) -> "Mask":
        """Flips from every class to each of `columns`."""
        count, names = _read_classes(classes)
        labels = np.unique(_class_numbers("columns", _array("columns", columns).reshape(-1), count, names))
        _check_size(count * (len(labels) + 1) - len(labels))
        return cls(pack(np.arange(count).repeat(len(labels)), np.tile(labels, count), count), names)

    @classmethod
    def block(cls, classes: Classes, size: int) -> "Mask":
        """Flips within each run of `size` classes. The last run may be shorter."""
        count, names = _read_classes(classes)
        size = min(positive("size", size), count)
        _check_size(count // size * size**2 + (count % size) ** 2)
        return cls(_pack_groups(np.arange(count) // size), names)

    @classmethod
    def from_groups(
        cls, group_of_each_class: Iterable[Hashable] | Mapping[str, Hashable], classes: Classes | None = None
    ) -> "Mask":
        """Flips within each group. Give a list of groups, or a mapping from class names to groups.

        A class whose group is NaN has no flips.
        """
        groups: Any = group_of_each_class
        _refuse_set("group_of_each_class", groups)
        if isinstance(groups, Mapping):
            count, names = _read_classes(list(groups) if classes is None else classes)
            classes, keys = names or count, names or range(count)
            if (lost := next((key for key in keys if key not in groups), None)) is not None:
                raise ValueError(f"group_of_each_class has no group for the class {lost!r}")
            groups = [groups[key] for key in keys]
        groups = groups.tolist() if hasattr(groups, "tolist") else groups
        numbers: dict[Hashable, int] = {}
        try:
            groups = [group.tolist() if hasattr(group, "tolist") else group for group in groups]
            groups = [object() if isinstance(x, float) and math.isnan(x) else x for x in groups]
            ids = np.array([numbers.setdefault(group, len(numbers)) for group in groups], dtype=np.int64)
        except TypeError as error:
            raise ValueError(f"group_of_each_class must hold one group for each class: {error}") from None
        names = _names_for("group_of_each_class", len(ids), classes)
        return cls(_pack_groups(ids), names)

    @classmethod
    def from_taxonomy(cls, taxonomy: Taxonomy, classes: Classes | None = None, *, depth: int = 1) -> "Mask":
        """Flips between siblings. `depth=2` adds cousins, and so on.

        `taxonomy` maps each node to its parent, and then the classes are by default its leaves. Or it gives
        each class's ancestors from the root down, as a list or as a mapping from class names.
        """
        count, names = (None, None) if classes is None else _read_classes(classes)
        wanted = None if count is None else names or range(count)
        keys, groups = ancestors(taxonomy, wanted, positive("depth", depth))
        if not keys:
            raise ValueError("taxonomy has no classes")
        if len(set(groups)) == len(groups):
            raise ValueError(
                "no two classes share an ancestor: a path must hold nothing but a class's ancestors, "
                "and a mapping must lead from children to parents"
            )
        named = classes is None and isinstance(keys[0], str)
        return cls.from_groups(groups, keys if named else names or count)

    @classmethod
    def from_embeddings(
        cls, embeddings: Any, k: int, classes: Classes | None = None, *, symmetric: bool = True
    ) -> "Mask":
        """Flips from each class to its `k` nearest by cosine and, if `symmetric`, back.

        `embeddings` is `[C, D]`, such as a head's weight. The search is exact, and runs on its device.
        """
        vectors = class_vectors(embeddings)
        count, names = len(vectors), _names_for("embeddings", len(vectors), classes)
        if positive("k", k) >= count:
            raise ValueError(f"k must be less than the {count} classes, got {k}")
        _check_size(count * (k * (1 + symmetric) + 1))
        true, given = np.arange(count).repeat(k), nearest(vectors, k).flatten().cpu().numpy()
        if symmetric:
            true, given = np.concatenate([true, given]), np.concatenate([given, true])
        return cls(pack(true, given, count), names)

    @classmethod
    def from_pairs(cls, pairs: Iterable[Sequence[int | str]] | Tensor, classes: Classes) -> "Mask":
        """The flips `(true, given)`, by number or by name."""
        count, names = _read_classes(classes)
        table = _array("pairs", pairs)
        if len(table) and table.shape[1:] != (2,):
            raise ValueError(f"pairs must be rows of (true, given), got shape {list(table.shape)}")
        _check_size(len(table))
        true, given = _class_numbers("pairs", table.reshape(-1), count, names).reshape(-1, 2).T
        return cls(pack(true, given, count), names)

    @classmethod
    def from_dense(cls, bool_matrix: Any, classes: Classes | None = None) -> "Mask":
        """The true cells of a square matrix whose rows are true classes."""
        matrix = square_matrix("bool_matrix", bool_matrix)
        _check_size(int(matrix.count_nonzero()))
        true, given = matrix.nonzero().T
        if len(odd := (matrix[true, given] != 1).nonzero()):
            row, column = int(true[odd[0]]), int(given[odd[0]])
            value = matrix[row, column].item()
            raise ValueError(f"bool_matrix must hold only 0 and 1, got {value:g} at [{row}, {column}]")
        names = _names_for("bool_matrix", len(matrix), classes)
        return cls(pack(true.numpy(), given.numpy(), len(matrix)), names)

    @classmethod
    def from_file(cls, path: str | PathLike[str], classes: Classes | None = None) -> "Mask":
        """Reads a mask file. Pass `classes` in the order of your logits."""
        count, names = (None, None) if classes is None else _read_classes(classes)
        known = None if count is None else list(names or map(str, range(count)))
        found, pairs, groups = mask_files.read(Path(path), known)
        classes = names or count or (len(found) if found == [*map(str, range(len(found)))] else found)
        return cls.from_pairs(pairs, classes) if groups is None else cls.from_groups(groups, classes)

    def to_file(self, path: str | PathLike[str]) -> None:
        """Writes a mask file of pairs. Every rank of a job may call it at once."""
        content = mask_files.pairs(self.indices(), self._names or range(self.num_classes))
        write_whole(Path(path), content, writer=uuid.uuid4().hex)  # Every rank of a job may call this.

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self._layouts[_CPU].classes

    @property
    def nnz(self) -> int:
        """The number of cells, the diagonal included."""
        return self._layouts[_CPU].nnz

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes, if they were given."""
        return None if self._names is None else list(self._names)

    def named(self, classes: Classes) -> "Mask":
        """The same flips, under other names for the classes."""
        return Mask(self.layout(), _names_for("this mask", self.num_classes, classes))

    def indices(self) -> Tensor:
        """`[2, nnz]`: each cell's true class and given label, in row-major order."""
        cells = self.layout().cells()
        return torch.stack([cells.row_of, cells.label_of]).long()

    def to_dense(self) -> Tensor:
        """`[C, C]` booleans; rows are true classes."""
        dense = torch.zeros(self.num_classes, self.num_classes, dtype=torch.bool, device=_CPU)
        dense[tuple(self.indices())] = True
        return dense

    def layout(self, device: torch.device = _CPU) -> Layout:
        """The index that the back ends read. It is shared: never write to it."""
        layout = self._layouts.get(device)
        if layout is None:
            packed, *sizes = self._layouts[_CPU]
            if torch.compiler.is_compiling():
                return Layout(copy_on_device(packed, device), *sizes)
            layout = self._layouts[device] = Layout(on_device(packed, device), *sizes)
        return layout

    def digest(self) -> bytes:
        """A hash of the cells, the same on every machine and in every release."""
        return hashlib.sha256(self.layout().keys().numpy().astype("<i8").tobytes()).digest()

    def check_same_classes(self, other: "Mask", names: str) -> None:
        """Raises unless both masks speak of the same classes. `names` says which two they are."""
        if self.num_classes != other.num_classes:
            raise ValueError(f"{names} have {self.num_classes} and {other.num_classes} classes")
        if self._names and other._names and self._names is not other._names and self._names != other._names:
            ours, theirs = next(
                pair for pair in zip(self._names, other._names, strict=True) if len({*pair}) > 1
            )
            raise ValueError(f"{names} name their classes differently: {ours!r} against {theirs!r}")

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        self.check_same_classes(other, "the two masks")
        true, given = torch.cat([self.indices(), other.indices()], dim=1).numpy()
        layout = pack(true, given, self.num_classes)
        _check_size(layout.nnz)
        return Mask(layout, self._names or other._names)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mask):
            return NotImplemented
        return self._names == other._names and torch.equal(self.layout().keys(), other.layout().keys())

    def __hash__(self) -> int:
        return hash((self.num_classes, self.nnz))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, ("Mask", self.indices().T, self._names or self.num_classes)

    _from_fields = from_pairs

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mask":
        return self

    def __repr__(self) -> str:
        return f"Mask(num_classes={self.num_classes}, nnz={self.nnz})"


def square_matrix(name: str, value: Any) -> Tensor:
    """`value` as a square matrix on the CPU."""
    try:
        matrix = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a square matrix of numbers: {error}") from None
    if matrix.dim() != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) == 0:
        raise ValueError(f"{name} must be a square matrix, got shape {list(matrix.shape)}")
    if matrix.layout != torch.strided or matrix.is_complex():
        raise ValueError(f"{name} must be dense and real, got {matrix.layout} and {matrix.dtype}")
    return matrix.double() if matrix.dtype in (torch.uint16, torch.uint32, torch.uint64) else matrix


def _pack_groups(group: Integers) -> Layout:
    sizes = np.bincount(group)
    width = sizes[group]
    _check_size(int(width.sum()))
    members = np.argsort(group, kind="stable")
    first_member, first_cell = (sizes.cumsum() - sizes)[group], width.cumsum() - width
    given = members[np.arange(width.sum()) + (first_member - first_cell).repeat(width)]
    return pack(np.arange(len(group)).repeat(width), given, len(group))


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(f"this mask would have {cells:,} cells, and the limit is {MAX_CELLS:,}")


def _read_classes(classes: Any) -> tuple[int, tuple[str, ...] | None]:
    if isinstance(classes, str) or not isinstance(classes, Iterable) or getattr(classes, "ndim", 1) == 0:
        count = positive("classes", classes)
        _check_size(count)
        return count, None
    _refuse_set("classes", classes)
    if isinstance(classes, Mapping) and all(type(number) is int for number in classes.values()):
        numbers = list(classes.values())
        if numbers != sorted(numbers) == list(range(len(numbers))):
            raise ValueError("classes numbers its names out of order: pass sorted(classes, key=classes.get)")
    names = tuple(classes.tolist() if hasattr(classes, "tolist") else classes)
    if not names:
        raise ValueError("classes must name at least one class, got none")
    if odd := [name for name in names if not isinstance(name, str)]:
        raise ValueError(f"classes must be a count or a list of names, got the item {odd[0]!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"classes has the name {Counter(names).most_common(1)[0][0]!r} more than once")
    return len(names), tuple(map(str.__str__, names))  # NumPy's strings would not load with weights_only


def _refuse_set(name: str, values: Any) -> None:
    if isinstance(values, set | frozenset):
        raise ValueError(f"{name} must be in the order of the logits, and a set has no order")


def _names_for(name: str, count: int, classes: Classes | None) -> tuple[str, ...] | None:
    if count == 0:
        raise ValueError(f"{name} has no classes")
    expected, names = _read_classes(count if classes is None else classes)
    if expected != count:
        raise ValueError(f"{name} has {count} classes, but classes has {expected}")
    return names


def _array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return np.atleast_1d((values.double() if values.is_floating_point() else values).numpy())
    if isinstance(values, np.ndarray):
        return np.atleast_1d(values)
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(f"{name} has items of different lengths") from None
    return array if array.dtype.kind in "iu" else np.array(values, dtype=object)


def _class_numbers(name: str, values: np.ndarray, count: int, names: tuple[str, ...] | None) -> Integers:
    if values.dtype.kind not in "iu":
        number_of = {label: number for number, label in enumerate(names or ())}
        numbers = [number_of.get(value, value) for value in values.tolist()]
        if odd := [value for value in numbers if isinstance(value, bool) or not hasattr(value, "__index__")]:
            raise ValueError(f"{name} has {odd[0]!r}, which is neither a class number nor a class name")
        values = np.array(numbers, dtype=object)
    if len(stray := values[(values < 0) | (values >= count)]):
        raise ValueError(f"{name} has the class {stray[0]}, which is out of range for {count} classes")
    return values.astype(np.int64)
