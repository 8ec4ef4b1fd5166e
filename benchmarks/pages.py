"""Fills the manual's tables, and draws its picture, from the results in benchmarks/measured.

Each file there holds the Markdown that a benchmark printed. After a new run, save its output over the file
and run `python -m benchmarks.pages`. A page asks for a table with a comment on the line before it:

    <!-- table: FILE; number: N; columns: A | B as TITLE; rows: REGEX -->

All but the file may be left out. `number` counts a file's tables from 1.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.table import markdown_row

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TABLE = r"(?:^\|.*\n)"
REQUEST = re.compile(rf"^(<!-- (table: .*) -->\n){TABLE}*", re.MULTILINE)
TITLES = {
    "`worst`": "CIFAR-10N worst",
    "`random1`": "CIFAR-10N random",
    "`aggregate`": "CIFAR-10N aggregate",
    "`cifar100n_25`": "CIFAR-100N",
    "`noisyag`": "NoisyAG-News",
    "`trec`": "TREC",
    "`hausa`": "Hausa news",
}


def read(file, number=1):
    """A table as one dict for each row."""
    text = (ROOT / "benchmarks" / "measured" / file).read_text(encoding="utf-8")
    lines = re.findall(f"{TABLE}+", text, re.MULTILINE)[int(number) - 1].splitlines()
    head, _, *rows = ([TITLES.get(c.strip(), c.strip()) for c in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def requested(table, number=1, columns=None, rows=""):
    found = [row for row in read(table, number) if re.search(rows, " ".join(row.values()))]
    shown = [column.split(" as ") for column in columns.split(" | ")] if columns else [[c] for c in found[0]]
    lines = [[column[-1] for column in shown], ["---"] * len(shown)]
    lines += [[row[column[0]] for column in shown] for row in found]
    return "".join(markdown_row(*line) + "\n" for line in lines)


def filled(text):
    def fill(request):
        return request[1] + requested(**dict(part.split(": ", 1) for part in request[2].split("; ")))

    return REQUEST.sub(fill, text)


def draw_accuracy(panel):
    rows = [row for row in read("checked.md") if row["checked a class"] == "30" and "%" not in row["clean"]]
    series = {
        "none checked": ("MaskingLoss, no mask", "C0"),
        "`MaskingLoss`": ("with 30 checked labels a class", "C1"),
        "clean": ("if all labels were clean", "0.8"),
    }
    for place, (column, (label, colour)) in enumerate(series.items()):
        gains = [float(row[column]) - float(row["cross-entropy"]) for row in rows]
        heights = [height + 0.28 * (place - 1) for height in range(len(rows))]
        bars = panel.barh(heights, gains, 0.28, label=label, color=colour)
        panel.bar_label(bars, fmt="{:+.1f}", padding=2, fontsize="x-small")
    panel.set_yticks(range(len(rows)), [row["labels"] for row in rows])
    panel.set(title="Real noisy labels", xlabel="points of test accuracy over cross-entropy", xlim=(-3, None))
    panel.legend(loc="upper right", fontsize="small", frameon=False)


def draw_speed(panel):
    kind = {"op": "loss", "mask": "tridiagonal", "dtype": "float32"}
    rows = [row for row in read("speed.md") if kind.items() <= row.items()]
    bars = panel.barh([row["B × C"] for row in rows], [float(row["cross-entropy"]) for row in rows])
    panel.bar_label(bars, fmt="{:.1f}×", padding=3, bbox={"color": "white", "pad": 0})
    panel.axvline(1, color="black", linewidth=0.8)
    panel.margins(x=0.12)
    panel.invert_yaxis()
    panel.set(title="Speed on a CPU, by batch × classes", xlabel="times as fast as F.cross_entropy")


def main():
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for draw, panel in zip((draw_accuracy, draw_speed), figure.subplots(1, 2), strict=True):
        draw(panel)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "results.png", dpi=120)


if __name__ == "__main__":
    main()
