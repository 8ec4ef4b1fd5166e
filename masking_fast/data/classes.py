"""Which classes the data has, and which of them a written label means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

import torch
from torch import Tensor

from masking_fast.data.errors import InputError
from masking_fast.data.tables import Rows, line_error, read_lines

_WHOLE_NUMBER = re.compile(r"0*(\d{1,18})(?:[.,]0+)?")


def read_classes(file: Path) -> list[str]:
    """One name on each line, in the order of the numbers that labels use."""
    lines: dict[str, int] = {}
    for number, line in read_lines(file):
        name = unicodedata.normalize("NFC", line.strip().strip('"'))
        if lines.setdefault(name, number) != number:
            raise line_error(file, number, f"{name!r} is on line {lines[name]} too")
    return list(lines)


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
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def number_labels(rows: Rows, classes: list[str]) -> Tensor:
    """A label is a class's name in any letter case or, where no name is a number, its number from 0."""
    number_of = {name: number for number, name in enumerate(classes)}
    loose = _by_key(classes)
    if not any(key.isdecimal() for key in loose):
        loose |= {str(number): [name] for name, number in number_of.items()}
    for label in dict.fromkeys(rows.labels).keys() - number_of.keys():
        if len(matches := loose.get(loose_key(label), [])) == 1:
            number_of[label] = number_of[matches[0]]
    try:
        return torch.tensor([number_of[label] for label in rows.labels])
    except KeyError as error:
        [label] = error.args
        nearest = loose.get(loose_key(label)) or get_close_matches(label, classes, n=1)
        hint = (
            f"did you mean {' or '.join(map(repr, nearest))}?"
            if nearest
            else f"the data has {len(classes)} classes"
        )
        if any(separator in label for separator in ",;\t"):
            hint = "if the table has more columns, name two of them path and label in a header"
        raise rows.error(rows.labels.index(label), f"unknown class {label!r}: {hint}") from None


def loose_key(label: str) -> str:
    number = _WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else " ".join(unicodedata.normalize("NFC", label).casefold().split())


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(names):
        groups[loose_key(name)].append(name)
    return dict(groups)
