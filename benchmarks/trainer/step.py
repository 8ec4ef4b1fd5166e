"""A `masking` step against a `noisy` one, in the trainer's own loop: `python -m benchmarks.trainer.step`."""

from itertools import repeat

import torch
import typer

from benchmarks.table import print_head, print_row
from benchmarks.trainer.turns import median_seconds
from masking_fast.data.dataset import Dataset, Split
from masking_fast.train.batches import Pass
from masking_fast.train.device_model import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.loop import Loop
from masking_fast.train.settings import Settings
from masking_fast.train.trackers import tracked_accelerator

# The model, side, batch, classes, noise and turns.
CASES = [
    ("tiny-cnn", 32, 128, 10, "tridiagonal", 150),
    ("tiny-cnn", 32, 128, 100, "block", 150),
    ("fast-cnn", 32, 128, 10, "tridiagonal", 25),
]


def random_images(side, count, classes):
    pixels = torch.randint(256, (count, side, side, 3), dtype=torch.uint8)
    split = Split([str(row) for row in range(count)], list(pixels.numpy()), torch.arange(count) % classes)
    return Dataset([str(number) for number in range(classes)], split, split)


def loop_for(dataset, settings):
    """The trainer's loop, as `Experiment.run` makes it."""
    run = Experiment(dataset, settings)
    classifier = Classifier(run.model, run.card, run.recipe.precision, run.recipe.batch_size)
    if run.method.fusable is not None:
        classifier.fuse_head()
    with tracked_accelerator(settings, None) as accelerator:
        return Loop(classifier, run.method, run.recipe, settings, accelerator)


def stepper(method, model, side, batch, classes, noise):
    """One update on pixels that are ready, so that no input pipeline dilutes the difference."""
    settings = Settings(method=method, noise=noise, model=model, batch_size=batch, epochs=100_000)
    loop = loop_for(random_images(side, batch, classes), settings)
    loop.objective.train()
    pixels = torch.randint(256, (batch, side, side, 3), dtype=torch.uint8)
    return lambda: loop._step([Pass(torch.arange(batch), 1.0)], repeat((pixels,)))


def main(threads: int = 1):
    torch.set_num_threads(threads)
    print_head("model", "batch", "classes", "`noisy`, ms", "`masking`, ms", "ratio")
    for model, side, batch, classes, noise, turns in CASES:
        steps = {name: stepper(name, model, side, batch, classes, noise) for name in ("noisy", "masking")}
        noisy, masking = median_seconds(steps, turns, warm_up=5).values()
        figures = f"{1e3 * noisy:.2f}", f"{1e3 * masking:.2f}", f"{masking / noisy:.3f}"
        print_row(f"{model}, {side} px", batch, f"{classes:,}", *figures)


if __name__ == "__main__":
    typer.run(main)
