"""`train` on 20,000 classes in Clothing1M's layout: `python -m benchmarks.trainer.many_classes`.

Its peer is the same command with `softmax(z) @ T` as the loss. That T is fixed, which is its cheapest form.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from PIL import Image

from benchmarks.table import print_head, print_row
from masking_fast.cli import app
from masking_fast.train.folder import RunFolder
from masking_fast.train.loop import Loop
from masking_fast.train.methods import masking

CLASSES, BATCHES, STEPS, TEST_IMAGES = 20_000, (128, 1024), 4, 100


def write_miniature(root):
    rng, count = np.random.default_rng(0), STEPS * max(BATCHES) + TEST_IMAGES
    paths = [f"images/{row % 10}/{row}.jpg" for row in range(count)]
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(root / path)
    pairs = [f"{path} {rng.integers(CLASSES)}" for path in paths]
    files = {
        "category_names_eng.txt": [f"item {number}" for number in range(CLASSES)],
        "noisy_label_kv.txt": pairs,
        "clean_label_kv.txt": pairs[:TEST_IMAGES],
        "noisy_train_key_list.txt": paths[TEST_IMAGES:],
        "clean_test_key_list.txt": paths[:TEST_IMAGES],
        "taxonomy.txt": [f"aisle {n // 100} > shelf {n // 10} > item {n}" for n in range(CLASSES)],
    }
    for name, lines in files.items():
        (root / name).write_text("\n".join(lines))


def use_a_dense_transition():
    class Dense(masking.Masking):
        def __init__(self, task):
            super().__init__(task)
            self.dense = self.criterion.transition().to_dense()

        def forward(self, logits, labels):
            return F.nll_loss((logits.softmax(1) @ self.dense).log(), labels)

    masking.METHOD = Dense


def train(root, batch, dense):
    """In a fresh process: the median seconds of a step, the peak MiB, and whether the head was fused."""
    step, seconds, out = Loop._step, [], root / f"run-{batch}-{dense}"

    def timed(*arguments):
        start, losses = time.perf_counter(), step(*arguments)
        seconds.append(time.perf_counter() - start)
        return losses

    Loop._step = timed
    if dense:
        use_a_dense_transition()
    options = {
        "out": out,
        "taxonomy": root / "taxonomy.txt",
        "epochs": 1,
        "batch-size": batch,
        "train-limit": STEPS * batch,
    }
    with redirect_stdout(sys.stderr):
        app(
            ["train", str(root), *(f"--{name}={value}" for name, value in options.items())],
            standalone_mode=False,
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return statistics.median(seconds[1:]), peak, RunFolder(out).metrics()["fused_head"]


def main():
    print_head("batch", "loss", "fused head", "step, ms", "peak memory of the process, MiB")
    with tempfile.TemporaryDirectory() as folder:
        write_miniature(Path(folder))
        for batch in BATCHES:
            for name, dense in (("`masking`", False), ("`softmax(z) @ T`", True)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak, fused = pool.submit(train, Path(folder), batch, dense).result()
                print_row(
                    f"{batch:,}", name, "yes" if fused else "no", f"{1e3 * seconds:,.0f}", f"{peak:,.0f}"
                )


if __name__ == "__main__":
    main()
