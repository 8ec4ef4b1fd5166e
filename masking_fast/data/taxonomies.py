"""A taxonomy file: each class's path from the root, or a table of children and their parents."""

import csv
from pathlib import Path

from masking_fast.data.classes import loose_key
from masking_fast.data.errors import InputError
from masking_fast.data.tables import MOST_TITLE_LINES, line_error, read_lines
from masking_fast.mask import Mask

SEPARATORS = ",;\t>|/"
CHILD_HEADERS = ("class", "child", "name", "node")
PARENT_HEADER = "parent"

Table = list[tuple[int, list[str]]]  # each line's number and cells


def read_taxonomy(file: Path, classes: list[str], depth: int) -> Mask:
    """Names match in any letter case. Rows of other classes are left out, and so are a title and a header."""
    keys, lines = [loose_key(name) for name in classes], read_lines(file)
    if len(known := set(keys)) < len(keys):
        raise InputError(
            f"a taxonomy cannot tell apart classes that differ only in letter case, as in {file}"
        )
    tables = (
        _table(lines, separator) for separator in SEPARATORS if any(separator in line for _, line in lines)
    )
    table = max(tables, key=lambda table: _fit(table, known), default=[])
    taxonomy = _parents(file, table) or _paths(file, table, known)
    if lost := [name for name, key in zip(classes, keys, strict=True) if key not in taxonomy]:
        raise InputError(
            f"{file} lacks {len(lost):,} of the {len(classes):,} classes, such as {lost[0]!r}: give each "
            "a line with its ancestors and then its name, or use the header class,parent"
        )
    try:
        return Mask.from_taxonomy(taxonomy, keys, depth=depth).named(classes)
    except ValueError as error:
        raise InputError(f"{file}: {error}") from error


def _table(lines: list[tuple[int, str]], separator: str) -> Table:
    def cells(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))

    return [(number, [loose_key(cell.strip()) for cell in cells(line)]) for number, line in lines]


def _fit(table: Table, classes: set[str]) -> int:
    """How many lines a separator cuts into a class and something else."""
    return sum(not classes.isdisjoint(cells) for _, cells in table if sum(map(bool, cells)) > 1)


def _parents(file: Path, table: Table) -> dict[str, str] | None:
    for start, (_, header) in enumerate(table[:MOST_TITLE_LINES]):
        named = [name for name in CHILD_HEADERS if name in header]
        if named and PARENT_HEADER in header:
            columns = header.index(named[0]), header.index(PARENT_HEADER)
            rows = (
                (n, [(cells + [""] * len(header))[i] for i in columns]) for n, cells in table[start + 1 :]
            )
            return _once(file, [(number, child, parent) for number, (child, parent) in rows if child])
    return None


def _paths(file: Path, table: Table, classes: set[str]) -> dict[str, list[str]]:
    paths = [(number, path) for number, cells in table if (path := [cell for cell in cells if cell])]
    children = {path[-1] for _, path in paths if len(path) == 2}
    if all(len(path) <= 2 for _, path in paths) and any(
        len(p) == 2 and p[0] != p[1] and p[0] in children for _, p in paths
    ):
        raise InputError(
            f"{file} seems to pair parents and children: say which is which, by the header class,parent"
        )
    return _once(file, [(number, path[-1], path[:-1]) for number, path in paths if path[-1] in classes])


def _once(file: Path, rows: list) -> dict:
    """A node may come twice, but not in two places."""
    first: dict = {}
    for number, node, place in rows:
        earlier, before = first.setdefault(node, (number, place))
        if before != place:
            raise line_error(file, number, f"{node!r} has another place on line {earlier}")
    return {node: place for node, (_, place) in first.items()}
