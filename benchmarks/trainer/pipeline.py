"""The input pipeline against torchvision's `ImageFolder`: `python -m benchmarks.trainer.pipeline CIFAR`.

CIFAR is a copy in class folders. Both sides give shuffled, augmented and normalised float32 batches.
"""

import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image
from rich.progress import Progress
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.table import print_head, print_row
from benchmarks.trainer.turns import median_seconds
from masking_fast.data.pipeline import draw_epoch, open_pipeline
from masking_fast.data.sources import read_dataset
from masking_fast.train.models import ModelCard

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PHOTOS = {(500, 375): 512, (1600, 1200): 128}  # The width and height, and how many.
CIFAR_IMAGES = 5_000


def write_photos(root, size, count):
    """scikit-learn's two photographs, tiled where they are too small, since enlarging would blur them."""
    for label, photo in enumerate(load_sample_images().images):
        image = Image.fromarray(np.tile(photo, (3, 3, 1))[: size[1], : size[0]])
        for split, images in (("train", count // 2), ("test", 1)):
            (folder := root / split / str(label)).mkdir(parents=True)
            for number in range(images):
                image.save(folder / f"{number}.jpg", quality=90)


def compare(name, root, count, side, batch, crop, workers):
    usual = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    folder = ImageFolder(root / "train", transforms.Compose(usual))
    peer = DataLoader(
        Subset(folder, torch.randperm(len(folder))[:count].tolist()),
        batch,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    split, card = read_dataset(str(root), train_limit=count).train, ModelCard("", [], side, MEAN, STD)

    def opened():
        return open_pipeline(split, side, workers, Progress(disable=True), torch.device("cpu"))

    def epoch(pipeline):
        order, draws = draw_epoch(count, seed=0, epoch=1, flip=True)
        deque(map(card.normalise, pipeline.augmented(order.split(batch), draws)), maxlen=0)

    kept = opened()
    contestants = {"peer": lambda: deque(peer, maxlen=0), "first": lambda: epoch(opened())}
    theirs, *ours = median_seconds(contestants | {"later": lambda: epoch(kept)}, turns=7, warm_up=0).values()
    print_row(name, f"{count / theirs:,.0f}", *(f"{count / own:,.0f} ({theirs / own:.1f}×)" for own in ours))


def main(cifar: Path, workers: int = 0):
    torch.set_num_threads(1)
    print_head("images a second", "`ImageFolder`", "ours, first epoch", "ours, later epochs")
    compare("CIFAR", cifar, CIFAR_IMAGES, 32, 128, transforms.RandomCrop(32, padding=4), workers)
    for size, count in PHOTOS.items():
        with tempfile.TemporaryDirectory() as root:
            write_photos(Path(root), size, count)
            name = f"{size[0]} × {size[1]} to 224"
            compare(name, Path(root), count, 224, 32, transforms.RandomResizedCrop(224), workers)


if __name__ == "__main__":
    typer.run(main)
