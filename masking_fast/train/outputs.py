"""The files of a finished run."""

import csv
import io
import json
from collections.abc import Iterable
from pathlib import Path

from masking_fast.data.tables import as_text
from masking_fast.train.experiment import Result
from masking_fast.train.folder import LABELS, METRICS, MODEL, TRANSITION, write_whole
from masking_fast.train.weights import serialise_classifier


def save(result: Result, folder: Path) -> None:
    """metrics.json comes last, so that it marks a complete run."""
    write_whole(folder / MODEL, serialise_classifier(result.model, result.card))
    write_whole(folder / TRANSITION, _transition(result))
    write_whole(folder / LABELS, _labels(result))
    write_whole(folder / METRICS, (json.dumps(result.metrics, indent=2) + "\n").encode())


def _transition(result: Result) -> bytes:
    classes, transition = result.card.classes, result.transition
    cells = zip(*transition.support.indices().tolist(), transition.values.tolist(), strict=True)
    rows = ((classes[true], classes[given], float(f"{value:.7g}")) for true, given, value in cells)
    return _table("true,given,probability", rows)


def _labels(result: Result) -> bytes:
    classes, split = result.card.classes, result.split
    samples = zip(split.names, split.labels.tolist(), split.original_labels().tolist(), strict=True)
    return _table("path,label,original", ((name, classes[a], classes[b]) for name, a, b in samples))


def _table(header: str, rows: Iterable[Iterable[str | float]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return f"{header}\n{text.getvalue()}".encode(errors="backslashreplace")
