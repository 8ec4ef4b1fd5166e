"""The one reader and writer of tables. Lists, masks, taxonomies and class files say what the cells mean."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from masking_fast._base.errors import InputError
from masking_fast.io.text import line_error, read_lines

SEPARATORS = ",;\t| "
TOP_ROWS = 50  # These decide the separator, and hold any title and header.
_BLANK = SEPARATORS + "\u00a0\r\n"
_DOUBTFUL = _BLANK + "#"  # how a line that says nothing starts

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class Table:
    """A text file of rows, with a title and a header if it has them. Only its top is held in memory.

    The header is the first row that `is_header(cells, rows_below)` accepts under any separator, spaces being
    tried last. With none, the separator is the one under which `is_data(cells)` accepts the most rows.
    Where `separators` lacks the space, a header of two words may still use it, as R's `write.table` does.
    """

    def __init__(
        self,
        file: Path,
        is_header: Callable[[list[str], list[list[str]]], object],
        is_data: Callable[[list[str]], bool] = lambda cells: False,
        separators: str = SEPARATORS,
        comments: bool = True,
    ) -> None:
        self.file, self.comments = file, comments
        self.header: list[str] = []
        self.line = 0
        if all(self._says_nothing(line) for _, line in read_lines(file)):
            raise InputError(f"{file} is empty")
        tops = {separator: self._top(separator) for separator in dict.fromkeys(separators + " ")}
        quoted = {number for number, line in islice(read_lines(file), TOP_ROWS) if line.startswith('"')}
        headers = [
            (separator == " " and not row_names, line, -len(cells) - row_names, separator, row_names)
            for separator, top in tops.items()
            for place, (line, cells) in enumerate(top)
            if separator in separators or len(trimmed(cells)) == 2
            for below in [[cells for _, cells in top[place + 1 :]]]
            if _fits(cells, below, separator) and is_header(trimmed(cells), below)
            for row_names in [_has_row_names(trimmed(cells), below, line in quoted)]
        ]
        if headers:
            _, self.line, _, self.separator, row_names = min(headers)
            self.header = [""] * row_names + trimmed(dict(tops[self.separator])[self.line])
        else:
            fit = {s: [(is_data(cells), len(cells) > 1) for _, cells in tops[s]] for s in separators}
            self.separator = max(fit, key=lambda s: [sum(counts) for counts in zip(*fit[s], strict=True)])
        self.title = [row for row in tops[self.separator] if row[0] < self.line]
        self.top = [row for row in tops[self.separator] if row[0] > self.line]
        self.names = [column_key(cell) for cell in self.header]

    def rows(self, verbatim: bool = False) -> Iterator[Row]:
        """Those below the header. With `verbatim`, cells keep their spaces, so that they can be rejoined."""
        return self._rows(self.separator, self.line, verbatim)

    def select(self, *columns: int) -> Iterator[Row]:
        """These columns of each row."""
        for line, cells in self.rows():
            cells = cells if len(cells) == len(self.header) else self.padded(line, cells)
            yield line, [cells[column] for column in columns]

    def padded(self, line: int, cells: list[str]) -> list[str]:
        """A row with a cell for each column."""
        if any(cells[len(self.header) :]):
            problem = "there are more cells than columns: quote a name that has a separator"
            raise line_error(self.file, line, problem)
        return cells + [""] * (len(self.header) - len(cells))

    def whole(self, cells: list[str]) -> str:
        """A verbatim row as one cell, for a name that has a separator and no quotes."""
        return from_text(self.separator.join(trimmed(cells)).strip())

    def column(self, names: Collection[str]) -> int | None:
        """The one column that has any of these names."""
        found = [place for place, name in enumerate(self.names) if name in names]
        if len(found) > 1:
            first, second, *_ = (self.header[place] for place in found)
            raise self.error(f"the two columns {first!r} and {second!r} have the same meaning: rename one")
        return found[0] if found else None

    def refuse_data_in_title(self, is_data: Callable[[list[str]], bool]) -> None:
        for line, cells in self.title:
            if is_data(cells):
                raise line_error(self.file, line, f"this row stands above the header on line {self.line}")

    def error(self, problem: str) -> InputError:
        return line_error(self.file, self.line, problem)

    def _says_nothing(self, line: str) -> bool:
        return not line.strip(_BLANK) or (self.comments and line.startswith("# "))

    def _top(self, separator: str) -> list[Row]:
        top: list[Row] = []
        with suppress(InputError):  # The separator may be the wrong one. If not, `rows` raises it again.
            for row in self._rows(separator, 0, verbatim=False):
                top.append(row)
                if len(top) == TOP_ROWS:
                    break
        return top

    def _rows(self, separator: str, header_line: int, verbatim: bool) -> Iterator[Row]:
        start, text, spans = 0, "", False  # Of the row that is being parsed: its first line and its text.

        def lines() -> Iterator[str]:
            nonlocal start, text, spans
            header, left_out = None, "\ufeff " if separator == " " else "\ufeff"
            for number, line in read_lines(self.file):
                if text:
                    text, spans = text + line, True
                else:
                    line = line.lstrip(left_out)  # Files that were joined keep their marks and headers.
                    if line == header or (line[:1] in _DOUBTFUL and self._says_nothing(line)):
                        continue
                    start, text, spans = number, line, False
                    if number == header_line and not line.strip().isdecimal():
                        header = line
                yield line

        parse, in_quotes = (
            partial(csv.reader, delimiter=separator, skipinitialspace=not verbatim),
            f'"{separator}"',
        )
        try:
            for cells in parse(lines()):
                if spans:  # A stray quote must not swallow the rows below it.
                    next(parse(io.StringIO(text, newline=""), strict=True))
                if not verbatim:
                    if (
                        in_quotes not in text
                    ):  # Where names are in quotes, as ours are, spaces belong to them.
                        cells = [*map(str.strip, cells)]
                    if "'" in text:
                        cells = [*map(from_text, cells)]
                text = ""
                if start > header_line and any(cells):
                    yield start, cells
        except csv.Error as error:
            raise line_error(self.file, start, f"this is not valid CSV ({error}): check its quotes") from None


def column_key(name: str) -> str:
    """A column's name in lower case, with letters and digits only. One that pandas made up is blank."""
    return re.sub(r"^Unnamed: \d.*|[\W_]", "", name).casefold()


def trimmed(cells: list[str]) -> list[str]:
    """Without the blank cells that a spreadsheet pads a row with."""
    return cells[: max((place + 1 for place, cell in enumerate(cells) if cell.strip()), default=0)]


def is_index(cells: list[str]) -> bool:
    """Whether they count from 0, as pandas numbers rows, or from 1, as R does."""
    return any(cells == [str(start + row) for row in range(len(cells))] for start in (0, 1))


def _has_row_names(header: list[str], below: list[list[str]], quoted: bool) -> bool:
    """R's `write.table` numbers the rows in a first column, and leaves that out of the header.

    A subset keeps its old numbers. Those pass only under a header in quotes, which R writes by default.
    """
    firsts = [cells[0] for cells in below if len(cells) == len(header) + 1]
    numbered = is_index(firsts) or (quoted and all(map(str.isdecimal, firsts)))
    return numbered and len({*firsts}) == len(below) and any(cells[-1] for cells in below)


def _fits(cells: list[str], below: list[list[str]], separator: str) -> bool:
    """Whether a row has the shape of a header of those below it. A title may have a header's words."""
    header, widths = trimmed(cells), [len(trimmed(row)) for row in below]
    if separator == " " and len(header) > 2:
        return 2 * sum(width - len(header) in (0, 1) for width in widths) >= len(below)
    return len(header) < 2 or 2 * sum(len(row) > 1 for row in below) >= len(below) - 1


def table_bytes(header: str, rows: Iterable[Iterable[str | float]]) -> bytes:
    """UTF-8, with every name in quotes and safe to open in a spreadsheet. A header of "" is left out."""
    text = io.StringIO(newline="")
    text.write(header and f"{header}\n")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula. Reading a table undoes it."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and as_text(cell[1:]) == cell else cell
