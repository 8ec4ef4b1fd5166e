"""The results as Markdown, with columns padded so that it reads as well in a terminal."""

from benchmarks import targets
from benchmarks.cases import (
    COMPILED,
    COMPILED_CROSS_ENTROPY,
    CROSS_ENTROPY,
    DENSE,
    EAGER,
    FLOOR,
    MODULE,
    OURS,
    OURS_COMPILED,
    UNFUSED,
)

PEERS = (EAGER, COMPILED, CROSS_ENTROPY, DENSE, FLOOR, MODULE, OURS_COMPILED)
HEAD_PEERS = (CROSS_ENTROPY, COMPILED_CROSS_ENTROPY, UNFUSED, DENSE, MODULE)
CASE_COLUMNS = ["op", "mask", "dtype", "B × C"]

SPEED_LEGEND = """\
Forward and backward; medians. Each ratio is that contestant's time over ours, so above 1 ours is faster.
"ours" is `masking_loss` with a leak, the structure term and the gradient of θ, or the op named.
"eager" and "compiled" are the same maths in PyTorch, and "dense" is `softmax(z) @ T` with T learned.
"floor" reads the logits twice and writes a fresh buffer once."""
HEAD_LEGEND = """\
"ours" is `linear_masking_loss` with a bias, and "MaskingLoss" is `LinearMaskingLoss`. The others follow
`F.linear`: "unfused" with `masking_loss`. All give the gradients of the features and the head."""
TARGETS_LEGEND = """\
Judged on the op "loss". Those on cross-entropy and `MaskingLoss` apply where nnz ≤ B·C/16."""


def table(header, rows):
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def describe(case):
    width = f", width {case.width:,}" if case.width else ""
    return [case.op, case.mask, case.dtype, f"{case.batch:,} × {case.classes:,}{width}"]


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


def head_memory_table(rows):
    def cells(row):
        return [
            *describe(row.case),
            *(f"{size / 2**20:,.0f}" for size in [2 * row.case.logit_bytes, *row.figures.values()]),
        ]

    return table([*CASE_COLUMNS, "logits and gradient", *rows[0].figures], [cells(row) for row in rows])


def by_kind(rows):
    """Those of a loss alone, and those of a head."""
    return [row for row in rows if not row.case.width], [row for row in rows if row.case.width]


def verdict_line(verdict):
    findings = "; ".join(finding.text for finding in verdict.findings)
    return f"- **{verdict.outcome}**: {verdict.against} ({verdict.target})" + (findings and f": {findings}")


def markdown(results):
    machine = ", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in results.machine.items())
    (speed, head_speed), (memory, head_memory) = by_kind(results.speed), by_kind(results.memory)
    parts = ["# Benchmarks", machine]
    if speed:
        parts += ["## Speed", SPEED_LEGEND, speed_table(speed)]
        if memory:
            parts += ["## Peak memory beyond the gradient, MiB", memory_table(memory)]
        parts += ["## Targets", TARGETS_LEGEND, "\n".join(map(verdict_line, targets.judge(results)))]
    if head_speed:
        parts += ["## The fused head", HEAD_LEGEND, speed_table(head_speed, HEAD_PEERS)]
        if head_memory:
            parts += [
                "Peak memory of a step, MiB, the head's gradient included:",
                head_memory_table(head_memory),
            ]
        parts += ["\n".join(map(verdict_line, targets.judge_heads(results)))]
    return "\n\n".join(parts) + "\n"
