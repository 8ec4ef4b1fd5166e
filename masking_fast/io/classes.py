"""Which classes the data has, and which of them a written label means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import torch
from torch import Tensor

from masking_fast._base.errors import InputError, nearest_names
from masking_fast.io.tables import LABEL_HEADERS, Rows, header_of, line_error, read_lines

_WHOLE_NUMBER = re.compile(r"0*(\d{1,18})(?:[.,]0+)?")
_WITH_EXPONENT = re.compile(r"\d(?:\.\d{1,18})?[eE]\+0\d")  # as numpy.savetxt writes any number
_HEADERS = {*LABEL_HEADERS, "labels", "classes", "categories", "name", "names", "classname", "classnames"}


def read_classes(file: Path) -> list[str]:
    """One name on each line, in the order of the numbers that labels use."""
    lines: dict[str, int] = {}
    for number, line in read_lines(file):
        name = unicodedata.normalize("NFC", line.strip().strip('"'))
        if lines.setdefault(name, number) != number:
            raise line_error(file, number, f"{name!r} is on line {lines[name]} too")
    return list(lines)


def refuse_header(file: Path, classes: list[str], largest_label: int) -> None:
    """A header would shift the name of every class that is labelled by number, and leave the last unused."""
    looks_so = classes[0].startswith("#") or header_of(classes[0], ",")[0] in _HEADERS
    if looks_so and largest_label < len(classes) - 1:
        raise InputError(
            f"{file} seems to start with a header, as no sample has its last class: remove the line "
            f"{classes[0]!r}, or rename it if it is a class"
        )


def shared_classes(train: Rows, test: Rows) -> list[str]:
    """The labels that both lists use. One that stands in a single list is more likely a slip than a class."""
    in_train, in_test = _by_key(set(train.labels)), _by_key(set(test.labels))
    for rows, other, own, theirs in ((train, test, in_train, in_test), (test, train, in_test, in_train)):
        if stray := {name for key in own.keys() - theirs.keys() for name in own[key]}:
            row = next(row for row, label in enumerate(rows.labels) if label in stray)
            advice = "if it is a class, name all classes in a classes.txt"
            raise rows.error(
                row, f"unknown class {rows.labels[row]!r}, which {other.file} never uses: {advice}"
            )
    classes = []
    for key, names in in_train.items():
        both = sorted(set(names) & set(in_test[key]))
        if len(both) > 1 and not key.isdecimal():
            raise InputError(
                f"{train.file} and {test.file} both use {both[0]!r} and {both[1]!r}, which may be one class "
                "or two: name all classes in a classes.txt"
            )
        classes.append(min(both or in_test[key], key=lambda name: (len(name), name)))
    return in_order(classes)


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted as text or, if all are whole numbers, as numbers."""
    names = sorted(names)
    return sorted(names, key=Decimal) if all(name.isdecimal() for name in names) else names


def number_labels(rows: Rows, classes: list[str]) -> Tensor:
    """A label is a class's name in any letter case or, where no name is a number, its number from 0."""
    number_of = {name: number for number, name in enumerate(classes)}
    inexact = {*rows.labels} - number_of.keys()
    loose = _by_key(classes) if inexact else {}
    if inexact and not any(key.isdecimal() for key in loose):
        loose |= {str(number): [name] for name, number in number_of.items()}
    for label in inexact:
        if len(matches := loose.get(loose_key(label), [])) == 1:
            number_of[label] = number_of[matches[0]]
    try:
        return torch.tensor([number_of[label] for label in rows.labels])
    except KeyError as error:
        [label] = error.args
        nearest = loose.get(loose_key(label)) or nearest_names(label, classes, 1)
        hint = (
            f"did you mean {' or '.join(map(repr, nearest))}?"
            if nearest
            else f"the data has {len(classes)} classes"
        )
        if any(separator in label for separator in ",;\t"):
            hint = "if the table has more columns, name two of them path and label in a header"
        raise rows.error(rows.labels.index(label), f"unknown class {label!r}: {hint}") from None


def loose_key(label: str) -> str:
    """The same for all the ways to write one name or number."""
    if label[:1].isdecimal():
        plain = f"{Decimal(label):f}" if _WITH_EXPONENT.fullmatch(label) else label
        if number := _WHOLE_NUMBER.fullmatch(plain):
            return number[1]
    if not label.isascii():  # Our tables escape the bytes of a folder's name that are not UTF-8.
        label = unicodedata.normalize("NFC", label).encode(errors="backslashreplace").decode()
    return " ".join(label.casefold().split())


def group_key(group: str) -> str:
    """Looser still, since no list of groups can show that one is misspelt."""
    return loose_key(unicodedata.normalize("NFKC", group).removesuffix("."))


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(names):
        groups[loose_key(name)].append(name)
    return dict(groups)
