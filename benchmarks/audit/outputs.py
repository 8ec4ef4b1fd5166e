"""Out-of-sample outputs on noisy CIFAR: each half of the images is scored by a model of the other half."""

import csv
import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import typer
from rich.progress import Progress

from masking_fast.data.noise import corrupt, named_noise
from masking_fast.data.sources import read_dataset
from masking_fast.train.classifier import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.loader import Loader
from masking_fast.train.settings import Settings

HUMAN = "aggregate", "random1", "worst"
SETTINGS = Settings(method="noisy", model="tiny-cnn", epochs=12)


def human_labels(file, dataset):
    with gzip.open(file, "rt", newline="") as text:
        rows = {row["path"]: row for row in csv.DictReader(text)}
    number = {name: i for i, name in enumerate(dataset.classes)}
    return {name: torch.tensor([number[rows[path][name]] for path in dataset.train.names]) for name in HUMAN}


def save_outputs(dataset, label_sets, out):
    halves = [dataset.train.select(range(first, len(dataset.train), 2)) for first in (0, 1)]
    loader, few = Loader(Progress(disable=True), 0), dataset.test.select(range(100))
    for name, labels in label_sets.items():
        if (out / f"{name}.npz").exists():
            continue
        logits = torch.empty(len(labels), len(dataset.classes))
        for own, other in ((0, 1), (1, 0)):
            run = Experiment(
                replace(dataset, train=halves[own].relabelled(labels[own::2]), test=few), SETTINGS
            )
            classifier = Classifier(run.run(loader).model, run.card, run.recipe.precision, 512)
            batches = classifier.predictions(loader.pipeline(halves[other], 32), range(len(halves[other])))
            logits[other::2] = torch.cat([scores for _, scores in batches])
        np.savez(out / name, logits=logits, given=labels, true=dataset.train.labels, classes=dataset.classes)


def main(cifar10: Path, cifar100: Path, cifar10n: Path, out: Path = Path("build/audit")):
    """CIFAR10N is a gzipped table with the columns path, aggregate, random1 and worst."""
    out.mkdir(parents=True, exist_ok=True)
    for folder, noises in ((cifar10, ("tridiagonal", "column")), (cifar100, ("block",))):
        dataset = read_dataset(str(folder))
        sets = {name: corrupt(dataset.train.labels, named_noise(name, dataset.classes), 0) for name in noises}
        save_outputs(dataset, sets | (human_labels(cifar10n, dataset) if folder == cifar10 else {}), out)


if __name__ == "__main__":
    typer.run(main)
