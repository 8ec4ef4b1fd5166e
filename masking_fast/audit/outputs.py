"""The files of an audit, which a training run writes too."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from masking_fast.audit import report
from masking_fast.audit.advice import Advice
from masking_fast.audit.findings import Findings
from masking_fast.data.arrays import PADDING
from masking_fast.io.atomic import write_together
from masking_fast.io.tables import table_bytes
from masking_fast.transition import Transition

TRANSITION, ADVICE, SUSPECTS, REPORT = "transition.csv", "advice.csv", "suspects.csv", "report.html"
TO_CHECK = "to_check.csv"
FILES = TRANSITION, ADVICE, SUSPECTS, TO_CHECK, REPORT
_ROWS = 2**16  # that become Python objects at a time


def save(findings: Findings, folder: Path, subject: report.Subject, stored: Transition | None = None) -> None:
    """`stored` is a run's own transition, where that is not the one that its audit found."""
    transition = stored or findings.transition
    contents = {
        TRANSITION: _transition(transition, subject.classes),
        ADVICE: _advice(findings.advice, subject.classes),
        SUSPECTS: _suspects(findings, subject),
        TO_CHECK: _to_check(findings, subject),
        REPORT: report.page(findings, subject, transition.leak).encode(errors="backslashreplace"),
    }
    write_together((folder / name, content) for name, content in contents.items())


def summary(findings: Findings, folder: Path) -> str:
    """The share of wrong labels, in the report's words, and how to measure it if that is still to do."""
    share, rows = findings.wrong_share, len(findings.to_check())
    step = (
        f"\nto measure it, check the {rows} rows in {folder / REPORT}, save them as checked.csv, and repeat "
        "the command with --checked checked.csv and a new --out"
    )
    return f"{share}{step * (rows > 0 and not share.sampled)}"


def _rows(order: Tensor, *columns: Tensor) -> Iterator[tuple[Any, ...]]:
    for part in order.split(_ROWS):
        yield from zip(*(column[part].tolist() for column in columns), strict=True)


def _transition(transition: Transition, classes: Sequence[str]) -> bytes:
    cells = _rows(torch.arange(transition.support.nnz), *transition.support.indices(), transition.values)
    return table_bytes(
        "true,given,probability", ((classes[a], classes[b], float(f"{p:.7g}")) for a, b, p in cells)
    )


def _advice(advice: Advice, classes: Sequence[str]) -> bytes:
    """A mask file. Changes come first, and last each class with itself, which keeps their order."""
    true, given = advice.cells.indices()
    kind = torch.where(true == given, 3, 2 - 2 * advice.add.long() - advice.drop.long())
    words = ("yes", "add"), ("no", "drop"), ("yes", "keep"), ("yes", "")
    evidence = [figure.round(decimals=4) for figure in (advice.rate, advice.low, advice.high)]
    cells = _rows(kind.argsort(stable=True), true, given, kind, *evidence, advice.samples.round().long())
    rows = ((classes[a], classes[b], *words[kind], *figures) for a, b, kind, *figures in cells)
    return table_bytes("true,given,allow,advice,rate,low,high,samples", rows)


def _to_check(findings: Findings, subject: report.Subject) -> bytes:
    """Rows that are checked already come last, so that one file holds all of a person's work."""
    classes, asked, numbers = subject.classes, findings.to_check(), torch.arange(len(findings.score))
    texts, order = subject.texts(asked.tolist()), torch.cat([asked, numbers[findings.checked != PADDING]])
    rows = (
        [subject.samples[row], "" if true == PADDING else classes[true], classes[given], classes[suggested]]
        + [texts.get(row, "")] * bool(texts)
        for row, true, given, suggested in _rows(
            order, numbers, findings.checked, findings.given, findings.suggested
        )
    )
    return table_bytes("sample,true,given,suggested" + ",text" * bool(texts), rows)


def _suspects(findings: Findings, subject: report.Subject) -> bytes:
    classes, numbers = subject.classes, torch.arange(len(findings.score))
    found = _rows(findings.suspects, numbers, findings.given, findings.suggested, findings.score)
    rows = ((subject.samples[row], classes[a], classes[b], float(f"{p:.9g}")) for row, a, b, p in found)
    return table_bytes("sample,given,suggested,score", rows)
