"""The file of results as Markdown, with a verdict on each target."""

from benchmarks.card import record
from benchmarks.card.cases import (
    COLUMN_CASE,
    CUT,
    EVERYDAY,
    HELD_OUT,
    LARGE,
    LIGER,
    LIGER_CASE,
    QUACK,
    TRITON,
)
from benchmarks.cases import (
    COMPILED_CROSS_ENTROPY,
    COPY,
    CROSS_ENTROPIES,
    CROSS_ENTROPY,
    HEAD_PEERS,
    OURS,
    Case,
)
from benchmarks.report import HEAD_PEERS as HEAD_COLUMNS
from benchmarks.report import SAME_MATHS, by_kind, head_memory_table, speed_table, table, verdict_line
from benchmarks.results import Row
from benchmarks.targets import Verdict, against_unfused, bounded, inverse, ratios

COLUMNS = (COPY, *CROSS_ENTROPIES, LIGER, QUACK, SAME_MATHS, TRITON, ("function", OURS))
LEGEND = """\
Forward and backward. "ours" is `MaskingLoss` with its learning, on the default back end, or for an op that it
lacks, our function. Each ratio is that contestant's time over ours, so above 1 ours is faster. "same maths"
is the better of eager and compiled PyTorch, and "function" is `masking_loss` or the op named."""


def rows(folder, kind, replay=False):
    found = [facts for facts in record.read(folder, kind) if facts.get("replay", False) == replay]
    return [Row(Case(**facts["case"]), facts["figures"], facts["nnz"], facts["gathered"]) for facts in found]


def judge(eager):
    large = [row for row in eager if row.case.op == "loss" and row.case.logits >= LARGE]
    mixed = [row for row in eager if row.case.op in ("smoothing", "mixup")]

    def at_least(least, rows, peer):
        return bounded("least", ratios(rows, peer), least=least)

    def only(*cases):
        return [row for row in eager if row.case in cases]

    return [
        Verdict(
            "a copy",
            "within 1.15× its time, from 128 million logits",
            bounded("most", inverse(ratios(large, COPY)), most=1.15),
        ),
        Verdict(
            "compiled cross-entropy",
            "1.35×, from 128 million logits",
            at_least(1.35, large, COMPILED_CROSS_ENTROPY),
        ),
        Verdict("Liger", "1.5× at 8,192 × 128,256", at_least(1.5, only(LIGER_CASE), LIGER)),
        Verdict("eager cross-entropy", "1× at everyday sizes", at_least(1, only(*EVERYDAY), CROSS_ENTROPY)),
        Verdict("eager cross-entropy", "1× with smoothing or mixup", at_least(1, mixed, CROSS_ENTROPY)),
        Verdict(
            "eager cross-entropy", "1.5× with a column mask", at_least(1.5, only(COLUMN_CASE), CROSS_ENTROPY)
        ),
        against_unfused(eager, (*HEAD_PEERS, LIGER, CUT)),
    ]


def markdown(folder):
    (machine,) = record.read(folder, "machine")
    stages = [[s["name"], s["outcome"], f"{s['seconds']:.0f}"] for s in record.read(folder, "stage")]
    skipped = [f"- {facts['case']}: {facts['reason']}" for facts in record.read(folder, "skipped")]
    eager, replayed, memory = rows(folder, "speed"), rows(folder, "speed", True), rows(folder, "memory")
    verdicts = judge(eager if "capability" in machine else [])  # A rehearsal meets none.
    losses, heads = by_kind(eager)
    parts = [
        "# Results on a GPU",
        ", ".join(f"{key}: {value}" for key, value in machine.items()),
        table(["stage", "outcome", "seconds"], stages),
        *["## Speed", LEGEND, speed_table([row for row in losses if row.case not in HELD_OUT], COLUMNS)],
        *[
            "## Shapes that nothing was tuned on",
            speed_table([row for row in losses if row.case in HELD_OUT], COLUMNS),
        ],
        *["## Under graph replay", speed_table(replayed, [*CROSS_ENTROPIES, TRITON])],
        *["## The fused head", speed_table(heads, [*HEAD_COLUMNS, LIGER, CUT])],
        *(["## Peak memory of a head, MiB", head_memory_table(memory)] if memory else []),
        *(["## Not timed", "\n".join(skipped)] if skipped else []),
        *["## Targets", "\n".join(map(verdict_line, verdicts))],
    ]
    return "\n\n".join(parts) + "\n"


def write(folder, device):
    text = markdown(folder)
    (folder / "results.md").write_text(text, encoding="utf-8")
    print(f"\n{text}")
