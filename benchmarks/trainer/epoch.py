"""An epoch of each method against one of `noisy`: `python -m benchmarks.trainer.epoch`.

It includes cropping the images, and is timed after the first quarter of a run, when every part is at work.
"""

from functools import partial

import torch
import typer
from rich.progress import Progress

from benchmarks.table import print_head, print_row
from benchmarks.trainer.step import loop_for, random_images
from benchmarks.trainer.turns import median_seconds
from masking_fast.train.loader import Loader
from masking_fast.train.methods import method_names
from masking_fast.train.settings import Settings


def main(model: str = "small-cnn", batch: int = 128, steps: int = 12, turns: int = 6, threads: int = 1):
    torch.set_num_threads(threads)
    loader, warm_up, epochs = Loader(Progress(disable=True), workers=0), turns // 3 + 1, {}
    for method in method_names():
        settings = Settings(
            method=method, noise="column", model=model, batch_size=batch, epochs=warm_up + turns + 1
        )
        loop = loop_for(random_images(32, steps * batch, 10), settings)
        images = loader.pipeline(loop.objective.method.split(), 32)
        epochs[method] = partial(next, loop.run(images, dict, lambda state: None, loader.progress))
    seconds = median_seconds(epochs, turns, warm_up)
    print_head("method", "ms a step", "times `noisy`")
    for method, taken in seconds.items():
        print_row(f"`{method}`", f"{1e3 * taken / steps:.2f}", f"{taken / seconds['noisy']:.2f}")


if __name__ == "__main__":
    typer.run(main)
