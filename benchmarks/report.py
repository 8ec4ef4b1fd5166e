"""The results as Markdown, with columns padded so that it reads as well in a terminal."""

from benchmarks import targets
from benchmarks.cases import (
    COMPILED,
    CROSS_ENTROPY,
    DENSE,
    EAGER,
    FLOOR,
    MODULE,
    OURS,
    OURS_COMPILED,
)

PEERS = (EAGER, COMPILED, CROSS_ENTROPY, DENSE, FLOOR, MODULE, OURS_COMPILED)
CASE_COLUMNS = ["op", "mask", "dtype", "B × C"]

SPEED_LEGEND = """\
Forward and backward; medians. Each ratio is that contestant's time over ours, so above 1 ours is faster.
"ours" is `masking_loss` with a leak, the structure term and the gradient of θ, or the op named.
"eager" and "compiled" are the same maths in PyTorch, and "dense" is `softmax(z) @ T` with T learned.
"floor" reads the logits twice and writes a fresh buffer once."""
TARGETS_LEGEND = """\
Judged on the op "loss". Those on cross-entropy and `MaskingLoss` apply where nnz ≤ B·C/16."""


def table(header, rows):
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def describe(case):
    return [case.op, case.mask, case.dtype, f"{case.batch:,} × {case.classes:,}"]


def speed_table(rows, peers=PEERS):
    def cells(row):
        ratios = [f"{ratio:.2f}" if (ratio := row.ratio(peer)) else "" for peer in peers]
        return [*describe(row.case), f"{1e3 * row.figures[OURS]:.3f}", *ratios]

    return table([*CASE_COLUMNS, "ours, ms", *peers], [cells(row) for row in rows])


def memory_table(rows):
    def cells(row):
        sizes = [row.case.logit_bytes, targets.memory_budget(row), *row.figures.values()]
        return [*describe(row.case), *(f"{size / 2**20:.1f}" for size in sizes)]

    return table([*CASE_COLUMNS, "the gradient", "budget", *rows[0].figures], [cells(row) for row in rows])


def verdict_line(verdict):
    findings = "; ".join(finding.text for finding in verdict.findings)
    return f"- **{verdict.outcome}**: {verdict.against} ({verdict.target})" + (findings and f": {findings}")


def markdown(results):
    machine = ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in results.machine.items())
    parts = ["# Benchmarks", machine, "## Speed", SPEED_LEGEND, speed_table(results.speed)]
    if results.memory:
        parts += ["## Peak memory beyond the gradient, MiB", memory_table(results.memory)]
    parts += ["## Targets", TARGETS_LEGEND, "\n".join(map(verdict_line, targets.judge(results)))]
    return "\n\n".join(parts) + "\n"
