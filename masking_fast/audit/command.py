"""`masking-fast audit`."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from masking_fast._base.errors import InputError
from masking_fast.audit import outputs
from masking_fast.audit.findings import audit_labels, class_axis
from masking_fast.audit.report import Subject
from masking_fast.data import arrays
from masking_fast.data.structures import MASKS, mask_by_name_or_file
from masking_fast.io import mask_files
from masking_fast.io.answers import read_checked
from masking_fast.io.classes import looks_like_header, loose_key, number_labels, read_classes
from masking_fast.io.lists import TEXT_COLUMNS, Columns, Rows, read_list
from masking_fast.io.locks import holding
from masking_fast.io.tables import Table, column_key
from masking_fast.io.text import line_error


def run_audit(
    logits: Path,
    labels: Path,
    out: Path,
    mask: str | None,
    trained_with: str,
    class_file: Path | None,
    data: Path | None,
    columns: Columns,
    checked: Path | None,
) -> str:
    """Returns a summary."""
    _require_unused(out)
    stored = arrays.open_array(logits, ("logits", "probabilities", "outputs"))
    scores = arrays.FloatTable(stored, logits, nested=True)
    names = [] if class_file is None else read_classes(class_file)
    table = None
    if labels.suffix.lower() not in arrays.SUFFIXES:
        table = _in_row_order(read_list(labels, columns, names))
    given: Any = arrays.open_array(labels, ("labels",)) if table is None else None
    width = scores.shape[class_axis(scores.shape, given.shape if table is None else (len(table.paths),))]
    count, picture = stored.size // width, _pictures(data, table)
    classes = names or _numbered_classes(mask, table, width)
    if len(classes) == width + 1 and looks_like_header(classes[0]):
        classes = classes[1:]
    if len(classes) != width:
        raise InputError(f"{logits} has {width:,} classes, and {class_file} names {len(classes):,}")
    if table is not None and not table.header and len(table.labels) == count + 1:
        advice = f"if this one is a header, as pandas writes, pass --label-column {table.labels[0]}"
        raise line_error(
            labels, table.lines[0], f"there are {count + 1:,} labels for {count:,} rows: {advice}"
        )
    if table is not None:
        given = number_labels(table, classes)
    numbers = arrays.class_numbers(
        str(labels), given.ravel() if stored.ndim > 2 else given, count, width, padded=True
    )
    if table is None and names and _could_be_names(numbers, classes):
        raise InputError(
            f"the numbers in {labels} may be columns of the logits, or the names in {class_file}: give the "
            "labels as text if they are names, and leave out --classes if they are columns"
        )
    flips = None if mask is None else mask_by_name_or_file(mask, classes)
    samples: Sequence[Any] = range(count) if table is None else table.paths
    true = None if checked is None else read_checked(checked, samples, classes)

    with holding(out):
        _require_unused(out)  # Another audit may have ended since.
        findings = audit_labels(
            scores, given, flips, trained_with=trained_with, classes=classes, checked=true
        )
        outputs.save(findings, out, Subject(labels.name, classes, samples, picture, partial(_texts, table)))
    added, dropped = int(findings.advice.add.sum()), int(findings.advice.drop.sum())
    notes = [*table.notes, *_missing_pictures(data, table)] if table else []
    return "".join(f"note: {note}\n" for note in notes) + (
        f"{len(findings.suspects):,} labels: {outputs.summary(findings, out)}\n"
        f"advice: allow {added:,} more flips, and drop {dropped:,}\n"
        f"saved in {out}: {', '.join(outputs.FILES)}"
    )


def _in_row_order(table: Rows) -> Rows:
    """A column `sample` of row numbers, as in suspects.csv, gives each label's row of the outputs."""
    if "sample" not in table.header:
        return table
    line_of = {loose_key(sample.rpartition("/")[2]): row for row, sample in enumerate(table.paths)}
    numbers = [*map(str, range(len(table.paths)))]
    if line_of.keys() == {*numbers}:
        return table.select([line_of[number] for number in numbers])
    if {"suggested", "score"} <= {*table.header}:
        raise InputError(
            f"{table.file} is sorted by score, and its samples are not the row numbers of the outputs: "
            "give the labels in the order of the outputs"
        )
    return table


def _could_be_names(labels: Tensor, classes: list[str]) -> bool:
    """Whether each label is also the name of a class, and some that of another class than its column's."""
    column_of = {loose_key(name): column for column, name in enumerate(classes)}
    used = labels[labels >= 0].unique().tolist()
    as_names = [column_of.get(str(label)) for label in used]
    return None not in as_names and as_names != used


def _require_unused(out: Path) -> None:
    if present := [name for name in outputs.FILES if os.path.lexists(out / name)]:
        raise InputError(f"{out} already holds {', '.join(present)}: choose another --out")


def _pictures(data: Path | None, table: Rows | None) -> Callable[[int], bytes | None]:
    if data is None:
        return lambda row: None
    from masking_fast.data.images import thumbnail  # of the extra `train`

    if table is None:
        raise InputError("--data needs the images' paths: give --labels as a table of path,label")
    if not data.is_dir():
        raise InputError(f"--data {data} is not a folder")
    return lambda row: thumbnail(str(data / table.paths[row]))


def _missing_pictures(data: Path | None, table: Rows) -> Iterator[str]:
    if data is not None and not any(os.path.isfile(data / path) for path in table.paths):
        yield f"the report has no pictures, as --data has none of the files, such as {data / table.paths[0]}"


def _texts(labels: Rows | None, rows: list[int]) -> dict[int, str]:
    """From the table's column of texts, if it has one. It is read again, as all its texts may be many."""
    if labels is None or not (names := [name for name in TEXT_COLUMNS if name in labels.header]):
        return {}
    table = Table(labels.file, lambda cells, below: names[0] in map(column_key, cells) and len(cells) > 1)
    if names[0] not in table.names:
        return {}
    row_on, column = {labels.lines[row]: row for row in rows}, table.names.index(names[0])
    return {row_on[line]: "".join(cells[column:][:1]) for line, cells in table.rows() if line in row_on}


def _numbered_classes(mask: str | None, table: Rows | None, width: int) -> list[str]:
    """Names need a file that lists them all, as only that says in which order the logits have them."""
    problem = "the classes have names, such as {!r}: list them in order, in --classes"
    if table is not None:
        for label in dict.fromkeys(table.labels):
            if not loose_key(label).isdecimal():
                raise table.error(table.labels.index(label), problem.format(label))
    if mask and mask not in MASKS and Path(mask).exists():
        for name in mask_files.read(Path(mask), None).classes:
            if not loose_key(name).isdecimal():
                raise InputError(f"{mask}: {problem.format(name)}")
    return [str(number) for number in range(width)]
