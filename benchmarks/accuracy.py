"""The CIFAR table of docs/accuracy.md: `python -m benchmarks.accuracy DATA`, or the card's stage `accuracy`.

DATA holds `cifar10` and `cifar100`, as `masking-fast train` reads them, and `cifar10n.csv.gz`, a table with
the columns path, worst and random1. Each figure is a run with the default recipe. Several share the device,
each is recorded as it ends, and a recorded one is not repeated. With `--small`, the images are scaled to 16
pixels and the network is `fast-cnn`, so that a run takes a few minutes of one CPU core.
"""

import csv
import gzip
import multiprocessing
import os
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Annotated, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from benchmarks.card import record
from benchmarks.table import print_head, print_row
from benchmarks.trainer.step import random_images
from masking_fast.data.images import decode
from masking_fast.data.sources import read_dataset
from masking_fast.train.loader import Loader
from masking_fast.train.reproduce.paper import VARIANTS
from masking_fast.train.run import train_in
from masking_fast.train.settings import Settings

KIND, DATA_VARIABLE = "accuracy", "MASKING_FAST_BENCHMARK_DATA"
CLEAN = "cifar10", "cifar100"
# Each case's clean data. The paper's noises are drawn, and the others are columns of CIFAR-10N.
CASES = {
    "column": "cifar10",
    "tridiagonal": "cifar10",
    "block": "cifar100",
    "worst": "cifar10",
    "random1": "cifar10",
}
HUMAN = "worst", "random1"
SHORT, LONG = 10, 50
PLUS, CORRECTIONS = "masking-plus", ["f-correction-percentile", "s-adaptation-percentile"]
BASELINES = ["mentornet", "mean-teacher", "vat"]
DATASETS = {}  # Filled before the workers are forked.


class Run(NamedTuple):
    case: str
    variant: str
    epochs: int = SHORT
    seed: int = 0
    model: str = "wide-cnn"
    side: int = 32
    images: int | None = None


SmallRun = partial(Run, model="fast-cnn", side=16)
SMALL_CASES = {case: data for case, data in CASES.items() if case != "random1"}
# Many epochs of few images, which cross-entropy memorises.
MEMORISING = [SmallRun("worst", name, 30, images=4000) for name in ["noisy", *BASELINES, "masking", PLUS]]
UNHARMED = [SmallRun("cifar100", name) for name in ["noisy", "masking"]]  # On clean labels, with no mask.


def small_chains():
    yield from ([SmallRun(data, "noisy")] for data in CLEAN)
    for case in SMALL_CASES:
        yield [SmallRun(case, name) for name in ["noisy", *CORRECTIONS, "masking", PLUS]]
    yield from ([run] for run in MEMORISING + UNHARMED)


def chains():
    """The most telling come first. A chain's runs are made in turn: the later ones start from the first."""
    alone = [
        Run("worst", PLUS, LONG),
        *(Run(case, name) for name in (PLUS, "masking") for case in reversed(CASES)),
        *(Run(data, "noisy") for data in CLEAN),
        Run("cifar10", "noisy", LONG),
        Run("cifar10", "noisy", model="fast-cnn"),
    ]
    yield from ([run] for run in alone)
    yield from ([Run(case, name) for name in ["noisy", *CORRECTIONS]] for case in CASES)
    alone = [
        *(Run(case, name) for case in reversed(CASES) for name in BASELINES),
        *(Run(case, PLUS, LONG) for case in CASES if case != "worst"),
        Run("cifar100", "noisy", LONG),
        *(Run("cifar10", "noisy", seed=seed, model="fast-cnn") for seed in (1, 2)),
    ]
    yield from ([run] for run in alone)


def read_data(data):
    """Decoded once, for every worker and every set of labels."""

    def decoded(split):
        return replace(split, images=pool.map(decode, split.images, 500))

    with multiprocessing.get_context("fork").Pool() as pool:
        for name in CLEAN:
            dataset = read_dataset(str(data / name))
            DATASETS[name] = replace(dataset, train=decoded(dataset.train), test=decoded(dataset.test))
    with gzip.open(data / "cifar10n.csv.gz", "rt") as file:
        rows = {row["path"]: row for row in csv.DictReader(file)}
    clean = DATASETS["cifar10"]
    for column in HUMAN:
        labels = torch.tensor([clean.classes.index(rows[name][column]) for name in clean.train.names])
        DATASETS[column] = replace(clean, train=clean.train.relabelled(labels))


@cache
def loader():
    torch.set_num_threads(1)
    return Loader(Progress(disable=True, console=Console(quiet=True)), workers=0)


def train(folder, chain):
    with tempfile.TemporaryDirectory() as scratch:
        for run in chain:
            if accuracies(folder, run, seed=run.seed):
                continue
            noise = None if run.case in (*CLEAN, *HUMAN) else run.case
            recipe = {"model": run.model, "image_size": run.side, "epochs": run.epochs, "seed": run.seed}
            settings = Settings(noise=noise, cross_validate=False, **recipe)
            settings = VARIANTS[run.variant].settings(settings, Path(scratch, "noisy"))
            dataset = DATASETS[CASES[run.case] if noise else run.case]
            if run.images:
                rows = torch.arange(run.images) * len(dataset.train) // run.images
                dataset = replace(dataset, train=dataset.train.select(rows.tolist()))
            metrics = train_in(Path(scratch, run.variant), dataset, settings, loader())
            kept = {name: metrics[name] for name in ("test_accuracy", "transition_error", "device")}
            record.append(folder, KIND, **run._asdict(), **kept)


def train_all(folder, chains, jobs):
    (folder / record.NAME).touch()
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        pool.map(partial(train, folder), chains, chunksize=1)


def accuracies(folder, run, **only):
    """In percent, for each seed that is recorded."""
    facts = {name: value for name, value in run._asdict().items() if name != "seed"} | only
    return [
        100 * found["test_accuracy"] for found in record.read(folder, KIND) if facts.items() <= found.items()
    ]


def cell(folder, run):
    return f"{mean(found):.1f}" if (found := accuracies(folder, run)) else ""


def print_methods(folder, run_of, cases, methods_by_epochs):
    print_head("method", "epochs", *cases)
    for epochs, names in methods_by_epochs.items():
        for name in names:
            print_row(f"`{name}`", epochs, *(cell(folder, run_of(case, name, epochs)) for case in cases))
        print_row(
            "`clean`", epochs, *(cell(folder, run_of(data, "noisy", epochs)) for data in cases.values())
        )


def print_table(folder):
    print_methods(
        folder, Run, CASES, {SHORT: ["noisy", *BASELINES, *CORRECTIONS, "masking", PLUS], LONG: [PLUS]}
    )
    print(f"\nfast-cnn on clean CIFAR-10: {cell(folder, Run('cifar10', 'noisy', model='fast-cnn'))}")


def print_small_tables(folder):
    print_methods(folder, SmallRun, SMALL_CASES, {SHORT: ["noisy", *CORRECTIONS, "masking", PLUS]})
    for runs in (MEMORISING, UNHARMED):
        print()
        print_head(*(f"`{run.variant}`" for run in runs))
        print_row(*(cell(folder, run) for run in runs))


def run(folder, device, jobs=8):
    """On a CPU it is a rehearsal: one chain, on made-up images."""
    os.environ["ACCELERATE_USE_CPU"] = str(device.type == "cpu")
    if device.type == "cpu":
        DATASETS["cifar10"] = random_images(4, 20, 10)
        train_all(folder, [[Run("column", name, 1, model="fast-cnn") for name in ["noisy", *CORRECTIONS]]], 1)
    elif DATA_VARIABLE in os.environ:
        read_data(Path(os.environ[DATA_VARIABLE]))
        train_all(folder, list(chains()), jobs)
        print_table(folder)
    else:
        print(f"Not run: {DATA_VARIABLE} names no folder with the data.")


def main(
    data: Path,
    out: Path = Path("build/accuracy"),
    jobs: Annotated[int, typer.Option(help="Runs at a time. With 0, the recorded ones are reported.")] = 8,
    small: bool = False,
):
    if jobs:
        out.mkdir(parents=True, exist_ok=True)
        read_data(data)
        train_all(out, list(small_chains() if small else chains()), jobs)
    (print_small_tables if small else print_table)(out)


if __name__ == "__main__":
    typer.run(main)
