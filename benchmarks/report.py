"""The results as Markdown, with columns padded so that it reads as well in a terminal."""

from benchmarks import targets
from benchmarks.cases import (
    CHUNKED,
    CHUNKED_COMPACT,
    COMPILED,
    COPY,
    CROSS_ENTROPIES,
    CROSS_ENTROPY,
    DENSE,
    EAGER,
    HELD_OUT,
    MODULE_COMPILED,
    OURS,
    UNFUSED,
)

# A column is one contestant, or a title and those whose best it shows.
SAME_MATHS = "same maths", EAGER, COMPILED
PLAIN = CROSS_ENTROPY, *CROSS_ENTROPIES
PEERS = (PLAIN, SAME_MATHS, DENSE, COPY, ("function", OURS), MODULE_COMPILED)
HEAD_PEERS = (PLAIN, (CHUNKED, CHUNKED, CHUNKED_COMPACT), UNFUSED, ("function", OURS))
CASE_COLUMNS = ["op", "mask", "dtype", "B × C"]

SPEED_LEGEND = """\
Forward and backward. "ours" is `MaskingLoss` with its learning, or for an op that it lacks, our function.
Each ratio is that contestant's time over ours, so above 1 ours is faster. "cross-entropy" and "same maths"
are the better of eager and compiled PyTorch, "dense" is `softmax(z) @ T`, and "function" is `masking_loss` or
the op named."""
HEAD_LEGEND = """\
"ours" is `MaskingLoss.fused` with a bias, and "function" is `linear_masking_loss` with the gradient of θ.
Cross-entropy and "unfused", which is `masking_loss`, follow `F.linear`. `F.linear_cross_entropy` has the
better of two sets of chunked options. All give the gradients of the features and the head."""


def table(header, rows):
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def describe(case):
    width = f", width {case.width:,}" if case.width else ""
    return [case.op, case.mask, case.dtype, f"{case.batch:,} × {case.classes:,}{width}"]


def speed_table(rows, peers=PEERS):
    columns = [(peer, peer) if isinstance(peer, str) else peer for peer in peers]
    filled = {title: names for title, *names in columns if any(row.ratio(*names) for row in rows)}

    def cells(row):
        ratios = [f"{ratio:.2f}" if (ratio := row.ratio(*names)) else "" for names in filled.values()]
        return [*describe(row.case), f"{1e3 * row.ours:.3f}", *ratios]

    return table([*CASE_COLUMNS, "ours, ms", *filled], [cells(row) for row in rows])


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
    tuned = [row for row in speed if row.case not in HELD_OUT]
    held_out = [row for row in speed if row.case in HELD_OUT]
    if speed:
        parts += ["## Speed", SPEED_LEGEND, *([speed_table(tuned)] if tuned else [])]
    if held_out:
        parts += ["## Shapes that nothing was tuned to", speed_table(held_out)]
    if memory:
        parts += ["## Peak memory beyond the gradient, MiB", memory_table(memory)]
    if head_speed:
        parts += ["## The fused head", HEAD_LEGEND, speed_table(head_speed, HEAD_PEERS)]
    if head_memory:
        parts += ["Peak memory of a step, MiB, the head's gradient included:", head_memory_table(head_memory)]
    verdicts = (targets.judge(results) if speed else []) + (
        targets.judge_heads(results) if head_speed else []
    )
    return "\n\n".join([*parts, "## Targets", "\n".join(map(verdict_line, verdicts))]) + "\n"
