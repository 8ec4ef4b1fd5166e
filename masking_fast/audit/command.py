"""`masking-fast audit`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from masking_fast._base.errors import InputError
from masking_fast.audit import outputs
from masking_fast.audit.findings import audit_labels
from masking_fast.audit.labels import read_labels
from masking_fast.audit.report import Subject
from masking_fast.data import arrays
from masking_fast.data.structures import MASKS, mask_by_name_or_file
from masking_fast.io import mask_files
from masking_fast.io.classes import loose_key, number_labels, read_classes
from masking_fast.io.locks import holding
from masking_fast.io.tables import Rows


def run_audit(
    logits: Path,
    labels: Path,
    out: Path,
    mask: str | None,
    trained_with: str,
    class_file: Path | None,
    data: Path | None,
) -> str:
    """Returns a summary."""
    _require_unused(out)
    scores = arrays.FloatTable(arrays.open_array(logits, ("logits", "probabilities", "outputs")), logits)
    count, width = scores.shape
    names = [] if class_file is None else read_classes(class_file)
    table = None if labels.suffix.lower() in arrays.SUFFIXES else read_labels(labels, names)
    picture = _pictures(data, table)
    classes = names or _numbered_classes(mask, table, width)
    if len(classes) != width:
        raise InputError(f"{logits} has {width:,} classes, and {class_file} names {len(classes):,}")
    given: Any = arrays.open_array(labels, ("labels",)) if table is None else number_labels(table, classes)
    given = arrays.class_numbers(str(labels), given, count, width)
    flips = None if mask is None else mask_by_name_or_file(mask, classes)
    samples: Sequence[Any] = range(count) if table is None else table.paths

    with holding(out):
        _require_unused(out)  # Another audit may have ended since.
        findings = audit_labels(scores, given, flips, trained_with=trained_with, classes=classes)
        outputs.save(findings, out, Subject(labels.name, classes, samples, picture))
    advice, likely = findings.advice, int((findings.score > 0.5).sum())
    return (
        f"{likely:,} of {count:,} labels are more likely wrong than right\n"
        f"advice: allow {int(advice.add.sum()):,} more flips, and drop {int(advice.drop.sum()):,}\n"
        f"saved in {out}: {', '.join(outputs.FILES)}"
    )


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
