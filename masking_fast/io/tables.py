"""Text files that list images and their labels, as programs write them and as people save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from masking_fast._base.errors import InputError
from masking_fast.io.text import read_text

# HEIC is listed though Pillow cannot read it, so that such photos are reported, not left out.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "sample", "id")
LABEL_HEADERS = ("label", "given", "class", "category", "target")
SEPARATORS = ",;\t| "
COMMENT = "# "
MOST_TITLE_LINES = 50
LONGEST_PROBLEM = 600  # characters of a message, which may quote a line of any length

Lines = list[tuple[int, str]]  # each line's number and text
Table = list[tuple[int, list[str]]]  # each line's number and cells

_IMAGE = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
NAMES_AN_IMAGE = re.compile(rf'{_IMAGE}(?:["{SEPARATORS}]|$)', re.IGNORECASE)
# With no header, a path ends at its last image suffix. So it may hold separators, and so may the label.
_PATH_AND_LABEL = re.compile(rf'"?(.*{_IMAGE})"?(?:[{SEPARATORS}]+"?(.*?)"?)?', re.IGNORECASE)
_TWO_WORDS = re.compile(rf"([^{SEPARATORS}]+)(?:[{SEPARATORS}]+(.*))?")
_BLANK = SEPARATORS + "\u00a0"


@dataclass
class Rows:
    """Paths and labels as they are written, and the line of each. Class folders have no lines."""

    file: Path
    paths: list[str]
    labels: list[str]
    lines: list[int]

    def error(self, row: int, problem: str) -> InputError:
        return (
            line_error(self.file, self.lines[row], problem)
            if self.lines
            else InputError(f"{self.file}: {problem}")
        )

    def select(self, rows: list[int]) -> "Rows":
        columns = self.paths, self.labels, self.lines
        return Rows(self.file, *([column[row] for row in rows] for column in columns))  # type: ignore[arg-type, misc]

    def first_rows(self, names: list[str], labels: Sequence[object]) -> dict[str, int]:
        """The first row of each name. A name may come twice, but not with two labels."""
        first: dict[str, int] = {}
        for row, name in enumerate(names):
            earlier = first.setdefault(name, row)
            if labels[earlier] != labels[row]:
                raise self.error(row, f"{self.paths[row]} has another label on line {self.lines[earlier]}")
        return first


def line_error(file: Path, line: int, problem: str) -> InputError:
    if len(problem) > LONGEST_PROBLEM:
        problem = f"{problem[: LONGEST_PROBLEM // 2]} ... {problem[-LONGEST_PROBLEM // 2 :]}"
    return InputError(f"{file}, line {line}: {problem}")


def read_lines(file: Path) -> Lines:
    """The lines that say something, with their numbers. A spreadsheet saves an empty row as separators."""
    lines = enumerate(read_text(file).split("\n"), start=1)
    said = [(number, line) for number, line in lines if line.replace('""', "").strip(_BLANK) or '"""' in line]
    if not said:
        raise InputError(f"{file} is empty")
    return said


def read_table(file: Path, labelled: bool = True) -> Rows:
    """A path on each line and, if `labelled`, a label. A title and a header may come first."""
    rows = Rows(file, [], [], [])
    for number, path, label in _cells(file, read_lines(file)):
        if not path:
            raise line_error(file, number, "there is no path")
        if labelled and not label:
            raise line_error(file, number, f"{path} has no label")
        rows.paths.append(path.replace("\\", "/").removeprefix("./"))
        rows.labels.append(label)
        rows.lines.append(number)
    if not rows.paths:
        raise InputError(f"{file} has a header and no rows")
    return rows


def table_bytes(header: str, rows: Iterable[Iterable[str | float]]) -> bytes:
    """UTF-8, with every name in quotes and safe to open in a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return f"{header}\n{text.getvalue()}".encode(errors="backslashreplace")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula. Reading a table undoes it."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and as_text(cell[1:]) == cell else cell


def _cells(file: Path, lines: Lines) -> Iterator[tuple[int, str, str]]:
    for start, (_, line) in enumerate(lines[:MOST_TITLE_LINES]):
        if NAMES_AN_IMAGE.search(line) and not line.startswith(COMMENT):
            return _plain_cells(lines, start)
        for separator in SEPARATORS:
            header = header_of(line, separator)
            # Words between spaces name columns only where they must. A title may have the same words.
            plain = separator == " " and not (len(header) == 2 and header[0] in LABEL_HEADERS)
            if {*header} & {*PATH_HEADERS} and {*header} & {*LABEL_HEADERS} and not plain:
                return _named_cells(file, lines, start, separator, header)
    return _plain_cells(lines, 0)


def header_of(line: str, separator: str) -> list[str]:
    """The names of the columns, if this line is a header, in lower case and with letters and digits only."""
    return [re.sub(r"[\W_]", "", cell).lower() for cell in _split(line[:1000], separator)]


def split_lines(
    file: Path, lines: Iterable[tuple[int, str]], separator: str
) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        try:
            yield number, _split(line, separator)
        except csv.Error as error:
            raise line_error(file, number, str(error)) from error


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.strip()
    if '"' not in line and separator != " ":
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _plain_cells(lines: Lines, start: int) -> Iterator[tuple[int, str, str]]:
    for number, line in islice(lines, start, None):
        line = line.strip(_BLANK)
        if not line.startswith(COMMENT) and (
            match := _PATH_AND_LABEL.fullmatch(line) or _TWO_WORDS.fullmatch(line)
        ):
            yield number, match[1], match[2] or ""


def _named_cells(
    file: Path, lines: Lines, start: int, separator: str, header: list[str]
) -> Iterator[tuple[int, str, str]]:
    found = [next(name for name in names if name in header) for names in (PATH_HEADERS, LABEL_HEADERS)]
    if twice := [name for name in found if header.count(name) > 1]:
        raise line_error(file, lines[start][0], f"two columns are named {twice[0]!r}")
    path, label = map(header.index, found)
    below = islice(lines, start + 1, None)
    body = (row for row in below if row[1] != lines[start][1] and not row[1].startswith(COMMENT))
    for number, cells in split_lines(file, body, separator):
        while len(cells) > len(header) and not cells[-1].strip():
            cells.pop()
        if (extra := len(cells) - len(header)) > 0:  # Separators in a file name that has no quotes.
            cells[path : path + extra + 1] = [separator.join(cells[path : path + extra + 1])]
            if not cells[path].strip().lower().endswith(IMAGE_SUFFIXES):
                raise line_error(file, number, f"there are {extra} more cell(s) than the header has columns")
        cells += [""] * (len(header) - len(cells))
        yield number, from_text(cells[path].strip()), from_text(cells[label].strip())
