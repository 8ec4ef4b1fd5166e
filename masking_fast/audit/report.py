"""`report.html`: one file, with no script and nothing fetched. Every name goes through Jinja's escaping."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import torch
from torch import Tensor

from masking_fast.audit.findings import Findings
from masking_fast.transition import Transition

NAMED_UP_TO, BINS = 24, 100  # classes in a table with names, and along a picture of more
MOST_FLIPS, MOST_SUSPECTS = 20, 48


@dataclass(frozen=True)
class Subject:
    """What the findings are about. `picture` gives a sample's JPEG, and `history` is a run's epochs."""

    title: str
    classes: Sequence[str]
    samples: Sequence[str | int]
    picture: Callable[[int], bytes | None] = lambda row: None
    history: Sequence[dict[str, float]] = field(default_factory=list)
    seen: bool = False  # whether the model is known to have trained on these labels


def page(findings: Findings, subject: Subject) -> str:
    transition, advice, names = findings.transition, findings.advice, subject.classes
    true, given = advice.cells.indices()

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

    def suspect(row: int) -> dict[str, Any]:
        jpeg = subject.picture(row)
        return {
            "name": subject.samples[row],
            "given": names[int(findings.given[row])],
            "suggested": names[int(findings.suggested[row])],
            "score": float(findings.score[row]),
            "picture": jpeg and base64.b64encode(jpeg).decode(),
        }

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template("report.html").render(
        subject=subject,
        expected=float(findings.score[findings.suspects].mean()),
        leak=transition.leak,
        curves=_curves(subject.history),
        table=transition.to_dense().tolist() if len(names) <= NAMED_UP_TO else None,
        picture=_picture(transition),
        worst=flips((true != given) & (advice.rate > 0), advice.low),
        add=flips(advice.add, advice.low),
        drop=flips(advice.drop, -advice.high),
        suspects=[suspect(row) for row in findings.suspects[:MOST_SUSPECTS].tolist()],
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


def _picture(transition: Transition) -> dict[str, Any]:
    """The flips between runs of classes: the share of one run's labels that go wrong into the other."""
    classes, (true, given) = transition.support.num_classes, transition.support.indices()
    run = -(-classes // BINS)
    side = -(-classes // run)
    mass = (true // run * side + given // run).bincount(
        transition.values.double() * (true != given), side * side
    )
    shares = mass.view(side, side) / (torch.arange(classes) // run).bincount()[:, None]
    most = float(shares.max())
    cells = [
        (row, column, float(shares[row, column])) for row, column in (shares > most / 100).nonzero().tolist()
    ]
    return {"run": run, "side": side, "most": most, "cells": cells}
