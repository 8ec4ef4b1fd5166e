"""`masking-fast audit`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from masking_fast.audit import outputs
from masking_fast.audit.findings import audit_labels
from masking_fast.audit.report import Subject
from masking_fast.data import arrays
from masking_fast.data.classes import number_labels, read_classes
from masking_fast.data.errors import InputError
from masking_fast.data.masks import MASKS, mask_by_name_or_file
from masking_fast.data.tables import LABEL_HEADERS, SEPARATORS, Rows, read_lines, read_table
from masking_fast.mask import Mask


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
    if present := [name for name in outputs.FILES if os.path.lexists(out / name)]:
        raise InputError(f"{out} already holds {', '.join(present)}: choose another --out")
    scores = arrays.Rows(arrays.open_array(logits, ("logits", "probabilities", "outputs")), logits)
    count, width = scores.shape
    table = None if labels.suffix.lower() in arrays.SUFFIXES else _label_table(labels)
    picture = _pictures(data, table)
    classes = _classes(class_file, mask, table.labels if table else [], width)
    if len(classes) != width:
        raise InputError(f"{logits} has {width:,} classes, and {class_file} names {len(classes):,}")
    given: Any = arrays.open_array(labels, ("labels",)) if table is None else number_labels(table, classes)
    given = arrays.class_numbers(str(labels), given, count, width)
    flips = None if mask is None else mask_by_name_or_file(mask, classes)
    out.mkdir(parents=True, exist_ok=True)

    findings = audit_labels(scores, given, flips, trained_with=trained_with, classes=classes)
    samples: Sequence[Any] = range(count) if table is None else table.paths

    outputs.save(findings, out, Subject(labels.name, classes, samples, picture))
    advice, likely = findings.advice, int((findings.score > 0.5).sum())
    return (
        f"{likely:,} of {count:,} labels are more likely wrong than right\n"
        f"advice: allow {int(advice.add.sum()):,} more flips, and drop {int(advice.drop.sum()):,}\n"
        f"saved in {out}: {', '.join(outputs.FILES)}"
    )


def _label_table(file: Path) -> Rows:
    """A label on each line, perhaps under a header; or samples and their labels."""
    lines = [(number, line.strip()) for number, line in read_lines(file)]
    if lines[0][1].lower() in LABEL_HEADERS:
        del lines[0]
    elif any(separator in line for _, line in lines for separator in SEPARATORS):
        return read_table(file)
    samples = [str(row) for row in range(len(lines))]
    return Rows(file, samples, [line.strip('"') for _, line in lines], [number for number, _ in lines])


def _pictures(data: Path | None, table: Rows | None) -> Callable[[int], bytes | None]:
    if data is None:
        return lambda row: None
    from masking_fast.data.images import thumbnail  # of the extra `train`

    if table is None:
        raise InputError("--data needs the images' paths: give --labels as a table of path,label")
    if not data.is_dir():
        raise InputError(f"--data {data} is not a folder")
    return lambda row: thumbnail(str(data / table.paths[row]))


def _classes(file: Path | None, mask: str | None, labels: list[str], width: int) -> list[str]:
    """In the order of the logits. Only a file that lists them all says which that is."""
    if file is not None:
        return read_classes(file)
    in_mask = Mask.from_file(mask).classes if mask and mask not in MASKS and Path(mask).exists() else None
    if names := [name for name in (*labels, *(in_mask or ())) if not name.isdecimal()]:
        raise InputError(f"the classes have names, such as {names[0]!r}: list them in order, in --classes")
    return [str(number) for number in range(width)]
