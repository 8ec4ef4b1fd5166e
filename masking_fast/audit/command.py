"""`masking-fast audit`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from masking_fast.audit import outputs
from masking_fast.audit.findings import audit_labels
from masking_fast.audit.report import Subject
from masking_fast.data import arrays
from masking_fast.data.arrays import class_numbers
from masking_fast.data.classes import number_labels, read_classes
from masking_fast.data.errors import InputError
from masking_fast.data.masks import MASKS, mask_by_name_or_file
from masking_fast.data.tables import read_table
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
    table = None if labels.suffix.lower() in arrays.SUFFIXES else read_table(labels)
    classes = _classes(class_file, mask, table.labels if table else [], width)
    if len(classes) != width:
        raise InputError(f"{logits} has {width:,} classes, and {class_file} names {len(classes):,}")
    given: Any = arrays.open_array(labels, ("labels",)) if table is None else number_labels(table, classes)
    given = class_numbers(str(labels), given, count, width)
    flips = None if mask is None else mask_by_name_or_file(mask, classes)
    out.mkdir(parents=True, exist_ok=True)

    findings = audit_labels(scores, given, flips, trained_with=trained_with, classes=classes)
    samples: Sequence[Any] = range(count) if table is None else table.paths

    def picture(row: int) -> bytes | None:
        if data is None or table is None:
            return None
        from masking_fast.data.images import thumbnail

        return thumbnail(str(data / samples[row]))

    outputs.save(findings, out, Subject(labels.name, classes, samples, picture))
    advice, likely = findings.advice, int((findings.score > 0.5).sum())
    return (
        f"{likely:,} of {count:,} labels are more likely wrong than right\n"
        f"advice: allow {int(advice.add.sum()):,} more flips, and drop {int(advice.drop.sum()):,}\n"
        f"saved in {out}: {', '.join(outputs.FILES)}"
    )


def _classes(file: Path | None, mask: str | None, labels: list[str], width: int) -> list[str]:
    """In the order of the logits. Only a file that lists them all says which that is."""
    if file is not None:
        return read_classes(file)
    in_mask = Mask.from_file(mask).classes if mask and mask not in MASKS and Path(mask).exists() else None
    if names := [name for name in (*labels, *(in_mask or ())) if not name.isdecimal()]:
        raise InputError(f"the classes have names, such as {names[0]!r}: list them in order, in --classes")
    return [str(number) for number in range(width)]
