"""The speed and memory that the library aims for, each judged on the cases that it applies to."""

import math
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.cases import (
    COMPILED,
    COMPILED_FROM,
    COPY,
    CROSS_ENTROPIES,
    EAGER,
    GROWING_HEADS,
    HEAD_PEERS,
    LARGE_HEAD,
    LOSSES,
    MODULE,
    OURS,
)

# O(B·k + nnz) made checkable: this many bytes a cell, plus what whole huge pages may round up.
BYTES_PER_CELL, SPARE_BYTES = 64, 4 * 2**20


@dataclass
class Finding:
    met: bool
    text: str


@dataclass
class Verdict:
    against: str
    target: str
    findings: list[Finding]

    @property
    def outcome(self):
        if not self.findings:
            return "not measured"
        return "met" if all(finding.met for finding in self.findings) else "MISSED"


def bounded(label, ratios, *, least=0.0, most=math.inf):
    """The worst of `ratios`, which maps cases to figures, against a lower or an upper bound."""
    if not ratios:
        return []
    worst = (min if least else max)(ratios, key=ratios.get)
    passed = sum(least <= ratio <= most for ratio in ratios.values())
    text = f"{label} {ratios[worst]:.2f}× ({worst.name}), {passed} of {len(ratios)} pass"
    return [Finding(passed == len(ratios), text)]


def ratios(rows, *peers):
    return {row.case: ratio for row in rows if (ratio := row.ratio(*peers))}


def inverse(ratios):
    return {case: 1 / ratio for case, ratio in ratios.items()}


def against_same_maths(rows):
    gains = ratios(rows, EAGER, COMPILED)
    mean = geometric_mean(gains.values()) if gains else None
    return [Finding(mean >= 6, f"geometric mean {mean:.2f}× of {len(gains)} cases")] if gains else []


def memory_budget(row):
    return BYTES_PER_CELL * (row.gathered + row.nnz) + SPARE_BYTES


def against_unfused(rows, peers=HEAD_PEERS):
    def gains(op):
        return ratios([row for row in rows if row.case.op == op], *peers)

    return Verdict(
        "the best of a head's peers",
        "never slower; for each row's loss, within 1.4× its time",
        bounded("least", gains("head"), least=1)
        + bounded("each row, most", inverse(gains("head-none")), most=1.4),
    )


def growth(label, rows):
    figures = {row.case: row.ours for row in rows}
    small, large = GROWING_HEADS
    return bounded(
        label, {large: figures[large] / figures[small]} if {small, large} <= set(figures) else {}, most=11
    )


def judge_heads(results):
    large = [row for row in results.memory if row.case == LARGE_HEAD]
    savings = {row.case: 2 * row.case.logit_bytes / max(row.figures.values()) for row in large}
    return [
        against_unfused(results.speed),
        Verdict(
            "a head's memory",
            "20× less than the logits and their gradient",
            bounded("least", savings, least=20),
        ),
        Verdict(
            "from 100,000 to 1,000,000 classes",
            "at most 11× the memory",
            growth("memory", results.memory),
        ),
    ]


def judge(results):
    losses = [row for row in results.speed if row.case.op in LOSSES]
    hard = [row for row in losses if row.case.op in ("loss", "sliced")]
    large = [row for row in hard if row.case.logits >= 4_000_000 and row.case.classes >= 1000]
    sizable = [row for row in losses if row.case.logits >= COMPILED_FROM]
    others = [row for row in sizable if row.case.op in ("smoothing", "mixup", "pixels")]
    uncached = [row for row in hard if row.case.logit_bytes > results.machine["cache_bytes"]]
    shares = {
        row.case: max(row.figures[OURS], row.figures[MODULE]) / memory_budget(row)
        for row in results.memory
        if not row.case.width
    }

    def cross_entropy(target, rows, least):
        findings = bounded("least", ratios(rows, *CROSS_ENTROPIES), least=least)
        return Verdict("F.cross_entropy, the better of eager and compiled", target, findings)

    return [
        cross_entropy("1× at every size", hard, 1),
        cross_entropy("4× from 4 million logits and 1,000 classes", large, 4),
        cross_entropy("1× with smoothing, mixup or pixels, from 250,000 logits", others, 1),
        Verdict("the same maths in PyTorch", "6× from 250,000 logits", against_same_maths(sizable)),
        Verdict(
            "a copy into a fresh buffer",
            "within 1.3× its time, once the logits outgrow the cache",
            bounded("most", inverse(ratios(uncached, COPY)), most=1.3),
        ),
        Verdict(
            "memory beyond the gradient",
            f"O(B·k + nnz), taken as {BYTES_PER_CELL} bytes a cell plus {SPARE_BYTES >> 20} MiB",
            bounded("most of that budget", shares, most=1),
        ),
    ]
