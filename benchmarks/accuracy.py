"""The CIFAR tables of docs/accuracy.md: `python -m benchmarks.accuracy CIFAR10 CIFAR100 CIFAR10N`.

Each figure is a `masking-fast train` run. Several share the device, and finished ones are not repeated.
"""

import csv
import gzip
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import mean, stdev
from typing import Annotated, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from benchmarks.table import print_head, print_row
from masking_fast.data.sources import read_dataset
from masking_fast.train.folder import MASK, METRICS
from masking_fast.train.loader import Loader
from masking_fast.train.reproduce.paper import VARIANTS
from masking_fast.train.run import train_in
from masking_fast.train.settings import Settings

# The data, and the noise or the column of CIFAR-10N that its labels have.
CASES = {
    "cifar10-column": ("cifar10", "column", None),
    "cifar10-tridiagonal": ("cifar10", "tridiagonal", None),
    "cifar100-block": ("cifar100", "block", None),
    "cifar10n-worst": ("cifar10", None, "worst"),
    "cifar10n-random1": ("cifar10", None, "random1"),
}
HUMAN = [case for case, (_, _, column) in CASES.items() if column]
DRAWN = [case for case in CASES if case not in HUMAN]
CLEAN = {"cifar10": ("cifar10", None, None), "cifar100": ("cifar100", None, None)}
PLUS, NO_MASK, LONGER = "masking-plus", "none", 4
SEEDS = range(3)
# Clean labels, wrong masks and missing ones.
DOUBTS = [
    ("cifar10", NO_MASK),
    ("cifar100", "block"),
    ("cifar10n-worst", "tridiagonal"),
    ("cifar10-tridiagonal", "column"),
]
FROM_NOISY = ["f-correction-percentile", "s-adaptation-percentile", "masking-gan"]
ROWS = ["noisy", "mean-teacher", "vat", "mentornet", *FROM_NOISY, "masking-elbo", "masking", PLUS, "oracle"]


class Run(NamedTuple):
    case: str
    variant: str
    seed: int = 0
    longer: int = 1
    mask: str | None = None

    def folder(self, out):
        name = self.variant if self.mask is None else f"{self.variant}-mask-{self.mask}"
        return out / f"epochs-x{self.longer}" / self.case / f"seed-{self.seed}" / name


def chains():
    """The runs of a chain are made in turn, as the later ones read the first's folder. Long ones lead."""
    for case in CASES:
        yield [Run(case, name) for name in ["noisy", *["masking"] * (case in HUMAN), *FROM_NOISY]]
    groups = [
        [Run(case, PLUS, longer=LONGER) for case in [*CASES, "cifar10"]],
        [Run(case, "noisy", longer=LONGER) for case in [*CLEAN, *HUMAN]],
        [Run("cifar10-column", "masking", longer=LONGER)],
        [Run(case, PLUS, seed) for seed in SEEDS for case in CASES],
        [Run(case, "vat") for case in CASES],
        [Run(case, "noisy", seed) for seed in SEEDS for case in CLEAN],
        [Run(case, PLUS, mask=mask) for case, mask in DOUBTS],
        [Run(case, "masking") for case in DRAWN],
        [Run(case, name) for name in ("mean-teacher", "mentornet") for case in CASES],
        [Run(case, "noisy", seed) for seed in SEEDS[1:] for case in HUMAN],
        [Run(case, "masking-elbo") for case in CASES],
        [Run(case, "oracle") for case in DRAWN],
        [Run(case, name, seed) for name in ("masking", "noisy") for seed in SEEDS[1:] for case in DRAWN],
    ]
    yield from ([run] for group in groups for run in group)


@cache
def loader():
    torch.set_num_threads(1)
    return Loader(Progress(disable=True, console=Console(quiet=True)), workers=0)


dataset_of = cache(read_dataset)


def train(chain, base, folders, out):
    for run in chain:
        data, noise, column = (CASES | CLEAN)[run.case]
        settings = replace(
            base,
            data=str(folders[data]),
            labels=column and str(out / f"{column}.csv"),
            noise=noise,
            mask=None if run.mask == NO_MASK else run.mask,
            epochs=base.epochs * run.longer,
            seed=run.seed,
        )
        settings = VARIANTS[run.variant].settings(settings, Run(run.case, "noisy").folder(out))
        proposed = Run(run.case, "masking").folder(out) / MASK
        if run.variant in ("masking-gan", "masking-elbo") and proposed.exists():  # Theirs would be the same.
            settings = replace(settings, mask=str(proposed))
        if not (run.folder(out) / METRICS).exists():
            dataset = dataset_of(settings.data, settings.labels, settings.train_limit)
            train_in(run.folder(out), dataset, settings, loader())


def write_labels(cifar10n, out):
    with gzip.open(cifar10n, "rt") as file:
        rows = list(csv.DictReader(file))
    out.mkdir(parents=True, exist_ok=True)
    for column in (CASES[case][2] for case in HUMAN):
        lines = (f"{row['path']},{row[column]}\n" for row in rows)
        (out / f"{column}.csv").write_text("path,label\n" + "".join(lines))


def finished(run, out):
    """The metrics of each seed that has been run."""
    files = (run._replace(seed=seed).folder(out) / METRICS for seed in SEEDS)
    return [json.loads(file.read_text()) for file in files if file.exists()]


def print_tables(out):
    def cell(run):
        found = [100 * metrics["test_accuracy"] for metrics in finished(run, out)]
        return f"{mean(found):.1f}" + (f" ± {stdev(found):.1f}" if found[1:] else "") if found else ""

    for longer, rows in [(1, ROWS), (LONGER, ["noisy", "masking", PLUS])]:
        print_head("method", *CASES)
        for name in rows:
            print_row(f"`{name}`", *(cell(Run(case, name, longer=longer)) for case in CASES))
        print_row("`clean`", *(cell(Run(data, "noisy", longer=longer)) for data, _, _ in CASES.values()))
        print()
    print_head("labels", "mask", "`noisy`", f"`{PLUS}`")
    for case, mask in DOUBTS:
        print_row(case, mask, cell(Run(case, "noisy")), cell(Run(case, PLUS, mask=mask)))
    longer = (Run("cifar10", name, longer=LONGER) for name in ("noisy", PLUS))
    print_row("cifar10, longer", NO_MASK, *map(cell, longer))


def main(
    cifar10: Path,
    cifar100: Path,
    cifar10n: Annotated[Path, typer.Argument(help="A gzipped table with the columns path, worst, random1.")],
    out: Path = Path("build/accuracy"),
    epochs: int = 12,
    batch_size: int = 512,
    train_limit: int | None = None,
    jobs: Annotated[int, typer.Option(help="Runs at a time. With 0, the finished ones are reported.")] = 12,
):
    if jobs:
        write_labels(cifar10n, out)
        base = Settings(model="small-cnn", epochs=epochs, batch_size=batch_size, train_limit=train_limit)
        folders = {"cifar10": cifar10, "cifar100": cifar100}
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
            started = [pool.submit(train, chain, base, folders, out) for chain in chains()]
        for job in started:
            job.result()
    print_tables(out)


if __name__ == "__main__":
    typer.run(main)
