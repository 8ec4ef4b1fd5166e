"""Which classes the data has, and which of them a written label means."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import torch
from torch import Tensor

from masking_fast._base.errors import InputError, nearest_names
from masking_fast.io.lists import LABEL_COLUMNS, Rows
from masking_fast.io.tables import Table, column_key
from masking_fast.io.text import line_error

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}  # as R, spreadsheets, pandas and SQL write a blank
NO_GROUP = {"", "-", "none", *MISSING}
NAME_COLUMNS = {"name", "names", "class", "classes", "classname", "classnames", "label", "labels", "category"}
NUMBER_COLUMNS = {"id", "index", "idx", "number", "classid", "classindex", "labelid"}
HEADER_WORDS = {*NAME_COLUMNS, *LABEL_COLUMNS, "categories", "x", "0"}
NAME_THE_CLASSES = "name all classes in a classes.txt"
_WHOLE_NUMBER = re.compile(r"0*(\d{1,18})(?:[.,]0+)?")
_WITH_EXPONENT = re.compile(r"\d(?:\.\d{1,18})?[eE]\+0\d")  # as numpy.savetxt writes any number
# After a path and a space: a number and more numbers, or a label and its split.
_SEVERAL_CELLS = re.compile(r"\d+(\s+[-+.\de]+)+|.*\s(train|val|valid|validation|test)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")  # or a whole number with three decimals


def read_classes(file: Path) -> list[str]:
    """In the order of the numbers that labels use: one name a line, or a table of numbers and names."""

    def is_header(cells: list[str], below: list[list[str]]) -> bool:
        keys = {*map(column_key, cells)}
        return (
            len(cells) > 1
            and bool(keys & HEADER_WORDS)
            and bool(keys & NUMBER_COLUMNS or not column_key(cells[0]))
            and not cells[0].isdecimal()
        )

    table = Table(file, is_header, separators=",;\t", comments=False)
    if not table.header:
        named = [(line, table.whole(cells)) for line, cells in table.rows(verbatim=True)]
    else:
        number, name = table.column(NUMBER_COLUMNS), table.column(HEADER_WORDS - NUMBER_COLUMNS)
        if name is None:
            raise table.error("there is no column of names: call it name")
        rows = list(table.select(name, name if number is None else number))
        if number is not None:
            by_number = {loose_key(cells[1]): (line, cells) for line, cells in rows}
            if by_number.keys() != {*map(str, range(len(rows)))}:
                raise table.error(f"the column {table.header[number]!r} must count the classes from 0")
            rows = [by_number[str(place)] for place in range(len(rows))]
        named = [(line, cells[0]) for line, cells in rows]
    lines: dict[str, int] = {}
    for line, text in named:
        if lines.setdefault(text := unicodedata.normalize("NFC", text), line) != line:
            raise line_error(file, line, f"{text!r} is on line {lines[text]} too")
    return list(lines)


def looks_like_header(name: str) -> bool:
    return name.startswith("#") or column_key(name) in HEADER_WORDS


def unused_classes(file: Path, classes: list[str], labels: Tensor, by_number: bool) -> list[str]:
    """A note of the classes with no sample. A header would leave one such, and shift numbered labels."""
    unused = [classes[number] for number in (labels.bincount(minlength=len(classes)) == 0).nonzero()[:, 0]]
    shifted = by_number and unused[-1:] == classes[-1:]
    advice = f"remove the line {classes[0]!r} if it is a header, which would shift every name"
    if shifted and looks_like_header(classes[0]) and classes[1:2] != ["1"]:
        raise InputError(f"{file} seems to start with a header, as its last class has no sample: {advice}")
    note = f"{len(unused):,} class(es) in {file} have no sample, such as {unused[-1]!r}" if unused else ""
    return [note + f": {advice}" * shifted] if unused else []


def listed_classes(*lists: Rows) -> list[str]:
    """The labels that all the lists use. One that another list lacks is more likely a slip than a class."""
    counts = [Counter(rows.labels) for rows in lists]
    if not lists[0].header and all(map(_SEVERAL_CELLS.fullmatch, counts[0])):
        problem = (
            f"{lists[0].labels[0]!r} seems to be several columns: name them in a header, such as path label"
        )
        raise line_error(lists[0].file, lists[0].lines[0], f"{problem} split, or {NAME_THE_CLASSES}")
    spellings = [_by_key(count) for count in counts]
    for rows, own in zip(lists, spellings, strict=True):
        for other, theirs in zip(lists, spellings, strict=True):
            if stray := {name for key in own.keys() - theirs.keys() for name in own[key]}:
                row = next(row for row, label in enumerate(rows.labels) if label in stray)
                problem = f"unknown class {rows.labels[row]!r}, which {other.file} never uses"
                raise rows.error(row, f"{problem}: if it is a class, {NAME_THE_CLASSES}")
    first, classes = lists[0], []
    for key, names in spellings[-1].items():
        if len(lists) > 1:
            common = [name for name in names if name in counts[0]]
        elif key in MISSING:
            problem = f"{names[0]!r} seems to mark a missing label: if it is a class, {NAME_THE_CLASSES}"
            raise first.error(first.labels.index(names[0]), problem)
        else:  # A rare spelling is a slip.
            common = [name for name in names if 4 * counts[0][name] > max(map(counts[0].__getitem__, names))]
        common = [*{unicodedata.normalize("NFC", name): name for name in common}.values()]
        if len(common) > 1 and (not key.isdecimal() or any(map(_THOUSANDS.fullmatch, common))):
            raise InputError(
                f"{first.file} has {common[0]!r} and {common[1]!r}, which may be one class or two: "
                + NAME_THE_CLASSES
            )
        classes.append(min(common or names, key=lambda name: (len(name), name)))
    return in_order(classes)


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted as text or, if all are whole numbers, as numbers."""
    names = sorted(names)
    return sorted(names, key=Decimal) if all(name.isdecimal() for name in names) else names


def number_labels(rows: Rows, classes: list[str]) -> Tensor:
    """A label is a class's name in any letter case or, where no name is a number, its number from 0."""
    number_of = {name: number for number, name in enumerate(classes)}
    inexact = [label for label in dict.fromkeys(rows.labels) if label not in number_of]
    loose = _by_key(classes) if inexact else {}
    if inexact and not any(key.isdecimal() for key in loose):
        loose |= {str(number): [name] for name, number in number_of.items()}
    for label in inexact:
        matches = loose.get(loose_key(label), [])
        if _THOUSANDS.fullmatch(label):
            matches = [*matches, *loose.get(f"{loose_key(label)}000", [])]
        if len(matches) != 1:
            nearest = " or ".join(map(repr, matches or nearest_names(label, classes, 1)))
            hint = f"did you mean {nearest}?" if nearest else f"the data has {len(classes):,} classes"
            raise rows.error(rows.labels.index(label), f"unknown class {label!r}: {hint}")
        number_of[label] = number_of[matches[0]]
    return torch.tensor([number_of[label] for label in rows.labels], dtype=torch.long)


def loose_key(label: str) -> str:
    """The same for all the ways to write one name or number."""
    if (label := label.strip())[:1].isdecimal():
        plain = f"{Decimal(label):f}" if _WITH_EXPONENT.fullmatch(label) else label
        if number := _WHOLE_NUMBER.fullmatch(plain):
            return str(int(number[1]))
    if not label.isascii():  # Our tables escape the bytes of a folder's name that are not UTF-8.
        label = unicodedata.normalize("NFC", label).encode(errors="backslashreplace").decode()
    return " ".join(label.casefold().split())


def group_key(group: str) -> str:
    """Looser still, since no list of groups can show that one is misspelt. It is "" for no group."""
    key = loose_key(unicodedata.normalize("NFKC", group).strip().removesuffix("."))
    return "" if key in NO_GROUP else key


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(names):
        groups[loose_key(name)].append(name)
    return dict(groups)
