"""Classes of very different sizes, with 20% of the labels wrong: `python -m benchmarks.noise.uneven`."""

from dataclasses import replace

import numpy as np
import torch
import typer

from benchmarks.noise import data, methods, training
from benchmarks.table import print_head, print_row

SMALL = training.Learner(32, 500, 64, 5e-3)


def clusters(sizes, distance, seed):
    """One Gaussian cluster for each class. The test set has the same shares."""
    generator = torch.Generator().manual_seed(seed)
    true = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    inputs, test_inputs = (
        distance * torch.eye(len(sizes), 16)[true] + torch.randn(len(true), 16, generator=generator)
        for _ in range(2)
    )
    return data.Data(inputs, true, true, test_inputs, true)


def mislabelled(clean, share, seed):
    """That share of the labels goes evenly to the other classes."""
    generator = torch.Generator().manual_seed(seed + 1000)
    step = torch.randint(1, clean.classes, clean.true.shape, generator=generator)
    wrong = torch.rand(len(step), generator=generator) < share
    return replace(clean, given=(clean.true + step * wrong) % clean.classes)


def accuracy_and_f1(model, drawn):
    """The F1 score is over all classes but the first, as for tags with an `O`."""
    predicted, true = model(drawn.test_inputs).argmax(1), drawn.test_true
    found = ((predicted == true) & (true > 0)).sum()
    return 100 * (predicted == true).double().mean(), 2 * found / ((predicted > 0).sum() + (true > 0).sum())


def main(seeds: int = 3):
    print_head("class sizes", "cross-entropy", "`MaskingLoss`", "`MaskingPlus`")
    for sizes, distance in [([1500, 300, 75], 3), ([8200, 600, 600, 300, 300], 2.2)]:
        draws = [mislabelled(clusters(sizes, distance, seed), 0.2, seed) for seed in range(seeds)]
        cells = []
        for method in (methods.cross_entropy, methods.masking(len(sizes)), methods.masking_plus(len(sizes))):
            runs = [
                accuracy_and_f1(methods.trained(SMALL, d, method, seed), d) for seed, d in enumerate(draws)
            ]
            cells.append("{:.1f} ({:.2f})".format(*np.mean(runs, 0)))
        print_row(", ".join(map(str, sizes)), *cells)


if __name__ == "__main__":
    torch.set_num_threads(1)
    typer.run(main)
