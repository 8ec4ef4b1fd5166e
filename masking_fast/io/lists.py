"""Tables of samples and their labels."""

import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from masking_fast._base.errors import InputError
from masking_fast.io.tables import SEPARATORS, Table, column_key, from_text, is_index, trimmed
from masking_fast.io.text import line_error, read_lines

# HEIC is listed though Pillow cannot read it, so that such photos are reported, not left out.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
ID_COLUMNS = ("imageid", "sampleid", "id")
SAMPLE_COLUMNS = (  # in order of preference
    *("path", "filepath", "imagepath", "imgpath", "filename", "fname", "imagefile", "imagename", "file"),
    *("image", "img", "photo", "sample", *ID_COLUMNS),
)
LABEL_COLUMNS = (
    *("label", "given", "class", "category", "target", "labels", "givenlabel", "noisylabel", "labelid"),
    *("labelname", "classid", "classindex", "classname", "categoryid", "y"),
)
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
TEXT_COLUMNS = ("text", "sentence", "review", "question", "tweet", "content", "document", "body")
NAME_THE_COLUMNS = "name them with --sample-column and --label-column"

_EITHER_CASE = (*IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES))
_IMAGE = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
# With no header, a path ends at its last image suffix, so it may hold separators.
_PATH_AND_LABEL = re.compile(rf'[{SEPARATORS}]*"?(.*{_IMAGE})"?(?:[{SEPARATORS}]+(.*))?', re.IGNORECASE)


class Columns(NamedTuple):
    """The names that the user gives to a table's columns. If not `required`, a table may lack them."""

    sample: str | None = None
    label: str | None = None
    required: bool = True

    def keys(self) -> set[str]:
        return {column_key(name) for name in (self.sample, self.label) if name}

    def are_in(self, header: Collection[str]) -> bool:
        return self.keys() <= {*header}


@dataclass
class Rows:
    """Samples and labels as they are written, and the line of each. Class folders have no lines.

    `header` has the keys of the columns, and `splits` the cells of a column that assigns rows to splits.
    """

    file: Path
    paths: list[str]
    labels: list[str]
    lines: Sequence[int]
    header: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def error(self, row: int, problem: str) -> InputError:
        if not self.lines:
            return InputError(f"{self.file}: {problem}")
        if row == 0 and not self.header:
            problem += f". If this line names the columns, {NAME_THE_COLUMNS}"
        return line_error(self.file, self.lines[row], problem)

    def select(self, rows: Sequence[int]) -> "Rows":
        paths, labels = [self.paths[row] for row in rows], [self.labels[row] for row in rows]
        lines = array("I", (self.lines[row] for row in rows))
        return replace(self, paths=paths, labels=labels, lines=lines, splits=[])

    def first_rows(self, names: list[str], labels: Sequence[object]) -> dict[str, int]:
        """The first row of each name. A name may come twice, but not with two labels."""
        first: dict[str, int] = {}
        for row, name in enumerate(names):
            earlier = first.setdefault(name, row)
            if labels[earlier] != labels[row]:
                raise self.error(row, f"{self.paths[row]} has another label on line {self.lines[earlier]}")
        return first


def read_list(file: Path, columns: Columns | None = None, classes: Collection[str] | None = None) -> Rows:
    """Read by the columns' names or, with no header, as a path and a label on each line.

    Given the `classes`, as an audit is, a file may hold labels alone. Its samples are then its row numbers.
    """
    columns, known = columns or Columns(), {column_key(name) for name in classes or ()}
    named = columns.keys()
    label_names = named | ({*LABEL_COLUMNS} - known)

    def is_header(cells: list[str], below: list[list[str]]) -> bool:
        keys = {*map(column_key, cells)}
        has_names = keys & label_names or (len(cells) > 1 and keys & {*SAMPLE_COLUMNS})
        nameless = cells in (["", "0"], ["", "x"]) or (cells == ["x"] and "x" not in known)
        return bool(has_names or nameless) and not any(map(_is_image, cells))

    table = Table(file, is_header, lambda cells: any(map(_is_image, cells[:-1])))
    lines, labels = array("I"), dict[str, str]()
    rows = Rows(file, [], [], lines, table.names)
    table.refuse_data_in_title(lambda cells: any(map(_is_image, cells)))
    if named and columns.required and not table.header and table.top:
        raise _unrecognised(table, *table.top[0])
    found = (
        _named(table, columns, rows, classes is not None) if table.header else _plain(table, rows, classes)
    )
    for line, path, label in found:
        if not path or not label:
            raise line_error(file, line, f"{path} has no label" if path else "there is no path")
        rows.paths.append(_with_slashes(path) if path[0] == "." or "\\" in path else path)
        rows.labels.append(labels.setdefault(label, label))  # One string for each class saves memory.
        lines.append(line)
    if not rows.paths:
        raise InputError(f"{file} has a header and no rows")
    return rows


def read_paths(file: Path) -> Rows:
    """A path alone on each line."""
    paths, lines, padding = [], array("I"), SEPARATORS + '"\ufeff\r\n'
    for number, line in read_lines(file):
        if (path := line.strip(padding)) and line[:2] != "# ":
            paths.append(_with_slashes(path))
            lines.append(number)
    if not paths:
        raise InputError(f"{file} is empty")
    return Rows(file, paths, [], lines, header=["path"])


def as_listed(path: str) -> str:
    """A file's path as it comes back from a table, where a backslash parts folders and all is UTF-8."""
    return _with_slashes(path if path.isascii() else path.encode(errors="backslashreplace").decode())


def _with_slashes(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./")


def _is_image(cell: str) -> bool:
    return cell.rstrip().lower().endswith(IMAGE_SUFFIXES)


def _named(table: Table, columns: Columns, rows: Rows, any_sample: bool) -> Iterator[tuple[int, str, str]]:
    sample, label = _find_columns(table, columns, any_sample)
    split, width = table.column({*SPLIT_COLUMNS} - {table.names[label]}), len(table.header)
    text = next((table.names.index(n) for n in TEXT_COLUMNS if any_sample and n in table.names), None)
    used = sample, label, split, text  # An audit's report shows the texts.
    if ignored := [
        name for place, name in enumerate(table.header) if table.names[place] and place not in used
    ]:
        rows.notes.append(
            f"the labels in {table.file} are its column {table.header[label]!r}; "
            f"not read: {', '.join(map(repr, ignored))}"
        )
    for number, (line, cells) in enumerate(table.rows()):
        if len(cells) != width:
            cells = _fitted(table, line, cells, sample)
        if split is not None:
            rows.splits.append(cells[split])
        yield line, str(number) if sample is None else cells[sample], cells[label]


def _fitted(table: Table, line: int, cells: list[str], sample: int | None) -> list[str]:
    """One cell for each column. A file's name may have separators and no quotes."""
    width, cells = len(table.header), trimmed(cells)
    if len(cells) > width == 2 and sample == 0 and table.separator == " ":
        return [*_path_and_label(table, line, cells)]
    if len(cells) > width and sample is not None and _is_image(cells[last := sample + len(cells) - width]):
        cells[sample : last + 1] = [table.separator.join(cells[sample : last + 1])]
    return table.padded(line, cells)


def _find_columns(table: Table, columns: Columns, any_sample: bool) -> tuple[int | None, int]:
    """Of several columns of samples the likeliest is taken, but the labels are never guessed."""
    names = table.names
    sample, label = (
        table.column([column_key(name)]) if name else None for name in (columns.sample, columns.label)
    )
    if columns.required and ((columns.sample and sample is None) or (columns.label and label is None)):
        raise _unrecognised(table, table.line, table.header)
    if label is None and "".join(names) in ("0", "x"):  # pandas' and R's names for a column that has none
        label = len(names) - 1
    if label is None and ("label" in names or sum(name in LABEL_COLUMNS for name in names) == 1):
        label = table.column(["label"] if "label" in names else LABEL_COLUMNS)
    if sample is None:
        first = next((cells for _, cells in table.top if len(cells) == len(names)), [])
        images = [place for place, cell in enumerate(first) if _is_image(cell)]
        known = [table.column([name]) for name in SAMPLE_COLUMNS if name in names]
        only_ids = not {*names} & ({*SAMPLE_COLUMNS} - {*ID_COLUMNS})
        if only_ids and not images and not any_sample and {*names} & {*TEXT_COLUMNS}:
            raise table.error(
                "this is a table of texts, and train reads images or saved features: save a vector for "
                "each text in train.npy, or fit MaskingClassifier to the vectors in Python"
            )
        if only_ids and len(images) == 1:
            known = [*images]
        places = [place for place in known if place in images] or known
        sample = next((place for place in places if place != label), None)
    if label is None or (sample is None and not any_sample):
        raise _unrecognised(table, table.line, table.header)
    return sample, label


def _unrecognised(table: Table, line: int, header: list[str]) -> InputError:
    problem = (
        f"cannot tell which of the columns {', '.join(map(repr, header))} hold the samples and the labels"
    )
    return line_error(table.file, line, f"{problem}: {NAME_THE_COLUMNS}")


def _plain(table: Table, rows: Rows, classes: Collection[str] | None) -> Iterator[tuple[int, str, str]]:
    """Rows above the first image are a title, unless the last of them has the shape of a header."""
    texts = [table.whole(cells) for _, cells in table.top]
    first = next((place for place, text in enumerate(texts) if _PATH_AND_LABEL.fullmatch(text)), None)
    if classes is not None and first is None:
        known = {*map(column_key, classes)}
        parted = [text for text in texts if table.separator in text and column_key(text) not in known]
        if 2 * len(parted) <= len(texts):
            yield from (
                (line, str(n), table.whole(cells)) for n, (line, cells) in enumerate(table.rows(True))
            )
            return
    start = table.top[first][0] if first else 0
    if first:
        line, above = table.top[first - 1]
        width = len([*filter(None, above)])
        if table.separator == " ":  # A title has spaces too, and under any two words there is one reading.
            width *= width > 2 and all(len(trimmed(cells)) == width for _, cells in table.top[first:])
        if width > 1 and line == start - 1:
            raise _unrecognised(table, line, above)
        rows.notes.append(f"took what {table.file} has above line {start} for a title")
    indexed = table.separator != " " and is_index(
        [cells[0] if len(cells) > 2 and _is_image(cells[1]) else "" for _, cells in table.top[first:]]
    )
    for line, cells in table.rows(verbatim=True):
        if line < start:
            continue
        if indexed:
            cells = cells[1:] or cells
        if len(cells) == 2 and cells[0].endswith(_EITHER_CASE) and '"' not in cells[1]:
            yield line, cells[0].strip(), cells[1].strip().strip(SEPARATORS)
        else:
            yield line, *_path_and_label(table, line, cells)


def _path_and_label(table: Table, line: int, cells: list[str]) -> tuple[str, str]:
    text = table.whole(cells)
    if match := _PATH_AND_LABEL.fullmatch(text):
        path, label = match[1], (match[2] or "").strip().strip(SEPARATORS)
    else:
        path, label = cells[0].strip(), table.whole(cells[1:])
    if table.separator in label and table.separator != " " and label not in map(str.strip, cells):
        problem = f"{label!r} is several cells: quote it, or start the file with a header such as path,label"
        raise line_error(table.file, line, problem)
    return path, from_text(label.strip('"'))
