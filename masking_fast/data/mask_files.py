"""A mask as a table of class names: pairs, groups, or a matrix whose rows are true classes."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast.data.classes import in_order, loose_key, number_labels
from masking_fast.data.errors import InputError
from masking_fast.data.tables import (
    COMMENT,
    MOST_TITLE_LINES,
    Rows,
    from_text,
    line_error,
    read_lines,
    split_cells,
    table_bytes,
)

FORMAT_VERSION = 1  # which needs no stamp
SEPARATORS = ",;\t| "
PAIR_COLUMNS = (
    ("true", "trueclass", "truelabel", "from"),
    ("given", "givenlabel", "noisy", "noisylabel", "to"),
)
GROUP_COLUMNS = ("class", "classname", "name", "label"), ("group", "superclass", "family")
SWITCH_COLUMNS = "allow", "allowed"
YES, NO = {"1", "x", "y", "yes", "true"}, {"", "0", "-", ".", "n", "no", "false"}
_STAMP = re.compile(r"#? *masking-fast mask, format (\d+)")

Table = list[tuple[int, list[str]]]  # each line's number and cells


class Contents(NamedTuple):
    classes: list[str]
    pairs: Tensor  # [n, 2]
    groups: list[Any] | None = None  # of each class, in place of pairs


def pairs(cells: Tensor, names: Sequence[Any]) -> bytes:
    flips = ((names[true], names[given]) for true, given in cells.T.tolist() if true != given)
    return table_bytes("true,given", chain(zip(names, names, strict=True), flips))


def read(file: Path, classes: list[str] | None) -> Contents:
    lines = read_lines(file)
    if (stamp := _STAMP.search(lines[0][1])) and int(stamp[1]) != FORMAT_VERSION:
        raise InputError(f"{file} has format {stamp[1]}, and this release reads format {FORMAT_VERSION}")
    lines = [(number, line) for number, line in lines if not line.startswith(COMMENT)]
    for start, (_, line) in enumerate(lines[:MOST_TITLE_LINES]):
        for separator in SEPARATORS:
            header = [re.sub(r"[\s_-]", "", cell).lower() for cell in split_cells(line[:1000], separator)]
            for kinds, reader in ((PAIR_COLUMNS, _pairs), (GROUP_COLUMNS, _groups)):
                columns = [[i for i, name in enumerate(header) if name in kind] for kind in kinds]
                if all(columns) and (separator != " " or len(header) <= 3):
                    if any(len(found) > 1 for found in columns):
                        raise line_error(file, lines[start][0], "two columns have the same meaning")
                    switch = [i for i, name in enumerate(header) if name in SWITCH_COLUMNS][:1]
                    body = [row for row in lines[start + 1 :] if row[1] != line]
                    picked = _columns(file, _table(body, separator), len(header), [*chain(*columns), *switch])
                    return reader(file, picked, classes)
    return _matrix(file, lines, classes)


def _table(lines: list[tuple[int, str]], separator: str) -> Table:
    return [
        (number, [from_text(cell.strip()) for cell in split_cells(line, separator)]) for number, line in lines
    ]


def _columns(file: Path, table: Table, width: int, columns: list[int]) -> Table:
    for number, cells in table:
        if any(cells[width:]):
            raise line_error(
                file, number, "there are more cells than columns: quote a name that has a separator"
            )
    return [(number, [cells[i] if i < len(cells) else "" for i in columns]) for number, cells in table]


def _numbers(file: Path, table: Table, column: int, classes: list[str]) -> Tensor:
    if blank := [number for number, cells in table if not cells[column]]:
        raise line_error(file, blank[0], "a class is missing")
    names = [cells[column] for _, cells in table]
    return number_labels(Rows(file, names, names, [number for number, _ in table]), classes).long()


def _is_on(file: Path, number: int, cell: str) -> bool:
    key = loose_key(cell)
    if key not in YES and key not in NO:
        raise line_error(file, number, f"{cell!r} is neither 1 nor 0, yes nor no")
    return key in YES


def _own_classes(file: Path, listed: Sequence[str], named: Sequence[str] = ()) -> list[str]:
    """In the order `listed`, if that has them all. Otherwise sorted, as the trainer sorts class folders."""
    classes, keys = list(dict.fromkeys(filter(None, listed))), {*map(loose_key, listed)}
    others = {loose_key(name): name for name in reversed(named) if name}
    classes = (
        in_order([*classes, *(others[key] for key in others.keys() - keys)])
        if others.keys() - keys
        else classes
    )
    if not classes:
        raise InputError(f"{file} names no class")
    return in_order(classes) if {*classes} == {*map(str, range(len(classes)))} else classes


def _pairs(file: Path, table: Table, classes: list[str] | None) -> Contents:
    stays = [cells[0] for _, cells in table if cells[0] == cells[1]]
    classes = classes or _own_classes(file, stays, [name for _, cells in table for name in cells[:2]])
    found = torch.stack([_numbers(file, table, column, classes) for column in (0, 1)], 1)
    allowed = [len(cells) == 2 or _is_on(file, number, cells[2]) for number, cells in table]
    return Contents(classes, found[torch.tensor(allowed, dtype=torch.bool)])


def _groups(file: Path, table: Table, classes: list[str] | None) -> Contents:
    """A class with no group, or no line, has no flips."""
    classes = classes or _own_classes(file, [cells[0] for _, cells in table])
    first: dict[int, tuple[int, str]] = {}
    for own, (number, cells) in zip(_numbers(file, table, 0, classes).tolist(), table, strict=True):
        earlier, group = first.setdefault(own, (number, loose_key(cells[1])))
        if group != loose_key(cells[1]):
            raise line_error(file, number, f"{cells[0]!r} has another group on line {earlier}")
    groups = [first.get(own, (0, ""))[1] or own for own in range(len(classes))]
    return Contents(classes, torch.empty(0, 2), groups)


def _matrix(file: Path, lines: list[tuple[int, str]], classes: list[str] | None) -> Contents:
    """Its header is the line with as many names as there are lines below it."""
    for separator in SEPARATORS:
        for start, (number, line) in enumerate(lines[:MOST_TITLE_LINES]):
            header, size = _table([(number, line)], separator)[0][1], len(lines) - start - 1
            while header and not header[-1]:
                header.pop()
            if size < 2 or len(header) < size or any(header[: -size - 1]):
                continue
            rows = _table(lines[start + 1 :], separator)
            margin = max(len(header) - size - 1, 0)
            rows = _columns(file, rows, margin + size + 1, list(range(margin, margin + size + 1)))
            names, corner = header[-size:], header[-size - 1] if len(header) > size else ""
            if (
                len({*names}) == size
                and len({cells[0] for _, cells in rows}) == size
                and _looks_on_or_off(rows)
            ):
                return _cells(file, [(number, [name]) for name in names], rows, corner, classes)
    raise InputError(
        f"{file} has no header: start pairs with true,given and groups with class,group, "
        "or name the classes along the top and the side of a square matrix"
    )


def _looks_on_or_off(rows: Table) -> bool:
    return all(loose_key(cell) in YES | NO or cell[0].isdigit() for cell in rows[0][1][1:])


def _cells(file: Path, top: Table, rows: Table, corner: str, classes: list[str] | None) -> Contents:
    classes = classes or _own_classes(file, [cells[0] for _, cells in rows])
    down, across = _numbers(file, rows, 0, classes), _numbers(file, top, 0, classes)
    on = {
        cell: _is_on(file, number, cell)
        for cell, number in {c: n for n, cells in rows[::-1] for c in cells[1:]}.items()
    }
    row, column = torch.tensor([[on[cell] for cell in cells[1:]] for _, cells in rows]).nonzero().T
    found = torch.stack([down[row], across[column]], 1)
    return Contents(classes, found.flip(1) if re.match(r"given\W.*true", corner, re.IGNORECASE) else found)
