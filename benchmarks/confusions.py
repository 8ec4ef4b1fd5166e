"""Real images under Clothing1M's label confusions: `python -m benchmarks.confusions CIFAR100 COUNTS`.

CIFAR100 is a copy in class folders, whose first 14 classes stand in for Clothing1M's. COUNTS is a CSV table
of images by true class (row) and noisy label (column), with a header and a first column of names.
"""

from dataclasses import replace
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
import typer
from rich.progress import Progress

import masking_fast as mf
from benchmarks.table import print_head, print_row
from masking_fast.data.clothing1m import CATEGORIES, CLOTHING1M
from masking_fast.data.dataset import Dataset
from masking_fast.data.noise import corrupt
from masking_fast.data.sources import read_dataset
from masking_fast.data.structures import named_mask
from masking_fast.train.device_model import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.loader import Loader
from masking_fast.train.settings import Settings

SETTINGS = Settings(model="tiny-cnn", epochs=12, mask=CLOTHING1M)
PAIR = torch.tensor([CATEGORIES.index("Knitwear"), CATEGORIES.index("Sweater")])


def contestants(counts):
    """Each row's method, and what replaces its criterion."""
    mask = named_mask(CLOTHING1M, CATEGORIES)
    true, start = (
        mf.Transition.from_dense(cells / cells.sum(1, keepdim=True))
        for cells in (counts, counts * mask.to_dense())
    )
    return true, {
        "`noisy`": ("noisy", None),
        "`masking`": ("masking", None),
        "`MaskingLoss`, started from the counts": ("masking", lambda: mf.MaskingLoss(mask, transition=start)),
        "the true transition": (
            "masking",
            lambda: mf.MaskingLoss(true.support, transition=true, learn=False),
        ),
        "`clean`": ("clean", None),
    }


def scores(dataset, settings, criterion, loader):
    """The accuracy on all classes, on the pair, and on the pair if its two names are exchanged."""
    run = Experiment(dataset, settings)
    if criterion:
        run.method.criterion = criterion()
    run.run(loader)
    test, classifier = dataset.test, Classifier(run.model, run.card, run.recipe.precision, 128)
    batches = classifier.predictions(loader.pipeline(test, run.card.image_size), range(len(test)))
    predicted = torch.cat([logits.argmax(1) for _, logits in batches])
    right, in_pair = predicted == test.labels, torch.isin(test.labels, PAIR)
    crossed = predicted == PAIR.sum() - test.labels
    return [100 * hits.double().mean().item() for hits in (right, right[in_pair], crossed[in_pair])]


def main(cifar100: Path, counts: Path, seeds: int = 3):
    torch.set_num_threads(1)
    cells = np.loadtxt(counts, delimiter=",", skiprows=1, usecols=range(1, len(CATEGORIES) + 1))
    true, rows = contestants(torch.from_numpy(cells))
    whole, loader = read_dataset(str(cifar100)), Loader(Progress(disable=True), workers=0)
    train, test = (
        split.select((split.labels < len(CATEGORIES)).nonzero()[:, 0].tolist())
        for split in (whole.train, whole.test)
    )
    noisy = [
        Dataset(CATEGORIES, train.relabelled(corrupt(train.labels, true, seed)), test)
        for seed in range(seeds)
    ]
    print_head("method", "all 14 classes", "Knitwear and Sweater", "those two, names exchanged")
    for name, (method, criterion) in rows.items():
        runs = [
            scores(dataset, replace(SETTINGS, method=method, seed=seed), criterion, loader)
            for seed, dataset in enumerate(noisy)
        ]
        print_row(name, *(f"{mean(own):.1f} ± {stdev(own):.1f}" for own in zip(*runs, strict=True)))


if __name__ == "__main__":
    typer.run(main)
