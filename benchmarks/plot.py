"""The ratios as a picture: a row for each case, and a panel for each peer."""

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.cases import COMPILED, COPY, EAGER, HEAD_PEERS

PANELS = {
    "cross-entropy\n(the best of its forms)": HEAD_PEERS,
    "the same maths in PyTorch\n(the better of eager and compiled)": (EAGER, COMPILED),
    "a copy of the logits": (COPY,),
}
MARKERS = {"float32": "o", "bfloat16": "D", "float16": "s"}


def label(case):
    kind = [word for word in (case.op, case.mask) if word not in ("loss", "tridiagonal")]
    width = [f"width {case.width:,}"] if case.width else []
    return ", ".join([*kind, f"{case.batch:,} × {case.classes:,}", *width])


def draw(results, path):
    rows = sorted(
        results.speed,
        key=lambda row: (row.case.op != "loss", bool(row.case.width), row.case.op, row.case.logits),
    )
    labels = list(dict.fromkeys(label(row.case) for row in rows))
    figure = Figure(figsize=(12, 2.2 + 0.27 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (title, peers) in zip(panels, PANELS.items(), strict=True):
        for dtype, marker in MARKERS.items():
            shown = [row for row in rows if row.case.dtype == dtype and row.ratio(*peers)]
            heights = [labels.index(label(row.case)) for row in shown]
            panel.plot([row.ratio(*peers) for row in shown], heights, marker, label=dtype, alpha=0.8)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xscale="log")
        low, high = panel.get_xlim()
        panel.set_xlim(min(low, 0.45), max(high, 2.2))
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 30 else (1,)))
        panel.xaxis.set_major_formatter("{x:g}×")
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower right", ncols=3)
    figure.supxlabel("its time over ours: right of the line, ours is faster")
    figure.suptitle("{cpu}, {threads} threads, {kernels} kernels, torch {torch}".format(**results.machine))
    figure.savefig(path, dpi=120)
