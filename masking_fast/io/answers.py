"""Tables of labels that a person has checked: `sample,true`."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from masking_fast._base.errors import InputError, nearest_names
from masking_fast.io.classes import MISSING, loose_key, number_labels
from masking_fast.io.lists import SAMPLE_COLUMNS, Rows
from masking_fast.io.tables import Table, column_key

UNCHECKED = -100
TRUE_COLUMNS = {"true", "truelabel", "trueclass", "checked"}


def read_checked(file: Path, names: Sequence[str | int], classes: list[str]) -> Tensor:
    """The true class of each of the samples in `names`, and `UNCHECKED` where the table gives none."""
    rows, places = _filled_rows(file, classes), defaultdict(list)
    true = number_labels(rows, classes).tolist()
    first = rows.first_rows([_key(path) for path in rows.paths], true)
    for place, name in enumerate(names):
        if (key := _key(str(name))) in first:
            places[key].append(place)
    checked = [UNCHECKED] * len(names)
    for key, row in first.items():
        if key not in places:
            alike = [str(name) for name in names if str(name).endswith(key.rpartition("/")[2])][:1000]
            example = next(iter(nearest_names(key, alike, 1) or names))
            raise rows.error(row, f"there is no sample {rows.paths[row]!r}: names look like {str(example)!r}")
        for place in places[key]:
            checked[place] = true[row]
    return torch.tensor(checked)


def _filled_rows(file: Path, classes: list[str]) -> Rows:
    table = Table(file, lambda cells, below: len(cells) > 1 and TRUE_COLUMNS & {*map(column_key, cells)})
    sample = next((table.column([name]) for name in ("sample", *SAMPLE_COLUMNS) if name in table.names), None)
    if sample is None or (true := table.column(TRUE_COLUMNS)) is None:
        raise InputError(f"{file} must have the columns sample and true, named in a header")
    blank = {"", *MISSING} - {*map(loose_key, classes)}
    found = [(*cells, line) for line, cells in table.select(sample, true) if loose_key(cells[1]) not in blank]
    if not found:
        raise InputError(f"{file} has no checked label: fill in its column {table.header[true]!r}")
    paths, labels, lines = map(list, zip(*found, strict=True))
    return Rows(file, paths, labels, lines, table.names)


def _key(name: str) -> str:
    """The same for a name as it is on disk, and as our tables or another system write it."""
    name = unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()
    return name.replace("\\", "/").removeprefix("./").strip()
