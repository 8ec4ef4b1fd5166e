"""A taxonomy file: each class's path from the root, or a table of children and their parents."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from masking_fast.data.classes import loose_key
from masking_fast.data.errors import InputError
from masking_fast.data.tables import MOST_TITLE_LINES, line_error, read_lines, split_cells
from masking_fast.mask import Mask

SEPARATORS = ",;\t>|/"
CHILD_HEADERS = ("class", "child", "name", "node")
ABOVE_HEADERS = ("parent", "group", "superclass")
_NUMBERED = re.compile(r"^\d+( - |$)")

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
    taxonomy = _headed(file, table, known) or _paths(file, table, known)
    if lost := [name for name, key in zip(classes, keys, strict=True) if key not in taxonomy]:
        raise InputError(
            f"{file} lacks {len(lost):,} of the {len(classes):,} classes, such as {lost[0]!r}: give each "
            "a line with its ancestors and then its name, or use the header class,parent"
        )
    try:
        mask = Mask.from_taxonomy(taxonomy, keys, depth=depth)
        if depth > 1 and mask == Mask.from_taxonomy(taxonomy, keys):
            raise ValueError(f"a depth of {depth} adds nothing, as no two parents share an ancestor")
    except ValueError as error:
        raise InputError(f"{file}: {error}") from error
    return mask.named(classes)


def _table(lines: list[tuple[int, str]], separator: str) -> Table:
    key = cache(lambda cell: loose_key(cell.strip()))  # Ancestors come many times.
    return [(number, [*map(key, split_cells(line, separator))]) for number, line in lines]


def _fit(table: Table, classes: set[str]) -> int:
    """How many lines a separator cuts into a class and something else."""
    return sum(not classes.isdisjoint(cells) for _, cells in table if sum(map(bool, cells)) > 1)


def _headed(file: Path, table: Table, classes: set[str]) -> dict[str, Any] | None:
    """Each node's parent or each class's group, if a header says so."""
    for start, (_, header) in enumerate(table[:MOST_TITLE_LINES]):
        child, above = (
            [name for name in names if name in header] for names in (CHILD_HEADERS, ABOVE_HEADERS)
        )
        if child and above and (above[0] == "parent" or sum(map(bool, header)) == 2):
            records = [
                (number, dict(zip(header, cells, strict=False))) for number, cells in table[start + 1 :]
            ]
            rows = [
                (n, cells[child[0]], cells.get(above[0], "")) for n, cells in records if cells.get(child[0])
            ]
            if above[0] != "parent":
                return _once(file, [(number, node, [group]) for number, node, group in rows])
            by_id = {cells["id"]: cells.get(child[0], "") for _, cells in records if cells.get("id")}
            for number, _, parent in rows:
                if parent.isdecimal() and parent in classes and parent not in by_id:
                    cause = "may be a class or a group: if it is a group, use the header class,group"
                    raise line_error(file, number, f"the parent {parent} {cause}")
            return _once(file, [(number, node, by_id.get(parent, parent)) for number, node, parent in rows])
    return None


def _paths(file: Path, table: Table, classes: set[str]) -> dict[str, Any]:
    firsts = [cells[0] for _, cells in table if _NUMBERED.match(cells[0])]
    if len(table) / 2 < len(firsts) == len(set(firsts)):  # An index, or an id before each path.
        table = [(number, [_NUMBERED.sub("", cells[0]), *cells[1:]]) for number, cells in table]
    paths = [
        (number, path, cells.index(path[0])) for number, cells in table if (path := [*filter(None, cells)])
    ]
    children = {path[-1] for _, path, _ in paths if len(path) == 2 and path[0] != path[1]}
    if all(len(path) <= 2 for _, path, _ in paths) and any(p[0] in children for _, p, _ in paths if p[1:]):
        raise InputError(
            f"{file} seems to pair parents and children: name its columns class,parent or class,group"
        )
    paths = [row for row in paths if row[1][-1] in classes]
    if uneven := [number for number, _, column in paths if column != paths[0][2]]:
        raise line_error(
            file, uneven[0], f"it starts in another column than line {paths[0][0]}: write every ancestor"
        )
    return _once(file, [(number, path[-1], path[:-1]) for number, path, _ in paths])


def _once(file: Path, rows: list[tuple[int, str, Any]]) -> dict[str, Any]:
    """A node may come twice, but not in two places."""
    first: dict[str, tuple[int, Any]] = {}
    for number, node, place in rows:
        earlier, before = first.setdefault(node, (number, place))
        if before != place:
            raise line_error(file, number, f"{node!r} has another place on line {earlier}")
    return {node: place for node, (_, place) in first.items()}
