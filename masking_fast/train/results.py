"""The files of a finished run."""

import json
from dataclasses import replace
from pathlib import Path

from masking_fast.audit import outputs as audit_outputs
from masking_fast.audit.report import Subject
from masking_fast.data.dataset import Split
from masking_fast.data.features import Features
from masking_fast.data.images import thumbnail
from masking_fast.io.atomic import write_whole
from masking_fast.io.tables import table_bytes
from masking_fast.train.experiment import Result
from masking_fast.train.folder import LABELS, MASK, METRICS, MODEL
from masking_fast.train.weights import serialise_classifier


def save(result: Result, folder: Path, noisy_test: bool = False) -> None:
    """metrics.json comes last, so that it marks a complete run."""
    write_whole(folder / MODEL, serialise_classifier(result.model, result.card))
    write_whole(folder / LABELS, _labels(result))
    if result.learned_mask is not None:
        result.learned_mask.to_file(folder / MASK)
    metrics = result.metrics
    subject = subject_of(
        result.split, result.card.classes, metrics["settings"]["data"], f"a {metrics['method']} run"
    )
    subject = replace(subject, history=metrics["history"], seen=result.seen, noisy_test=noisy_test)
    audit_outputs.save(result.findings, folder, subject, result.transition)
    write_whole(folder / METRICS, (json.dumps(metrics, indent=2) + "\n").encode())


def subject_of(split: Split, classes: list[str], data: str | None, judge: str) -> Subject:
    def picture(row: int) -> bytes | None:
        return None if isinstance(split.images, Features) else thumbnail(split.images[row])

    return Subject(f"{Path(data or 'the data').name}, by {judge}", classes, split.names, picture)


def _labels(result: Result) -> bytes:
    classes, split = result.card.classes, result.split
    samples = zip(split.names, split.labels.tolist(), split.original_labels().tolist(), strict=True)
    return table_bytes("path,label,original", ((name, classes[a], classes[b]) for name, a, b in samples))
