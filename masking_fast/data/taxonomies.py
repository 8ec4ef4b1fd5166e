"""A taxonomy file: each class's path from the root, or a table of children and their parents."""

import re
from pathlib import Path
from typing import Any

from masking_fast._base.errors import InputError
from masking_fast.io.classes import group_key, loose_key
from masking_fast.io.tables import MOST_TITLE_LINES, Lines, line_error, read_lines, split_lines
from masking_fast.mask import Mask

SEPARATORS = ",;\t>|/"
CHILD_HEADERS = ("class", "child", "name", "node")
ABOVE_HEADERS = ("parent", "group", "superclass")
_NUMBERED = re.compile(r"^\d+( - |$)")
_SAMPLED = 10_000  # about this many classes' lines decide the separator

# Each line's number and cells. The garbage collector leaves tuples of text alone, which halves the time.
Table = list[tuple[int, tuple[str, ...]]]


class _Keys(dict[str, str]):
    """What each cell means, worked out once, since ancestors come many times."""

    def __init__(self, classes: list[str]) -> None:
        super().__init__(zip(classes, map(loose_key, classes), strict=True))
        self.classes = set(self.values())

    def __missing__(self, cell: str) -> str:
        if (key := self.get(name := cell.strip())) is None:
            key = loose_key(name)
            key = self[cell] = key if key in self.classes else group_key(name)
        return key


def read_taxonomy(file: Path, classes: list[str], depth: int) -> Mask:
    """Names match in any letter case. Rows of other classes are left out, and so are a title and a header."""
    key_of, lines = _Keys(classes), read_lines(file)
    keys, known = [key_of[name] for name in classes], key_of.classes
    if len(known) < len(keys):
        raise InputError(
            f"a taxonomy cannot tell apart classes that differ only in letter case, as in {file}"
        )
    sample = lines[:: 1 + len(classes) // _SAMPLED]
    separator = max(
        (separator for separator in SEPARATORS if any(separator in line for _, line in sample)),
        key=lambda separator: _fit(_table(file, sample, separator, key_of), known),
        default=None,
    )
    table = [] if separator is None else _table(file, lines, separator, key_of)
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


def _table(file: Path, lines: Lines, separator: str, key_of: _Keys) -> Table:
    key = key_of.__getitem__
    return [(number, tuple(map(key, cells))) for number, cells in split_lines(file, lines, separator)]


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
            body, column = table[start + 1 :], {name: place for place, name in enumerate(header)}
            numbers = [number for number, _ in body]
            nodes, parents = _column(body, column[child[0]]), _column(body, column[above[0]])
            rows = [row for row in zip(numbers, nodes, parents, strict=True) if row[1]]
            if above[0] != "parent":
                return _once(file, [(number, node, (group,)) for number, node, group in rows])
            by_id = dict(zip(_column(body, column["id"]), nodes, strict=True)) if "id" in column else {}
            by_id.pop("", None)
            for number, _, parent in rows:
                if parent.isdecimal() and parent in classes and parent not in by_id:
                    cause = "may be a class or a group: if it is a group, use the header class,group"
                    raise line_error(file, number, f"the parent {parent} {cause}")
            return _once(file, [(number, node, by_id.get(parent, parent)) for number, node, parent in rows])
    return None


def _column(table: Table, place: int) -> list[str]:
    return [cells[place] if place < len(cells) else "" for _, cells in table]


def _paths(file: Path, table: Table, classes: set[str]) -> dict[str, Any]:
    firsts = [cells[0] for _, cells in table if _NUMBERED.match(cells[0])]
    if len(table) / 2 < len(firsts) == len(set(firsts)):  # An index, or an id before each path.
        table = [(number, (_NUMBERED.sub("", cells[0]), *cells[1:])) for number, cells in table]
    paths = [
        (number, path, cells.index(path[0]))
        for number, cells in table
        if (path := cells if all(cells) else tuple(filter(None, cells)))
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
    places: dict[str, Any] = {}
    for number, node, place in rows:
        if places.setdefault(node, place) != place:
            earlier = next(number for number, other, _ in rows if other == node)
            raise line_error(file, number, f"{node!r} has another place on line {earlier}")
    return places
