"""A mask as a table of class names: pairs, groups, or a matrix whose rows are true classes.

A switch is on as `1`, `x`, `yes` or `true`, and off as blank, `0`, `no`, `false` or, in a matrix, `NA`. Only
a column `allow` may hold switches: any other that does is an error, as it may have been meant to turn lines
off.

With no classes given, their order is that of a matrix's rows, of the groups' lines, or of the pairs of each
class with itself, which we write first. Failing those, the names are sorted. A format later than 1 will open
with `# masking-fast mask, format N`, which this release refuses.
"""

import re
import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast._base.errors import InputError
from masking_fast.io.classes import group_key, in_order, loose_key, number_labels
from masking_fast.io.lists import Rows
from masking_fast.io.tables import Row, Table, column_key, table_bytes
from masking_fast.io.text import line_error, read_lines

FORMAT_VERSION = 1  # which needs no stamp
TRUE = {"true", "trueclass", "truelabel", "from", "actual", "clean", "cleanlabel", "truth"}
GIVEN = {"given", "givenlabel", "noisy", "noisylabel", "to", "observed"}
CLASS, GROUP = {"class", "classname", "name", "label"}, {"group", "superclass", "family"}
SWITCH = {"allow", "allowed", "possible"}
REMARKS = {"", "id", "index", "note", "notes", "comment", "comments", "reason", "why", "description"}
YES, NO = {"1", "x", "y", "yes", "true", "on"}, {"", "0", "-", ".", "n", "no", "false", "off"}
_STAMP = re.compile(r"#? *masking-fast mask, format 0*(\d{1,9})")


class Contents(NamedTuple):
    classes: list[str]
    pairs: Tensor  # [n, 2]
    groups: list[Any] | None = None  # of each class, in place of pairs


def pairs(cells: Tensor, names: Sequence[Any]) -> bytes:
    if lost := [name for name in names if name == "" or "\0" in str(name)]:
        raise InputError(f"a mask file cannot keep the class name {lost[0]!r}")
    flips = ((names[true], names[given]) for true, given in cells.T.tolist() if true != given)
    return table_bytes("true,given", chain(zip(names, names, strict=True), flips))


def read(file: Path, classes: list[str] | None) -> Contents:
    if (stamp := _STAMP.match(next(read_lines(file), (1, ""))[1])) and int(stamp[1]) != FORMAT_VERSION:
        raise InputError(f"{file} has format {stamp[1]}, and this release reads format {FORMAT_VERSION}")
    table = Table(file, lambda cells, below: _form(cells) or _heads_a_matrix(cells, below))
    if not table.header:
        list(table.rows())  # A line that cannot be parsed may be what hides the header.
        top = ", ".join(repr(cell[:40]) for _, cells in table.top[:1] for cell in cells[:9])
        raise InputError(
            f"{file} has no header that is known, and starts with {top}: start pairs with true,given and "
            "groups with class,group, or name the same classes along the top and down the side of a matrix"
        )
    form, below = _form(table.header), [cells for _, cells in table.top]
    if form is None or (len(below) == len(table.header) - 1 > 1 and _heads_a_matrix(table.header, below)):
        return _matrix(table, classes)
    columns = [table.column(names) or 0 for names in form]
    rows = _switched_on(table, columns)
    found = _pairs(file, rows, classes) if form[0] is TRUE else _groups(file, rows, classes)
    keys = {*map(loose_key, found.classes)} if table.title else set()
    table.refuse_data_in_title(
        lambda cells: len(cells) > max(columns) and loose_key(cells[columns[0]]) in keys
    )
    return found


def _form(header: list[str]) -> tuple[set[str], set[str]] | None:
    keys = {*map(column_key, header)}
    return next(
        (form for form in ((TRUE, GIVEN), (CLASS, GROUP)) if all(keys & names for names in form)), None
    )


def _switched_on(table: Table, columns: list[int]) -> list[tuple[int, list[str], bool]]:
    """Each row's line, its two cells, and whether a column `allow` leaves it on."""
    if (switch := table.column(SWITCH)) is not None:
        for line, cells in table.rows():
            if len(cells) <= switch:
                raise line_error(table.file, line, "the line ends before the column allow: write yes or no")
        rows = table.select(*columns, switch)
        return [(line, [first, second], _is_on(table.file, line, on)) for line, (first, second, on) in rows]
    for place, name in enumerate(table.header):
        if place not in columns and column_key(name) not in REMARKS:
            words = {loose_key(cell) for _, [cell] in table.select(place)}
            if words & (NO - {"", "-", "."}) or ("" in words and words & YES and words <= YES | NO):
                raise table.error(f"the column {name!r} may turn lines off: name it allow, or else note")
            warnings.warn(f"{table.file}: the column {name!r} is not read", stacklevel=4)
    return [(line, cells, True) for line, cells in table.select(*columns)]


def _numbers(file: Path, named: list[tuple[int, str]], classes: list[str]) -> Tensor:
    if blank := [line for line, name in named if not name]:
        raise line_error(file, blank[0], "a class is missing")
    names = [name for _, name in named]
    return number_labels(Rows(file, names, names, [line for line, _ in named], ["class"]), classes)


def _is_on(file: Path, line: int, cell: str) -> bool:
    key = loose_key(cell)
    if key not in YES and key not in NO:
        raise line_error(file, line, f"{cell!r} is neither 1 nor 0, yes nor no")
    return key in YES


def _own_classes(file: Path, listed: Sequence[str], named: Sequence[str] = ()) -> list[str]:
    """In the order `listed`, if that has them all. Otherwise sorted, as the trainer sorts class folders."""
    classes, keys = list(dict.fromkeys(filter(None, listed))), {*map(loose_key, listed)}
    others = {loose_key(name): name for name in reversed(dict.fromkeys(named)) if name}
    if unlisted := [name for key, name in others.items() if key not in keys]:
        classes = in_order([*classes, *unlisted])
    if not classes:
        raise InputError(f"{file} names no class")
    return classes


def _by_number(classes: list[str]) -> list[str]:
    return in_order(classes) if {*classes} == {*map(str, range(len(classes)))} else classes


def _pairs(file: Path, rows: list[tuple[int, list[str], bool]], classes: list[str] | None) -> Contents:
    stays = [true for _, (true, given), _ in rows if true == given]
    known = classes or _own_classes(file, stays, [name for _, cells, _ in rows for name in cells])
    found = _numbers(file, [(line, name) for line, cells, _ in rows for name in cells], known).view(-1, 2)
    first: dict[tuple[int, int], tuple[int, bool]] = {}
    for (true, given), (line, names, on) in zip(found.tolist(), rows, strict=True):
        if classes is None and true == given and names[0] != names[1]:
            raise line_error(
                file, line, f"{names[0]!r} and {names[1]!r} may be one class or two: pass classes"
            )
        if (earlier := first.setdefault((true, given), (line, on)))[1] != on:
            raise line_error(file, line, f"line {earlier[0]} says the opposite of this flip")
    return Contents(known, found[torch.tensor([on for _, _, on in rows], dtype=torch.bool)])


def _groups(file: Path, rows: list[tuple[int, list[str], bool]], classes: list[str] | None) -> Contents:
    """A class with no group, or no line, has no flips."""
    named = [(line, name) for line, (name, _), _ in rows]
    classes = classes or _by_number(_own_classes(file, [name for _, name in named]))
    first: dict[int, tuple[int, str]] = {}
    for own, (line, (name, group), on) in zip(_numbers(file, named, classes).tolist(), rows, strict=True):
        key = group_key(group) if on else ""
        if (earlier := first.setdefault(own, (line, key)))[1] != key:
            raise line_error(file, line, f"{name!r} has another group on line {earlier[0]}")
    groups = [first.get(own, (0, ""))[1] or own for own in range(len(classes))]
    return Contents(classes, torch.empty(0, 2), groups)


def _side(below: list[list[str]]) -> int:
    """The column of a matrix's row names: the first that is not blank."""
    return min(next(place for place, cell in enumerate(cells) if cell) for cells in below)


def _heads_a_matrix(header: list[str], below: list[list[str]]) -> bool:
    """Whether the rows below start with its names. One slip is let through, to get a message of its own."""
    if len(below) < 2 or ({*header} <= {"", "0", "1"} and sorted(header) != ["", "0", "1"]):
        return False
    side = _side(below)
    down = [loose_key(cells[side]) for cells in below]
    across = header[side:] if len(below[0]) > len(header) else header[side + 1 :]  # R writes no corner.
    if len({*across}) < len(across):
        return False
    strays = {*down} - {*map(loose_key, across)}
    return len({*down}) == len(down) <= len(across) and len(strays) <= (len(down) > 3)


def _matrix(table: Table, classes: list[str] | None) -> Contents:
    file, side = table.file, _side([cells for _, cells in table.top])
    if len(table.header) - side == sum(1 for _ in table.rows()) and table.header[side]:  # It has no corner.
        table.header.insert(side, "")
    if table.separator == " " and (
        short := [n for n, cells in table.rows() if len(cells) < len(table.header)]
    ):
        raise line_error(file, short[0], "spaces cannot mark a blank cell: write 0 there")
    rows: list[Row] = list(table.select(*range(side, len(table.header))))
    classes = classes or _by_number(_own_classes(file, [cells[0] for _, cells in rows]))
    down = _numbers(file, [(line, cells[0]) for line, cells in rows], classes)
    across = _numbers(file, [(table.line, name) for name in table.header[side + 1 :]], classes)
    if not sorted(down.tolist()) == sorted(across.tolist()) == sorted({*across.tolist()}):
        raise table.error("the classes along the top are not those down the side, once each")
    first_line = {cell: line for line, cells in reversed(rows) for cell in cells[1:]}
    on = {cell: cell != "NA" and _is_on(file, line, cell) for cell, line in first_line.items()}
    row, column = torch.tensor([[on[cell] for cell in cells[1:]] for _, cells in rows]).nonzero().T
    found = torch.stack([down[row], across[column]], 1)
    return Contents(classes, found.flip(1) if _is_transposed(table, table.header[side]) else found)


def _is_transposed(table: Table, corner: str) -> bool:
    """A corner such as `true \\ given` names the rows first. A corner that names neither says nothing."""
    sides = [{*re.findall("[a-z]+", side)} for side in re.split(r"[\\/>→]|\bvs\b", corner.lower())]
    given = GIVEN | {"predicted"} | ({"label", "labels"} if len(sides) > 1 else set())
    roles = ["true" if words & TRUE else "given" if words & given else "" for words in sides]
    mixed = any(
        words & {"col", "cols", "column", "columns"} or (words & TRUE and words & GIVEN) for words in sides
    )
    if mixed or roles not in ([""], ["true"], ["true", "given"], ["given", "true"]):
        raise table.error(f"{corner!r} leaves open which way flips go: write true \\ given, rows first")
    return roles[0] == "given"
