"""`report.html`: one file that fetches nothing, and runs no script but its own. Jinja escapes every name."""

import base64
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
import torch
from torch import Tensor

from masking_fast.audit.findings import Findings
from masking_fast.audit.flips import Counts
from masking_fast.audit.share import Z
from masking_fast.data.arrays import PADDING

NAMED_UP_TO, BINS = 24, 100  # classes in a table with names, and along a picture of more
MOST_FLIPS, MOST_SUSPECTS, MOST_CHARACTERS = 20, 48, 4000
NOISY_ACCURACY = (
    "accuracy is measured on held-out labels that are as noisy as the rest, so it understates, and a better "
    "model may score lower"
)


@dataclass(frozen=True)
class Subject:
    """What the findings are about. `picture` gives a sample's JPEG, and `texts` the texts of some samples."""

    title: str
    classes: Sequence[str]
    samples: Sequence[str | int]
    picture: Callable[[int], bytes | None] = lambda row: None
    texts: Callable[[list[int]], dict[int, str]] = lambda rows: {}
    history: Sequence[dict[str, float]] = field(default_factory=list)  # a run's epochs
    seen: bool = False  # whether the model is known to have trained on these labels
    noisy_test: bool = False  # whether the accuracies in `history` were measured on such labels too


def page(findings: Findings, subject: Subject, leak: float) -> str:
    """`leak` is that of transition.csv. The heatmap and all tables show the same counts."""
    counts, advice, names = findings.counts, findings.advice, subject.classes
    true, given = advice.cells.indices()
    to_check, suspects = findings.to_check().tolist(), findings.suspects
    top = suspects[findings.checked[suspects] == PADDING][:MOST_SUSPECTS].tolist()
    texts = subject.texts(to_check + top)

    def flips(chosen: Tensor, order: Tensor) -> dict[str, Any]:
        cells = chosen.nonzero()[:, 0]
        top = cells[order[cells].topk(min(MOST_FLIPS, len(cells))).indices]
        columns = (
            x[top].tolist() for x in (true, given, advice.rate, advice.low, advice.high, advice.samples)
        )
        return {
            "count": len(cells),
            "rows": [(names[a], names[b], *rest) for a, b, *rest in zip(*columns, strict=True)],
        }

    def shown(row: int) -> dict[str, Any]:
        jpeg, text = subject.picture(row), texts.get(row, "")
        return {
            "name": subject.samples[row],
            "given": names[int(findings.given[row])],
            "suggested": names[int(findings.suggested[row])],
            "score": float(findings.score[row]),
            "picture": jpeg and base64.b64encode(jpeg).decode(),
            "text": text[:MOST_CHARACTERS] + "…" * (len(text) > MOST_CHARACTERS),
        }

    script = resources.files(__package__).joinpath("review.js").read_text("utf-8")
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template("report.html").render(
        subject=subject,
        share=findings.wrong_share,
        share_in_words=str(findings.wrong_share),
        reach=Z / 2 * (1 / max(len(to_check), 1) - 1 / len(suspects)) ** 0.5,
        noisy_accuracy=NOISY_ACCURACY,
        rows=[shown(row) for row in to_check],
        review=_review(findings, subject, to_check),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        leak=leak,
        curves=_curves(subject.history),
        table=_table(counts) if len(names) <= NAMED_UP_TO else None,
        picture=_picture(counts),
        worst=flips((true != given) & (advice.rate > 0), advice.low),
        add=flips(advice.add, advice.low),
        drop=flips(advice.drop, -advice.high),
        suspects=[shown(row) for row in top],
    )


def _review(findings: Findings, subject: Subject, rows: list[int]) -> dict[str, Any]:
    """What review.js reads. The browser keeps the answers under `key`, which other rows do not share."""

    def written(name: str | int) -> str:
        return str(name).encode(errors="backslashreplace").decode()

    (earlier,) = (findings.checked != PADDING).nonzero().T
    asked = zip(rows, findings.given[rows].tolist(), findings.suggested[rows].tolist(), strict=True)
    review = {
        "classes": [*map(written, subject.classes)],
        "rows": [{"name": written(subject.samples[row]), "given": a, "suggested": b} for row, a, b in asked],
        "earlier": [
            (written(subject.samples[row]), true)
            for row, true in zip(earlier.tolist(), findings.checked[earlier].tolist(), strict=True)
        ],
    }
    return review | {"key": "masking-fast " + hashlib.sha256(json.dumps(review).encode()).hexdigest()}


def _table(counts: Counts) -> list[list[float]]:
    classes = len(counts.samples)
    return (
        counts.rate.new_zeros(classes, classes).index_put((counts.true, counts.given), counts.rate).tolist()
    )


def _curves(history: Sequence[dict[str, float]]) -> list[dict[str, Any]]:
    """Each figure's points, in a box of 100 by 50."""
    curves = []
    for name in [name for name in history[0] if name != "epoch"] if history else []:
        values = [epoch[name] for epoch in history]
        least, most, steps = min(values), max(values), max(len(values) - 1, 1)
        points = [
            (100 * i / steps, 50 - 50 * (value - least) / (most - least or 1))
            for i, value in enumerate(values)
        ]
        form = "{:.1%}" if name.endswith("accuracy") else "{:.3f}"
        figures = {key: form.format(x) for key, x in (("least", least), ("most", most), ("last", values[-1]))}
        curves.append({"name": name.replace("_", " "), "points": points, **figures})
    return curves


def _picture(counts: Counts) -> dict[str, Any]:
    """The flips between runs of classes: the share of one run's labels that go wrong into the other."""
    classes, true, given = len(counts.samples), counts.true, counts.given
    run = -(-classes // BINS)
    side = -(-classes // run)
    mass = (true // run * side + given // run).bincount(counts.rate * (true != given), side * side)
    shares = mass.view(side, side) / (torch.arange(classes) // run).bincount()[:, None]
    most = float(shares.max())
    cells = [
        (row, column, float(shares[row, column])) for row, column in (shares > most / 100).nonzero().tolist()
    ]
    return {"run": run, "side": side, "most": most, "cells": cells}
