"""The trainer's speed on a GPU: `python -m benchmarks.trainer.throughput`, or the card's stage `trainer`.

Small images: the seconds of an epoch of CIFAR's size. Photographs, in Clothing1M's layout: images a second,
beside the same steps on a batch that is on the GPU already, and beside a plain PyTorch loop.
The trainer runs with `--cuda-graph`.
"""

import os
import tempfile
import time
from collections import deque
from itertools import islice, repeat
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from rich.progress import Progress
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.card import record
from benchmarks.table import print_head, print_row
from benchmarks.trainer.pipeline import MEAN, STD
from benchmarks.trainer.step import loop_for, random_images
from masking_fast.data.clothing1m import CATEGORIES, RELEASE
from masking_fast.data.sources import read_dataset
from masking_fast.train import ranks
from masking_fast.train.loader import Loader
from masking_fast.train.settings import Settings

KIND = "trainer"
SMALL = [
    ("wide-cnn", "masking"),
    ("wide-cnn", "noisy"),
    ("wide-cnn", "masking-plus"),
    ("fast-cnn", "masking"),
]
WIDTH, HEIGHT, DISTINCT = 500, 375, 64


class Size(NamedTuple):
    small_images: int = 50_000
    model: str = "resnet50"
    side: int = 224
    batch: int = 32
    classes: tuple[int, ...] = (14, 100_000)
    warm_up: int = 40  # More steps than the workers can have ready.
    steps: int = 200


REHEARSAL = Size(small_images=8, model="test_resnet", side=72, batch=2, classes=(14, 20), warm_up=1, steps=2)


def graphed(**settings):
    return Settings(**settings, cuda_graph=ranks.world().device.type == "cuda")


def seconds_of(steps, count):
    synchronize = torch.get_device_module(ranks.world().device).synchronize
    synchronize()
    start = time.perf_counter()
    deque(islice(steps, count), maxlen=0)
    synchronize()
    return time.perf_counter() - start


def epoch_seconds(dataset, loader, model, method):
    """The median of a run's later epochs, without scoring and saving."""
    loop = loop_for(dataset, graphed(method=method, noise="column", model=model, epochs=5))
    epochs = loop.run(loader.pipeline(dataset.train, 32), dict, lambda state: None, loader.progress)
    seconds_of(epochs, 2)
    return median(seconds_of(epochs, 1) for _ in range(3))


def write_photographs(root, size):
    """Parts of scikit-learn's two photographs, in `images`, and Clothing1M's lists for each class count."""
    rng, photos = np.random.default_rng(0), load_sample_images().images
    count = size.batch * (size.warm_up + size.steps)
    paths = [f"images/{row % 10}/{row},{row}.jpg" for row in range(count + 1)]
    for row, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if DISTINCT <= row < count:
            os.link(root / paths[row % DISTINCT], root / path)
        else:
            top, left = rng.integers(np.subtract(photos[0].shape[:2], (HEIGHT, WIDTH)))
            Image.fromarray(photos[row % 2][top : top + HEIGHT, left : left + WIDTH]).save(
                root / path, quality=90
            )
    for classes in size.classes:
        (copy := root / str(classes)).mkdir()
        (copy / "images").symlink_to(root / "images")
        names = CATEGORIES if classes == len(CATEGORIES) else [f"item {number}" for number in range(classes)]
        (copy / "category_names_eng.txt").write_text("\n".join(names))
        for role, listed in {"train": paths[:count], "test": paths[count:]}.items():
            keys, labels = RELEASE[role]
            (copy / keys).write_text("\n".join(listed))
            (copy / labels).write_text("\n".join(f"{path} {rng.integers(classes)}" for path in listed))


class Ready:
    """A pipeline that gives one batch, which is on the device, again and again."""

    def __init__(self, size, device):
        self.pixels = torch.randint(
            256, (size.batch, size.side, size.side, 3), dtype=torch.uint8, device=device
        )

    def augmented(self, batches, draws):
        return repeat(self.pixels, len(batches))


def trainer_steps(root, classes, size, loader, device):
    """The steps of one run's first epoch, on its files, and those of its second, with no input pipeline."""
    dataset = read_dataset(str(root / str(classes)))
    mask = None if classes == len(CATEGORIES) else "block"
    settings = graphed(
        mask=mask, model=size.model, image_size=size.side, batch_size=size.batch, optimizer="sgd"
    )
    loop = loop_for(dataset, settings)
    images = loader.pipeline(dataset.train, size.side, check=False)
    return {
        "trainer": loop._train_epoch(images, 1, lambda state: None),
        "no input pipeline": loop._train_epoch(Ready(size, device), 2, lambda state: None),
    }


def plain_steps(root, classes, size, workers, device):
    """It has the trainer's workers, and its bfloat16, channels-last order and pinned memory."""
    usual = [
        transforms.RandomResizedCrop(size.side),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
    ]
    images = ImageFolder(root / "images", transforms.Compose([*usual, transforms.Normalize(MEAN, STD)]))
    on_gpu = device.type == "cuda"
    batches = DataLoader(
        images, size.batch, shuffle=True, num_workers=workers, pin_memory=on_gpu, drop_last=True
    )
    with device:
        model = timm.create_model(size.model, num_classes=classes).to(memory_format=torch.channels_last)
        transition = torch.full((classes, classes), 0.4 / classes, dtype=torch.bfloat16).fill_diagonal_(0.6)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=5e-4)
    for inputs, labels in batches:
        inputs = inputs.to(device, non_blocking=True, memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.nll_loss(
                (model(inputs).softmax(1) @ transition).log(), labels.to(device, non_blocking=True)
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def images_a_second(steps, size):
    seconds_of(steps, size.warm_up)
    return size.batch * size.steps / seconds_of(steps, size.steps)


def time_small_images(folder, size, loader):
    dataset = random_images(32, size.small_images, 10)
    for model, method in SMALL:
        case = {"case": f"{model}, `{method}`", "contestant": "epoch"}
        if not measured(folder, case):
            record.append(folder, KIND, **case, value=epoch_seconds(dataset, loader, model, method))


def time_photographs(folder, root, classes, size, loader, device):
    case = {"case": f"{size.model}, {classes:,} classes, batches of {size.batch}"}
    if not measured(folder, case | {"contestant": "no input pipeline"}):
        for name, steps in trainer_steps(root, classes, size, loader, device).items():
            record.append(folder, KIND, **case, contestant=name, value=images_a_second(steps, size))
    if not measured(folder, case | {"contestant": "plain loop"}):
        steps = plain_steps(root, classes, size, loader.workers, device)
        record.append(folder, KIND, **case, contestant="plain loop", value=images_a_second(steps, size))


def measured(folder, facts):
    return any(facts.items() <= found.items() for found in record.read(folder, KIND))


def run(folder, device):
    """Measures what `folder`'s record lacks. On a CPU it is a rehearsal, with tiny sizes."""
    size, workers = (REHEARSAL, 0) if device.type == "cpu" else (Size(), None)
    os.environ["ACCELERATE_USE_CPU"] = str(device.type == "cpu")
    (folder / record.NAME).touch()
    loader = Loader(Progress(disable=True), workers)
    time_small_images(folder, size, loader)
    with tempfile.TemporaryDirectory() as root:
        write_photographs(Path(root), size)
        for classes in size.classes:
            time_photographs(folder, Path(root), classes, size, loader, device)
    print_head("case", "measured", "seconds an epoch, or images a second")
    for found in record.read(folder, KIND):
        print_row(
            found["case"], found["contestant"], f"{found['value']:,.{3 * (found['contestant'] == 'epoch')}f}"
        )


def main(out: Path = Path("build/throughput"), device: str = "cuda"):
    out.mkdir(parents=True, exist_ok=True)
    run(out, torch.device(device))


if __name__ == "__main__":
    typer.run(main)
