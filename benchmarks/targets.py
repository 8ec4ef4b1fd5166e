"""The speed and memory that the library aims for, each judged on the cases that it applies to."""

import math
from dataclasses import dataclass
from itertools import permutations
from statistics import geometric_mean

from benchmarks.cases import (
    COMPILED,
    COMPILED_CROSS_ENTROPY,
    COMPILED_FROM,
    CROSS_ENTROPY,
    DENSE,
    DENSE_HEAD,
    EAGER,
    FLOOR,
    GROWING_HEADS,
    LARGE_HEAD,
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
    gains = ratios([row for row in rows if row.case.logits >= COMPILED_FROM], EAGER, COMPILED)
    if not gains:
        return []
    mean = geometric_mean(gains.values())
    return [Finding(mean >= 3, f"geometric mean {mean:.2f}×"), *bounded("least", gains, least=2)]


def against_cross_entropy(rows):
    small = [row for row in rows if (row.case.batch, row.case.classes) == (128, 10)]
    large = [row for row in rows if row.case.logits >= 2_000_000 and row.case.classes >= 1000]
    return [
        *bounded("least", ratios(large, CROSS_ENTROPY), least=2),
        *bounded("at 128 × 10, its time", inverse(ratios(small, CROSS_ENTROPY)), most=2),
    ]


def against_dense(rows):
    gains = ratios([row for row in rows if row.case.batch >= 1024 and row.case.classes >= 1000], DENSE)
    grows = [
        gains[a] < gains[b]
        for a, b in permutations(gains, 2)
        if (a.batch, a.dtype) == (b.batch, b.dtype) and a.classes < b.classes
    ]
    growth = [Finding(all(grows), f"grows with C in {sum(grows)} of {len(grows)} pairs")] if grows else []
    return bounded("least", gains, least=50) + growth


def memory_budget(row):
    return BYTES_PER_CELL * (row.gathered + row.nnz) + SPARE_BYTES


def against_unfused(rows):
    def gains(op, widest=math.inf):
        chosen = [row for row in rows if row.case.op == op and row.case.width <= widest]
        return ratios(chosen, CROSS_ENTROPY, COMPILED_CROSS_ENTROPY)

    return Verdict(
        "F.linear then F.cross_entropy",
        "never slower; 1.5× at widths up to 128; for each row's loss, within 1.4× its time",
        bounded("least", gains("head"), least=1)
        + bounded("narrow, least", gains("head", 128), least=1.5)
        + bounded("each row, most", inverse(gains("head-none")), most=1.4),
    )


def growth(label, rows):
    figures = {row.case: row.figures[OURS] for row in rows}
    small, large = GROWING_HEADS
    return bounded(
        label, {large: figures[large] / figures[small]} if {small, large} <= set(figures) else {}, most=11
    )


def judge_heads(results):
    dense = ratios([row for row in results.speed if row.case == DENSE_HEAD], DENSE)
    large = [row for row in results.memory if row.case == LARGE_HEAD]
    savings = {row.case: 2 * row.case.logit_bytes / max(row.figures.values()) for row in large}
    return [
        against_unfused(results.speed),
        Verdict("a head and softmax(z) @ T", "10× at 10,000 classes", bounded("least", dense, least=10)),
        Verdict(
            "a head's memory",
            "20× less than the logits and their gradient",
            bounded("least", savings, least=20),
        ),
        Verdict(
            "from 100,000 to 1,000,000 classes",
            "at most 11× the time and memory",
            growth("time", results.speed) + growth("memory", results.memory),
        ),
    ]


def judge(results):
    rows = [row for row in results.speed if row.case.op == "loss"]
    sparse = [row for row in rows if row.nnz <= row.case.logits / 16]
    uncached = [row for row in rows if row.case.logit_bytes > results.machine["cache_bytes"]]
    shares = {
        row.case: max(row.figures[OURS], row.figures[MODULE]) / memory_budget(row)
        for row in results.memory
        if not row.case.width
    }
    return [
        Verdict(
            "the same maths in PyTorch",
            "3× in geometric mean and never under 2×, from 250,000 logits",
            against_same_maths(rows),
        ),
        Verdict(
            "F.cross_entropy",
            "2× from 2 million logits and 1,000 classes; at 128 × 10, at most twice its time",
            against_cross_entropy(sparse),
        ),
        Verdict(
            "softmax(z) @ T", "50× from 1,000 classes and batch 1,024, growing with C", against_dense(rows)
        ),
        Verdict(
            "the memory floor",
            "within 1.3×, once the logits outgrow the cache",
            bounded("most", inverse(ratios(uncached, FLOOR)), most=1.3),
        ),
        Verdict(
            "MaskingLoss against masking_loss",
            "within 1.15×",
            bounded("most", ratios(sparse, MODULE), most=1.15),
        ),
        Verdict(
            "memory beyond the gradient",
            f"O(B·k + nnz), taken as {BYTES_PER_CELL} bytes a cell plus {SPARE_BYTES >> 20} MiB",
            bounded("most of that budget", shares, most=1),
        ),
    ]
