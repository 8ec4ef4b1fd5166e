"""Runs one comparison. Each of its runs is a `train` run in a folder of its own, so the whole resumes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.markdown import Markdown

from masking_fast._base.errors import InputError, require_known
from masking_fast.io.atomic import write_whole
from masking_fast.train import ranks
from masking_fast.train.loader import Loader
from masking_fast.train.reproduce import report
from masking_fast.train.reproduce.paper import BUDGETS, COMPARISONS, VARIANTS
from masking_fast.train.run import load_data, train_in
from masking_fast.train.terminal import open_console, progress_bar

RESULTS_FORMAT_VERSION = 1


def run_comparison(
    name: str, out: Path, budget: str, seeds: int, methods: Sequence[str], changes: dict[str, Any]
) -> None:
    """Run `methods`, or else all, with each seed. `changes` are settings that overrule the budget's."""
    require_known("experiment", name, COMPARISONS)
    require_known("budget", budget, BUDGETS)
    if seeds < 1:
        raise InputError(f"--seeds must be at least 1, not {seeds}")
    comparison, console = COMPARISONS[name], open_console()
    variants = _chosen(comparison.variants(budget), methods)
    base = replace(
        comparison.budgets[budget], **{"data": comparison.data, "noise": comparison.noise, **changes}
    )
    if base.data is None:
        raise InputError(
            f"{comparison.title} is given out on request and cannot be downloaded: name its --data"
        )
    dataset = load_data(base)
    if len(dataset.classes) != comparison.classes:
        raise InputError(
            f"{name} is for {comparison.classes} classes, and {base.data} has {len(dataset.classes)}"
        )
    base = replace(base, mask=comparison.noise or name, clean_train=False)

    runs: dict[str, list[dict[str, Any]]] = {variant: [] for variant in variants}
    with progress_bar(console) as progress:
        loader = Loader(progress, base.workers)
        for seed in range(seeds):
            folder = out / f"seed-{seed}"
            for variant in variants:
                settings = VARIANTS[variant].settings(replace(base, seed=seed), folder / "noisy")
                console.print(f"\nseed {seed}, {variant}", style="bold")
                runs[variant].append(train_in(folder / variant, dataset, settings, loader))
    ranks.on_main(lambda: _save(name, budget, runs, out))
    console.print(Markdown(report.table(comparison, runs)))
    console.print(f"saved in {out}: table.md, curves.png and results.json")


def _chosen(variants: list[str], methods: Sequence[str]) -> list[str]:
    """A method's name stands for all of its rows."""
    for method in methods:
        require_known(
            "method", method, list(dict.fromkeys([*(VARIANTS[v].method for v in variants), *variants]))
        )
    return [v for v in variants if not methods or v in methods or VARIANTS[v].method in methods]


def _save(name: str, budget: str, runs: report.Runs, out: Path) -> None:
    comparison = COMPARISONS[name]
    results = {"format_version": RESULTS_FORMAT_VERSION, "experiment": name, "budget": budget, "runs": runs}
    write_whole(out / "results.json", json.dumps(results, indent=1).encode())
    write_whole(out / "table.md", report.table(comparison, runs).encode())
    write_whole(out / "curves.png", report.curves(comparison, runs))
