"""A mask as a table of class names: pairs, groups, or a matrix whose rows are true classes."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast._base.errors import InputError
from masking_fast.io.classes import group_key, in_order, loose_key, number_labels
from masking_fast.io.tables import (
    COMMENT,
    MOST_TITLE_LINES,
    SEPARATORS,
    Lines,
    Rows,
    Table,
    from_text,
    header_of,
    line_error,
    read_lines,
    split_lines,
    table_bytes,
)

FORMAT_VERSION = 1  # which needs no stamp
PAIR_COLUMNS = (
    ("true", "trueclass", "truelabel", "from"),
    ("given", "givenlabel", "noisy", "noisylabel", "to"),
)
GROUP_COLUMNS = ("class", "classname", "name", "label"), ("group", "superclass", "family")
SWITCH_COLUMNS = "allow", "allowed", "possible"
YES, NO = {"1", "x", "y", "yes", "true"}, {"", "0", "-", ".", "n", "no", "false"}
NO_GROUP = "", "-", "none", "n/a"
_STAMP = re.compile(r"#? *masking-fast mask, format 0*(\d+)")
_UNWRITABLE = re.compile(r"[\r\n\0]|\A\s*\Z")


class Contents(NamedTuple):
    classes: list[str]
    pairs: Tensor  # [n, 2]
    groups: list[Any] | None = None  # of each class, in place of pairs


def pairs(cells: Tensor, names: Sequence[Any]) -> bytes:
    if odd := [name for name in names if isinstance(name, str) and not _reads_back(name)]:
        uses = Counter(map(loose_key, names))  # Such a name is still known by its loose form, if it is alone.
        if lost := [name for name in odd if _UNWRITABLE.search(name) or uses[loose_key(name.strip())] != 1]:
            raise InputError(f"a mask file cannot keep the class name {lost[0]!r}")
    flips = ((names[true], names[given]) for true, given in cells.T.tolist() if true != given)
    return table_bytes("true,given", chain(zip(names, names, strict=True), flips))


def _reads_back(name: str) -> bool:
    return not _UNWRITABLE.search(name) and name.strip().encode(errors="replace").decode() == name


def read(file: Path, classes: list[str] | None) -> Contents:
    lines = read_lines(file)
    if (stamp := _STAMP.search(lines[0][1])) and stamp[1] != str(FORMAT_VERSION):
        raise InputError(f"{file} has format {stamp[1]}, and this release reads format {FORMAT_VERSION}")
    lines = [(number, line) for number, line in lines if not line.startswith(COMMENT)]
    if square := _find_matrix(file, lines):  # First, since its classes may have the names of columns.
        return _matrix(file, *square, classes)
    for start, (_, line) in enumerate(lines[:MOST_TITLE_LINES]):
        for separator in SEPARATORS:
            header = header_of(line, separator)
            if separator == " " and not {*header} <= {*chain(*PAIR_COLUMNS, *GROUP_COLUMNS, SWITCH_COLUMNS)}:
                continue  # a title
            for kinds, reader in ((PAIR_COLUMNS, _pairs), (GROUP_COLUMNS, _groups)):
                columns = [[i for i, name in enumerate(header) if name in kind] for kind in kinds]
                if all(columns):
                    if any(len(found) > 1 for found in columns):
                        raise line_error(file, lines[start][0], "two columns have the same meaning")
                    body = _table(file, [row for row in lines[start + 1 :] if row[1] != line], separator)
                    wanted = [*chain(*columns), *_switch(file, header, body, [*chain(*columns)])]
                    return reader(file, _columns(file, body, len(header), wanted), classes)
    raise InputError(
        f"{file} has no header: start pairs with true,given and groups with class,group, "
        "or name the same classes, once each, along the top and down the first column of a matrix"
    )


def _switch(file: Path, header: list[str], body: Table, taken: list[int]) -> list[int]:
    """The column that turns lines on and off, if there is one."""
    named = [i for i, name in enumerate(header) if name in SWITCH_COLUMNS][:1]
    for column in [] if named else {*range(len(header))} - {*taken}:
        if (
            "no" in (words := {cell.lower() for _, cells in body for cell in cells[column : column + 1]})
            and words <= YES | NO
        ):
            raise InputError(
                f"{file} has yes and no in its column {header[column]!r}: name it allow, or remove it"
            )
    if named and (short := [number for number, cells in body if len(cells) <= named[0]]):
        raise line_error(file, short[0], "the line ends before the column allow: write yes or no there")
    return named


def _table(file: Path, lines: Lines, separator: str) -> Table:
    rows = split_lines(file, lines, separator)
    return [(number, [from_text(cell.strip()) for cell in cells]) for number, cells in rows]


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
    return classes


def _by_number(classes: list[str]) -> list[str]:
    return in_order(classes) if {*classes} == {*map(str, range(len(classes)))} else classes


def _pairs(file: Path, table: Table, classes: list[str] | None) -> Contents:
    stays = [cells[0] for _, cells in table if cells[0] == cells[1]]
    classes = classes or _own_classes(file, stays, [name for _, cells in table for name in cells[:2]])
    found = torch.stack([_numbers(file, table, column, classes) for column in (0, 1)], 1)
    allowed = [len(cells) == 2 or _is_on(file, number, cells[2]) for number, cells in table]
    first: dict[tuple[int, ...], tuple[int, bool]] = {}
    for pair, (number, _), on in (
        zip(map(tuple, found.tolist()), table, allowed, strict=True) if not all(allowed) else ()
    ):
        if (earlier := first.setdefault(pair, (number, on)))[1] != on:
            raise line_error(file, number, f"line {earlier[0]} says the opposite of this flip")
    return Contents(classes, found[torch.tensor(allowed, dtype=torch.bool)])


def _groups(file: Path, table: Table, classes: list[str] | None) -> Contents:
    """A class with no group, or no line, has no flips."""
    classes = classes or _by_number(_own_classes(file, [cells[0] for _, cells in table]))
    first: dict[int, tuple[int, str]] = {}
    for own, (number, cells) in zip(_numbers(file, table, 0, classes).tolist(), table, strict=True):
        earlier, group = first.setdefault(own, (number, group_key(cells[1])))
        if group != group_key(cells[1]):
            raise line_error(file, number, f"{cells[0]!r} has another group on line {earlier}")
    groups = [
        own if (group := first.get(own, (0, ""))[1]) in NO_GROUP else group for own in range(len(classes))
    ]
    return Contents(classes, torch.empty(0, 2), groups)


def _find_matrix(file: Path, lines: Lines) -> tuple[int, list[str], Table, bool] | None:
    """Its header ends with the names that start the lines below it. Also, whether spaces part its cells."""
    for separator in SEPARATORS:
        for start, (number, line) in enumerate(lines[:MOST_TITLE_LINES]):
            header, size = _table(file, [(number, line)], separator)[0][1], len(lines) - start - 1
            while header and not header[-1]:
                header.pop()
            if size < 2 or len(header) < size or any(header[: -size - 1]) or {*header} <= {"0", "1"}:
                continue
            margin = max(len(header) - size - 1, 0)
            rows = [(n, cells[margin:] or [""]) for n, cells in _table(file, lines[start + 1 :], separator)]
            down, across = (
                [*map(loose_key, names)] for names in ([cells[0] for _, cells in rows], header[-size:])
            )
            if len({*down} ^ {*across}) <= 2 * (size > 3):  # One slip gets its own message.
                return number, ["", *header][-size - 1 :], rows, separator == " "
    return None


def _matrix(
    file: Path, number: int, header: list[str], rows: Table, spaced: bool, classes: list[str] | None
) -> Contents:
    if spaced and (short := [line for line, cells in rows if len(cells) < len(header)]):
        raise line_error(file, short[0], "spaces cannot mark a blank cell: write 0 there")
    rows = _columns(file, rows, len(header), [*range(len(header))])
    classes = classes or _by_number(_own_classes(file, [cells[0] for _, cells in rows]))
    top = [(number, [name]) for name in header[1:]]
    down, across = (_numbers(file, table, 0, classes) for table in (rows, top))
    if sorted(down.tolist()) != sorted({*across.tolist()}):
        raise line_error(file, number, "the classes along the top are not those down the side, once each")
    first_line = {cell: line for line, cells in reversed(rows) for cell in cells[1:]}
    on = {cell: _is_on(file, line, cell) for cell, line in first_line.items()}
    row, column = torch.tensor([[on[cell] for cell in cells[1:]] for _, cells in rows]).nonzero().T
    found = torch.stack([down[row], across[column]], 1)
    return Contents(classes, found.flip(1) if _is_transposed(file, number, header[0]) else found)


def _is_transposed(file: Path, number: int, corner: str) -> bool:
    """A corner such as `true \\ given` names the rows first."""
    words = re.findall(r"[a-z]+", corner.lower())
    roles = [word in PAIR_COLUMNS[1] for word in words if word in chain(*PAIR_COLUMNS)]
    if roles and (any(word.startswith("col") for word in words) or roles == [True]):
        raise line_error(
            file, number, f"{corner!r} leaves open which way flips go: write true \\ given, rows first"
        )
    return bool(roles) and roles[0]
