"""The file of results as Markdown, with a verdict on each target."""

from benchmarks.card import record
from benchmarks.card.cases import COPY, LARGE, LIGER, PAPER_SHAPES
from benchmarks.cases import (
    COMPILED,
    COMPILED_CROSS_ENTROPY,
    CROSS_ENTROPY,
    DENSE,
    EAGER,
    MODULE,
    OURS,
    UNFUSED,
    Case,
)
from benchmarks.report import (
    CASE_COLUMNS,
    by_kind,
    describe,
    head_memory_table,
    speed_table,
    table,
    verdict_line,
)
from benchmarks.results import Row
from benchmarks.targets import Verdict, against_unfused, bounded, inverse, ratios

PEERS = (
    "triton",
    "cuda",
    MODULE,
    EAGER,
    COMPILED,
    CROSS_ENTROPY,
    COMPILED_CROSS_ENTROPY,
    LIGER,
    DENSE,
)
HEAD_PEERS = MODULE, UNFUSED, CROSS_ENTROPY, COMPILED_CROSS_ENTROPY, LIGER
LEGEND = """\
Forward and backward, with autograd on the calling thread; medians. "ours" is the default back end.
Each ratio is that contestant's time over ours, so above 1 ours is faster. "eager" and "compiled" are the same
maths in PyTorch, and "dense" is `softmax(z) @ T`."""
BANDWIDTH_LEGEND = "Two reads of the logits and one write, beside a copy of them in the same run."


def rows(folder, kind, replay=False):
    found = [facts for facts in record.read(folder, kind) if facts.get("replay", False) == replay]
    return [Row(Case(**facts["case"]), facts["figures"], facts["nnz"], facts["gathered"]) for facts in found]


def share_of_copy(row):
    """A copy moves the logits twice, and a step three times."""
    return 1.5 * row.ratio(COPY)


def judge(eager, replayed):
    large = [row for row in eager if row.case.op == "loss" and row.case.logits >= LARGE]
    paper = [row for row in replayed if (row.case.batch, row.case.classes) in PAPER_SHAPES]

    def shares(least, most):
        return {row.case: share_of_copy(row) for row in large if least <= row.case.classes <= most}

    either = {row.case: max(row.ratio(COMPILED) / 3, share_of_copy(row) / 0.9) for row in large}
    many = [row for row in large if row.case.classes >= 1000]
    return [
        Verdict("a copy", "0.9× from 4,096 classes", bounded("least", shares(4096, 2**63), least=0.9)),
        Verdict("a copy", "0.7× at 256 to 1,024 classes", bounded("least", shares(256, 1024), least=0.7)),
        Verdict("the same maths, compiled", "3×, or 0.9× a copy", bounded("least share", either, least=1)),
        Verdict(
            "F.cross_entropy", "2× from 1,000 classes", bounded("least", ratios(many, CROSS_ENTROPY), least=2)
        ),
        Verdict("Liger", "within 1.05× its time", bounded("most", inverse(ratios(large, LIGER)), most=1.05)),
        Verdict(
            "F.cross_entropy under graph replay",
            "within 1.2× its time, at the shapes of CIFAR and Clothing1M",
            bounded("most", inverse(ratios(paper, CROSS_ENTROPY)), most=1.2),
        ),
        against_unfused(eager),
    ]


def bandwidth_table(rows):
    def cells(row):
        rates = [
            moves * row.case.logit_bytes / row.figures[name] / 1e9 for moves, name in [(3, OURS), (2, COPY)]
        ]
        return [*describe(row.case), *(f"{rate:,.0f}" for rate in rates), f"{share_of_copy(row):.0%}"]

    header = [*CASE_COLUMNS, "ours, GB/s", "copy, GB/s", "share"]
    return table(header, [cells(row) for row in rows if row.case.op == "loss" and row.case.logits >= LARGE])


def markdown(folder):
    (machine,) = record.read(folder, "machine")
    stages = [[s["name"], s["outcome"], f"{s['seconds']:.0f}"] for s in record.read(folder, "stage")]
    skipped = [f"- {facts['case']}: {facts['reason']}" for facts in record.read(folder, "skipped")]
    eager, replayed, memory = rows(folder, "speed"), rows(folder, "speed", True), rows(folder, "memory")
    verdicts = judge(eager, replayed) if "capability" in machine else judge([], [])  # A rehearsal meets none.
    losses, heads = by_kind(eager)
    parts = [
        "# Results on a card",
        ", ".join(f"{key}: {value}" for key, value in machine.items()),
        table(["stage", "outcome", "seconds"], stages),
        *["## Speed", LEGEND, speed_table(losses, PEERS)],
        *["## Under graph replay", speed_table(replayed, [*PEERS[:6], DENSE])],
        *["## The fused head", speed_table(heads, HEAD_PEERS)],
        *["## Bandwidth", BANDWIDTH_LEGEND, bandwidth_table(eager)],
        *(["## Peak memory of a head, MiB", head_memory_table(memory)] if memory else []),
        *(["## Not timed", "\n".join(skipped)] if skipped else []),
        *["## Targets", "\n".join(map(verdict_line, verdicts))],
    ]
    return "\n\n".join(parts) + "\n"


def write(folder, device):
    text = markdown(folder)
    (folder / "results.md").write_text(text, encoding="utf-8")
    print(f"\n{text}")
