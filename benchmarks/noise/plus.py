"""`MaskingPlus` on the accuracy suite, beside cross-entropy: `python -m benchmarks.noise.plus --help`.

Both views of a sample are the same here, so the figures owe nothing to augmentation.
"""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
import typer

import masking_fast as mf
from benchmarks.noise import cases, data, training
from benchmarks.noise.__main__ import KEPT, LOST
from benchmarks.table import print_head, print_row

SMALL = training.Learner(32, 500, 64, 5e-3)

app = typer.Typer(add_completion=False)


def trained(learner, drawn, mask, seed):
    """With `MaskingPlus`, or with cross-entropy if `mask` is None."""
    model = learner.build(drawn, seed)
    if mask is None:
        return learner.train(model, drawn, training.of_logits(F.cross_entropy), seed)
    criterion = mf.MaskingPlus(model, mask)
    return learner.train(
        model, drawn, lambda model, x, y, progress: criterion(model(x), y, x, progress), seed
    )


def mean_scores(learner, draw, mask, seeds, score=training.recalls):
    runs = [score(trained(learner, drawn := draw(seed), mask, seed), drawn) for seed in range(seeds)]
    return [sum(column) / seeds for column in zip(*runs, strict=True)]


@app.command()
def grid(seeds: int = 3, held_out_only: bool = False):
    """Made-up noise on the perceptron, under each mask."""
    print_head("noise", "classes", "held out", "cross-entropy", *cases.MASKS)
    learner, even = training.LEARNERS["perceptron"], data.made_up()
    for noise in cases.NOISES:
        for long_tailed, base in enumerate([even, even.long_tailed()]):
            held_out = cases.held_out("perceptron", noise, bool(long_tailed))
            if held_out or not held_out_only:
                labels = noise, "long tail" if long_tailed else "even", "yes" if held_out else ""
                print_row(*labels, *grid_row(learner, base, noise, seeds))


def grid_row(learner, base, noise, seeds):
    def score(mask):
        return mean_scores(learner, lambda seed: cases.with_noise(base, noise, seed), mask, seeds)

    plain, plain_classes = score(None)
    cells = dict.fromkeys(cases.MASKS, "")
    for name, mask in cases.masks_for(noise).items():
        accuracy, classes = score(mask)
        lost = int(((classes < LOST) & (plain_classes > KEPT)).sum())
        cells[name] = f"{accuracy:.1f}" + (f" ({lost} lost)" if lost else "")
    return f"{plain:.1f}", *cells.values()


@app.command()
def real(tables: Path, features: Path, seeds: int = 3):
    """Labels that people or rules got wrong, with no mask, and the same sets with their true labels."""
    print_head("labels", "cross-entropy", "`MaskingPlus`", "clean: cross-entropy", "clean: `MaskingPlus`")
    for name in data.REAL_SETS:
        given = data.real(name, tables, features)
        accuracies = (
            mean_scores(training.LEARNERS["features"], lambda _, labelled=labelled: labelled, mask, seeds)[0]
            for labelled in (given, training.with_true_labels(given))
            for mask in (None, given.classes)
        )
        print_row(f"`{name}`", *(f"{accuracy:.1f}" for accuracy in accuracies))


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


@app.command()
def uneven(seeds: int = 3):
    """Classes of very different sizes, with 20% of the labels wrong and no mask."""
    print_head("class sizes", "cross-entropy", "its F1", "`MaskingPlus`", "its F1")
    for sizes, distance in [([1500, 300, 75], 3), ([8200, 600, 600, 300, 300], 2.2)]:

        def draw(seed, sizes=sizes, distance=distance):
            return mislabelled(clusters(sizes, distance, seed), 0.2, seed)

        scores = (mean_scores(SMALL, draw, mask, seeds, accuracy_and_f1) for mask in (None, len(sizes)))
        cells = (cell for accuracy, f1 in scores for cell in (f"{accuracy:.1f}", f"{f1:.2f}"))
        print_row(", ".join(map(str, sizes)), *cells)


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
