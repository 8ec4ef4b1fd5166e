"""Small data for the trainer, and its command as a function."""

import csv
import json
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from rich.progress import Progress
from safetensors.torch import load_file
from typer.testing import CliRunner

from masking_fast.cli import app
from masking_fast.data.dataset import Dataset, Split
from masking_fast.train.loader import Loader
from masking_fast.train.loop import Loop


def loader():
    return Loader(Progress(disable=True), workers=0)


def patterns(labels, side=8, blur=40):
    """One random pattern for each class, under noise: easy to learn, and no two images alike."""
    rng = np.random.default_rng(0)
    colours = rng.integers(40, 216, (max(labels) + 1, 1, 1, 3))
    noise = np.random.default_rng(len(labels)).normal(0, blur, (len(labels), side, side, 3))
    return list((colours[labels] + noise).clip(0, 255).astype(np.uint8))


def in_memory(count=120, side=8, classes=("a", "b", "c"), test_count=9, blur=40):
    def split(name, size):
        labels = [row % len(classes) for row in range(size)]
        return Split(
            [f"{name} {row}" for row in range(size)], patterns(labels, side, blur), torch.tensor(labels)
        )

    return Dataset(list(classes), split("train", count), split("test", test_count))


def write_images(root, paths, labels, **options):
    for path, pixels in zip(paths, patterns(labels, **options), strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / path)


def write_class_folders(root, classes=3, train=45, test=9, **options):
    for split, count in (("train", train), ("test", test)):
        labels = [row % classes for row in range(count)]
        write_images(
            root, [f"{split}/c{label}/{row}.png" for row, label in enumerate(labels)], labels, **options
        )
    return root


def command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def succeed(*arguments):
    result = command(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def error_of(result):
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def files_of(run):
    return {path.name: path.read_bytes() for path in run.glob("[!.]*") if path.is_file()}


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def weights_of(run):
    return load_file(run / "model.safetensors")


def assert_same_run(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)
    assert rows_of(first / "transition.csv") == rows_of(second / "transition.csv")
    assert metrics_of(first)["history"] == metrics_of(second)["history"]


class Stopped(BaseException):
    pass


@contextmanager
def stopped_after(steps):
    """Ends whatever trains inside it when that many steps, of any runs, have been taken."""
    step, left = Loop._step, iter(range(steps))

    def counted(*arguments):
        if next(left, None) is None:
            raise Stopped
        return step(*arguments)

    with patch.object(Loop, "_step", counted), pytest.raises(Stopped):
        yield
