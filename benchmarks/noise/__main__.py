"""The tables of docs/accuracy.md: `python -m benchmarks.noise grid` and `… real TABLES FEATURES`."""

from pathlib import Path

import torch
import torch.nn.functional as F
import typer

import masking_fast as mf
from benchmarks.noise import cases, data, training
from benchmarks.table import print_head, print_row

LOST, KEPT = 10, 30  # A class is lost if its accuracy is under 10% where cross-entropy's is over 30%.

app = typer.Typer(add_completion=False)


def mean_run(learner, draw, make_criterion, seeds):
    """The mean accuracy and the mean class accuracies. `draw` gives a seed's data."""
    runs = [training.run(learner, drawn := draw(seed), make_criterion(drawn), seed) for seed in range(seeds)]
    return sum(run[0] for run in runs) / seeds, sum(run[1] for run in runs) / seeds


@app.command()
def grid(tables: Path | None = None, features: Path | None = None, seeds: int = 3, held_out: bool = False):
    """Made-up noise: on the perceptron, and with --tables and --features on CIFAR-10's features too.

    --held-out runs only the third of the rows on which no constant of the rule was chosen.
    """
    sets = {"perceptron": data.made_up()}
    if tables and features:
        sets["features"] = data.real("worst", tables, features)
    print_head("learner", "noise", "classes", "cross-entropy", "true transition", *cases.MASKS)
    for name, even in sets.items():
        for noise in cases.NOISES:
            for long_tailed, base in enumerate([even, even.long_tailed()]):
                if not held_out or cases.held_out(name, noise, bool(long_tailed)):
                    row = grid_row(training.LEARNERS[name], base, noise, seeds)
                    print_row(name, noise, "long tail" if long_tailed else "even", *row)


def grid_row(learner, base, noise, seeds):
    def score(make_criterion):
        return mean_run(learner, lambda seed: cases.with_noise(base, noise, seed), make_criterion, seeds)

    plain, plain_classes = score(lambda _: F.cross_entropy)
    cells = dict.fromkeys(cases.MASKS, "")
    for name, mask in cases.masks_for(noise).items():
        accuracy, classes = score(lambda _, mask=mask: mf.MaskingLoss(mask))
        lost = int(((classes < LOST) & (plain_classes > KEPT)).sum())
        cells[name] = f"{accuracy:.1f}" + (f" ({lost} lost)" if lost else "")
    return f"{plain:.1f}", f"{score(training.true_transition)[0]:.1f}", *cells.values()


@app.command()
def real(tables: Path, features: Path, seeds: int = 3, cleanlab: bool = True):
    """Labels that people or rules got wrong, with no mask."""
    learner = training.LEARNERS["features"]
    losses = {
        "cross-entropy": lambda _: F.cross_entropy,
        "`MaskingLoss`": lambda drawn: mf.MaskingLoss(drawn.classes),
        "GCE": lambda _: training.generalised_cross_entropy,
        "true transition": training.true_transition,
    }
    print_head("labels", "wrong", "clean labels", *losses, *["cleanlab"] * cleanlab)
    for name in data.REAL_SETS:
        given = data.real(name, tables, features)
        plain = losses["cross-entropy"]
        columns = [(lambda _, given=given: training.with_true_labels(given), plain)]
        columns += [(lambda _, given=given: given, make) for make in losses.values()]
        columns += [
            (lambda seed, given=given: training.cleaned_by_cleanlab(learner, given, seed), plain)
        ] * cleanlab
        wrong = (given.given != given.true).double().mean()
        print_row(f"`{name}`", f"{wrong:.0%}", *(f"{mean_run(learner, *c, seeds)[0]:.1f}" for c in columns))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    app()
