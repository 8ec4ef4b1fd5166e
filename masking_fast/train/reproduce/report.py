"""A comparison's table and curves."""

import io
from statistics import mean, stdev
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from masking_fast.train.reproduce.paper import VARIANTS, Comparison

Runs = dict[str, list[dict[str, Any]]]
"""For each variant, the metrics of each seed."""

COLOURS = {
    "noisy": "#7f7f7f",
    "mean-teacher": "#8c6d31",
    "vat": "#bcbd22",
    "mentornet": "#9edae5",
    "f-correction": "#0072b2",
    "s-adaptation": "#56b4e9",
    "masking-gan": "#cc79a7",
    "masking-elbo": "#e69f00",
    "masking": "#d55e00",
    "masking-plus": "#6a3d9a",
    "oracle": "#009e73",
    "clean": "#000000",
}


def table(comparison: Comparison, runs: Runs) -> str:
    """Markdown."""
    accuracies = {name: [100 * run["test_accuracy"] for run in seeds] for name, seeds in runs.items()}
    ours = {name: mean(values) for name, values in accuracies.items()}
    theirs = {name: figure for name in VARIANTS if (figure := comparison.published(name)) is not None}
    lines = [
        f"### {comparison.title}\n",
        "| method | epochs | accuracy | gap closed | transition error | published | its gap closed |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, seeds in runs.items():
        epochs, errors = seeds[0]["epochs"], [run["transition_error"] for run in seeds]
        cells = [
            name,
            f"{epochs} + {epochs}" if VARIANTS[name].estimate else str(epochs),
            f"{ours[name]:.1f}" + (f" ± {stdev(accuracies[name]):.1f}" if len(seeds) > 1 else ""),
            _gap_closed(ours, name),
            "" if None in errors else f"{mean(errors):.3f}",
            f"{theirs[name]:.1f}" if name in theirs else "",
            _gap_closed(theirs, name),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    first = next(iter(runs.values()))
    spread = f"mean ± standard deviation of {len(first)} seeds" if len(first) > 1 else "one seed"
    lines.append(
        f"\nLast-epoch test accuracy in percent, {spread}; {first[0]['settings']['model']} on "
        f"{first[0]['train_size']:,} images. The gap is from noisy to clean. Epochs before a + are those "
        f"of the noisy run that the method starts from. Published figures are {comparison.source}.\n"
    )
    return "\n".join(lines)


def _gap_closed(accuracy: dict[str, float], name: str) -> str:
    if name in ("noisy", "clean") or not {name, "noisy", "clean"} <= accuracy.keys():
        return ""
    gap = accuracy["clean"] - accuracy["noisy"]
    return f"{(accuracy[name] - accuracy['noisy']) / gap:.0%}" if gap > 0 else ""


def curves(comparison: Comparison, runs: Runs) -> bytes:
    """A PNG of test accuracy against epochs. A band spans the seeds.

    A method that starts from the noisy run is drawn from where that run ends.
    """
    figure = Figure(figsize=(6.6, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, seeds in runs.items():
        variant = VARIANTS[name]
        accuracy = 100 * np.array([[epoch["test_accuracy"] for epoch in run["history"]] for run in seeds])
        epochs = np.arange(1, accuracy.shape[1] + 1) + (accuracy.shape[1] if variant.estimate else 0)
        colour = COLOURS[variant.method]
        axes.fill_between(epochs, accuracy.min(0), accuracy.max(0), color=colour, alpha=0.12, linewidth=0)
        style = ".--" if variant.estimate == "percentile" or variant.twice else ".-"
        width = 2.4 if variant.method in ("masking", "masking-plus") else 1.3
        axes.plot(epochs, accuracy.mean(0), style, color=colour, lw=width, markevery=[-1], label=name)
    axes.set(title=comparison.title, xlabel="epoch", ylabel="test accuracy (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
