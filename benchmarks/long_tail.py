"""Accuracy on long-tailed classes with flips among siblings: `python -m benchmarks.long_tail`.

The features are synthetic: each class is a Gaussian, whose centre lies near those of its four siblings.
"""

import torch
import torch.nn.functional as F
import typer

import masking_fast as mf
from benchmarks.table import print_head, print_row

WIDTH, SIBLINGS, FLIPPED = 48, 5, 0.4
LEAST_SAMPLES, MEAN_SAMPLES, TEST_SAMPLES = 3, 15, 3
EPOCHS, STEPS_PER_EPOCH, RATE = 8, 150, 0.02
# The spread of a class, beside centres of spread 1, and whether all its flips go to one sibling.
SETTINGS = [(1.2, False), (0.7, False), (1.2, True)]


def draw(classes, spread, one_way):
    """The training set, the balanced test set, and the transition."""
    torch.manual_seed(0)
    families = torch.randn(classes // SIBLINGS, WIDTH).repeat_interleave(SIBLINGS, 0)
    centres = F.normalize(0.7 * families + torch.randn(classes, WIDTH)) * WIDTH**0.5
    by_zipf = torch.multinomial(
        1 / (torch.randperm(classes) + 10.0), (MEAN_SAMPLES - LEAST_SAMPLES) * classes, True
    )
    true, test = (
        torch.cat([torch.arange(classes).repeat(LEAST_SAMPLES), by_zipf]),
        torch.arange(classes).repeat(TEST_SAMPLES),
    )

    mask = mf.Mask.block(classes, SIBLINGS)
    row, column = mask.indices()
    flips = FLIPPED * (column % SIBLINGS == (row + 1) % SIBLINGS) if one_way else FLIPPED / (SIBLINGS - 1)
    noise = mf.Transition(mask, torch.where(row == column, 1 - FLIPPED, flips))
    given = true - true % SIBLINGS + torch.multinomial(noise.values.view(classes, -1)[true], 1)[:, 0]
    train_x, test_x = (centres[y] + spread * torch.randn(len(y), WIDTH) for y in (true, test))
    counts = true.bincount()
    return (train_x, given), (test_x, test, counts[test] <= counts.median()), noise, int(counts.median())


def accuracies(head, train, test):
    """Over all classes, and over the rarer half."""
    torch.manual_seed(1)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.Adam(head.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, EPOCHS * STEPS_PER_EPOCH)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(train[0])).tensor_split(STEPS_PER_EPOCH):
            optimiser.zero_grad()
            head(train[0][rows], train[1][rows]).backward()
            optimiser.step()
            schedule.step()
    features, true, rare = test
    right = (head.topk(features).classes[:, 0] == true).double()
    return f"{100 * right.mean():.1f} / {100 * right[rare].mean():.1f}"


def main(classes: int = 10_000):
    print_head("spread", "flips go to", "median class", "cross-entropy", "true transition", "learned")
    for spread, one_way in SETTINGS:
        train, test, noise, median = draw(classes, spread, one_way)
        heads = [
            mf.LinearMaskingLoss(WIDTH, mf.Mask.identity(classes), learn=False),
            mf.LinearMaskingLoss(WIDTH, noise.support, transition=noise, learn=False),
            mf.LinearMaskingLoss(WIDTH, noise.support),
        ]
        where = "one sibling" if one_way else "all siblings"
        print_row(spread, where, f"{median} samples", *(accuracies(head, train, test) for head in heads))


if __name__ == "__main__":
    typer.run(main)
