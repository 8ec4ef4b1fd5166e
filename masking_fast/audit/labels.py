"""The audit's labels as text: one for each row of the outputs, with or without the sample's name."""

from collections.abc import Collection
from pathlib import Path

from masking_fast.io.classes import loose_key
from masking_fast.io.tables import (
    COMMENT,
    LABEL_HEADERS,
    MOST_TITLE_LINES,
    NAMES_AN_IMAGE,
    PATH_HEADERS,
    SEPARATORS,
    Lines,
    Rows,
    from_text,
    header_of,
    line_error,
    read_lines,
    read_table,
    split_lines,
)

_PARTS_COLUMNS = SEPARATORS.replace(" ", "")


def read_labels(file: Path, classes: Collection[str]) -> Rows:
    """A label on each line, a table with a column of labels, or samples and their labels.

    `classes` are the names, if there are any. A name may hold a separator, or be the word of a header.
    """
    known = {*map(loose_key, classes)}
    lines = [row for row in read_lines(file) if not row[1].startswith(COMMENT) or loose_key(row[1]) in known]
    labels = _column(file, lines, known)
    if labels is None:
        labels = [(number, from_text(line.strip().strip('"'))) for number, line in lines]
        parted = [label for _, label in labels if any(separator in label for separator in SEPARATORS)]
        if sum(loose_key(label) not in known for label in parted) > len(labels) / 2:
            return read_table(file)
    if blank := [number for number, label in labels if not label]:
        raise line_error(file, blank[0], "there is no label")
    samples = [str(row) for row in range(len(labels))]
    return Rows(file, samples, [label for _, label in labels], [number for number, _ in labels])


def _column(file: Path, lines: Lines, known: set[str]) -> Lines | None:
    """The labels under a header, if the samples have no names."""
    top = [line for _, line in lines[:MOST_TITLE_LINES]]
    if any(map(NAMES_AN_IMAGE.search, top)):
        return None
    for start, line in enumerate(top):
        separator = max(_PARTS_COLUMNS, key=line.count)
        header = header_of(line, separator)
        names = [name for name in LABEL_HEADERS if name in header and (name not in known or header[1:])]
        if not names or (start and names[0] in known):
            continue
        if {*header} & {*PATH_HEADERS} or names[0] in known:
            return None
        if header.count(names[0]) > 1:
            raise line_error(file, lines[start][0], f"two columns are named {names[0]!r}")
        column, body = header.index(names[0]), [row for row in lines[start + 1 :] if row[1] != line]
        labels = []
        for number, cells in split_lines(file, body, separator):
            if len(header) == 1:  # A name may then have a comma and no quotes.
                cells = [separator.join(cells)]
            if any(cell.strip() for cell in cells[len(header) :]):
                raise line_error(file, number, "there are more cells than the header has columns")
            labels.append((number, from_text("".join(cells[column : column + 1]).strip())))
        return labels
    return None
