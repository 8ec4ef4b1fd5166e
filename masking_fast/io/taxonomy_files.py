"""A taxonomy as a table: each class's path from the root, or children and their parents."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from masking_fast._base.errors import InputError
from masking_fast.io.classes import group_key, loose_key
from masking_fast.io.tables import Table, column_key
from masking_fast.io.text import line_error

SEPARATORS = ",;\t>|/"
CHILD = ("class", "child", "name", "node", "classname")  # in order of preference
PARENT, GROUP = {"parent", "parentid"}, {"group", "superclass"}
_NUMBERED = re.compile(r"^\d+( - |$)")

# Each row's line and keys. The garbage collector leaves tuples of text alone, which halves the time.
Keyed = list[tuple[int, tuple[str, ...]]]


def read(file: Path, classes: list[str]) -> tuple[dict[str, Any], list[str]]:
    """What `Mask.from_taxonomy` takes, and the classes' names in it. Rows of other classes are left out."""
    keys = [loose_key(name) for name in classes]
    if len(known := set(keys)) < len(keys):
        raise InputError(f"{file} cannot tell apart classes that differ only in letter case")

    @cache  # Ancestors come many times.
    def key_of(cell: str) -> str:
        return key if (key := loose_key(cell)) in known else group_key(cell)

    def is_header(cells: list[str], below: list[list[str]]) -> bool:
        names = {*map(column_key, cells)} - {"", "id", "index"}
        return bool(names & {*CHILD} and (names & PARENT or (names & GROUP and len(names) == 2)))

    def is_data(cells: list[str]) -> bool:
        return sum(map(bool, cells)) > 1 and not known.isdisjoint(map(key_of, cells))

    table = Table(file, is_header, is_data, SEPARATORS)
    if table.header:
        taxonomy = _parents(table, known, key_of)
    else:
        taxonomy = _paths(file, [(line, tuple(map(key_of, cells))) for line, cells in table.rows()], known)
    if lost := [name for name, key in zip(classes, keys, strict=True) if key not in taxonomy]:
        raise InputError(
            f"{file} lacks {len(lost):,} of the {len(classes):,} classes, such as {lost[0]!r}: give each "
            "a line with its ancestors and then its name, or use the header class,parent"
        )
    return taxonomy, keys


def _parents(table: Table, classes: set[str], key_of: Callable[[str], str]) -> dict[str, Any]:
    """Each node's parent, by name or by the column `id`, or each class's group."""
    child = table.column([next(name for name in CHILD if name in table.names)]) or 0
    parent, number = table.column(PARENT), table.column(["id"])
    above = table.column(GROUP) or 0 if parent is None else parent
    selected = table.select(child, above, child if number is None else number)
    rows = [(line, key_of(node), key_of(up), key_of(own)) for line, (node, up, own) in selected if node]
    if parent is None:
        return _once(table.file, [(line, node, (group,)) for line, node, group, _ in rows])
    by_id = {own: node for _, node, _, own in rows if own and number is not None}
    for line, _, node, _ in rows:
        if node.isdecimal() and node in classes and node not in by_id:
            cause = "may be a class or a group: if it is a group, use the header class,group"
            raise line_error(table.file, line, f"the parent {node} {cause}")
    return _once(table.file, [(line, node, by_id.get(up, up)) for line, node, up, _ in rows if node])


def _paths(file: Path, rows: Keyed, classes: set[str]) -> dict[str, Any]:
    firsts = [cells[0] for _, cells in rows if _NUMBERED.match(cells[0])]
    if len(rows) / 2 < len(firsts) == len(set(firsts)):  # An index, or an id before each path.
        rows = [(line, (_NUMBERED.sub("", cells[0]), *cells[1:])) for line, cells in rows]
    paths = [
        (line, path, cells.index(path[0]))
        for line, cells in rows
        if (path := cells if all(cells) else tuple(filter(None, cells)))
    ]
    children = {path[-1] for _, path, _ in paths if len(path) == 2 and path[0] != path[1]}
    if all(len(path) <= 2 for _, path, _ in paths) and any(p[0] in children for _, p, _ in paths if p[1:]):
        raise InputError(
            f"{file} seems to pair parents and children: name its columns class,parent or class,group"
        )
    paths = [row for row in paths if row[1][-1] in classes]
    columns = [(line, column) for line, path, column in paths if len(path) > 1]
    if uneven := [line for line, column in columns if column != columns[0][1]]:
        raise line_error(
            file, uneven[0], f"it starts in another column than line {columns[0][0]}: write every ancestor"
        )
    return _once(file, [(line, path[-1], path[:-1]) for line, path, _ in paths])


def _once(file: Path, rows: list[tuple[int, str, Any]]) -> dict[str, Any]:
    """A node may come twice, but not in two places."""
    places: dict[str, Any] = {}
    for line, node, place in rows:
        if places.setdefault(node, place) != place:
            earlier = next(number for number, other, _ in rows if other == node)
            raise line_error(file, line, f"{node!r} has another place on line {earlier}")
    return places
