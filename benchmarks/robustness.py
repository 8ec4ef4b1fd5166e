"""One set of defaults in many settings: `python -m benchmarks.robustness FOLDER`, for docs/accuracy.md.

FOLDER holds Fashion-MNIST's four .gz files. The loop is an ordinary one, and only its criterion changes.
"""

import gzip
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
import typer
from torch import nn

import masking_fast as mf
from masking_fast.data.noise import corrupt, named_noise

CLASSES = [str(number) for number in range(10)]
STAY = torch.eye(10)


def uneven(noise):
    """The same flips, at rates from 5% to 55%."""
    flips = noise.to_dense() * (1 - STAY)
    rates = torch.linspace(0.05, 0.55, 10)[torch.arange(10) * 7 % 10, None]
    return mf.Transition.from_dense(rates * flips / flips.sum(1, keepdim=True) + (1 - rates) * STAY)


NOISES = {name: named_noise(name, CLASSES) for name in ("tridiagonal", "column", "block")}
NOISES |= {f"uneven {name}": uneven(NOISES[name]) for name in ("tridiagonal", "column")}
NOISES["pairs, 40%"] = mf.Transition.from_dense(0.6 * STAY + 0.4 * STAY.roll(1, 1))
NOISES["uniform, 45%"] = mf.Transition.from_dense(0.5 * STAY + 0.05)
NOISES["none"] = mf.Transition.from_dense(STAY)


@dataclass(frozen=True)
class Setting:
    noise: str
    cells: str = "the noise's"
    optimizer: str = "Adam"
    batch: int = 128
    samples: int = 300_000
    seeds: int = 3

    def criterion(self):
        own, full = NOISES[self.noise].support, mf.Mask.full(CLASSES)
        support = full if self.cells == "full support" else None
        return mf.MaskingLoss(full if self.cells == "full mask" else own, support=support)


SETTINGS = [
    *(Setting(noise) for noise in NOISES if noise != "none"),
    Setting("column", optimizer="SGD"),
    Setting("column", batch=32),
    Setting("column", batch=512),
    Setting("tridiagonal", samples=20_000),
    Setting("column", samples=20_000),
    Setting("column", samples=20_000, batch=32),
    Setting("column", samples=5_000_000, batch=512, seeds=1),
    Setting("tridiagonal", "full support"),
    Setting("tridiagonal", "full mask"),
    Setting("none", "full mask"),
]


def read_split(folder, name):
    def read(kind, header):
        data = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    images = F.avg_pool2d(read("images-idx3", 16).view(-1, 28, 28).float(), 2)
    return images.flatten(1) / 80 - 0.9, read("labels-idx1", 8).long()


def accuracy(setting, criterion, seed, train, test):
    torch.manual_seed(seed)
    images, given = train[0], corrupt(train[1], NOISES[setting.noise], seed)
    model = nn.Sequential(nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
    if setting.optimizer == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, fused=True)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    order = torch.cat([torch.randperm(len(images)) for _ in range(0, setting.samples, len(images))])
    batches = order[: setting.samples].split(setting.batch)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        criterion(model(images[batch]), given[batch]).backward()
        optimizer.step()
        schedule.step()
    return (model(test[0]).argmax(1) == test[1]).double().mean().item()


def main(folder: Path):
    torch.set_num_threads(1)
    data = read_split(folder, "train"), read_split(folder, "t10k")
    heads = "noise", "cells", "optimiser", "batch", "samples", "cross-entropy", "true transition"
    print("|", " | ".join(heads), "| `MaskingLoss` | total variation |\n" + "|---" * 9 + "|")
    for setting in SETTINGS:
        noise, runs = NOISES[setting.noise], []
        for seed in range(setting.seeds):
            fixed, learner = mf.MaskingLoss(noise.support, transition=noise, learn=False), setting.criterion()
            scores = [accuracy(setting, loss, seed, *data) for loss in (F.cross_entropy, fixed, learner)]
            runs.append([*scores, learner.transition().distance(noise)])
        *scores, distance = map(mean, zip(*runs, strict=True))
        names = setting.noise, setting.cells, setting.optimizer, str(setting.batch), f"{setting.samples:,}"
        print(
            "|",
            " | ".join([*names, *(f"{score:.1%}" for score in scores), f"{distance:.3f}"]),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
