"""A weak CNN from scratch, whose own mistakes look like noise: `python -m benchmarks.noise.cnn CIFAR10`."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image
from torch import nn

from benchmarks.noise import cases, methods
from benchmarks.noise.data import Data, label_tables
from benchmarks.table import print_head, print_row

MASKS_BY_NOISE = {
    "none": ("none",),
    "tridiagonal": ("right", "none"),
    "column": ("right", "none"),
    "pairs": ("right", "transposed"),
}


@dataclass(frozen=True)
class Cnn:
    epochs: int = 4
    batch: int = 128
    rate: float = 0.1

    def build(self, data, seed):
        torch.manual_seed(seed)
        layers = []
        for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
            layers += [
                nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(True),
            ]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, data.classes))
        return model.to(memory_format=torch.channels_last)

    def train(self, model, data, step, seed):
        """SGD, at a rate that rises for 15% of the run and falls to zero. Every other batch is mirrored."""
        optimizer = torch.optim.SGD(
            model.parameters(), momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True
        )
        generator = torch.Generator().manual_seed(seed)
        epochs = [torch.randperm(len(data.given), generator=generator) for _ in range(self.epochs)]
        batches = torch.cat(epochs).split(self.batch)
        for done, rows in enumerate(batches):
            progress, images = done / len(batches), data.inputs[rows]
            optimizer.param_groups[0]["lr"] = self.rate * min(progress / 0.15, (1 - progress) / 0.85)
            optimizer.zero_grad()
            step(model, images.flip(3) if done % 2 else images, data.given[rows], progress).backward()
            optimizer.step()
        return model.eval()


def halved(folder):
    """The images of a folder of class folders, at half their width, and their classes."""
    paths = sorted(folder.glob("*/*.jpg"))
    pixels = torch.from_numpy(np.stack([Image.open(path).convert("RGB").reduce(2) for path in paths]))
    classes = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return (pixels.permute(0, 3, 1, 2) / 255 - 0.47) / 0.25, torch.from_numpy(classes)


def by_people(clean, tables, column):
    """With one of CIFAR-10N's columns as its labels."""
    table = label_tables(column, tables)[0].sort_values("path")
    return replace(clean, given=torch.from_numpy(np.unique(table["given"], return_inverse=True)[1]))


def main(cifar10: Path, tables: Path | None = None, seeds: int = 3, first_seed: int = 0):
    """With --tables, it also trains on CIFAR-10N's labels."""
    images, true = halved(cifar10 / "train")
    clean = Data(images, true, true, *halved(cifar10 / "test"))
    print_head("noise", "mask", "cross-entropy", "`MaskingLoss`", "`MaskingPlus`")
    rows = {}
    if tables:
        worst = by_people(clean, tables, "worst")
        rows["`worst`"] = (lambda _: worst), {"none": clean.classes}
    for noise, names in MASKS_BY_NOISE.items():
        rows[noise] = cases.noisy(clean, noise), {name: cases.mask(noise, name) for name in names}
    for noise, (draw, masks) in rows.items():
        score = methods.scorer(Cnn(), draw, range(first_seed, first_seed + seeds))
        plain = score(methods.cross_entropy)
        for name, mask in masks.items():
            ours = (score(method(mask)).beside(plain) for method in (methods.masking, methods.masking_plus))
            print_row(noise, name, plain, *ours)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    typer.run(main)
