"""The tables of docs/accuracy.md: `python -m benchmarks.noise grid` and `… real TABLES FEATURES`."""

from functools import partial
from pathlib import Path

import torch
import typer

from benchmarks.noise import cases, data, methods, training
from benchmarks.table import print_head, print_row

app = typer.Typer(add_completion=False)


@app.command()
def grid(
    tables: Path | None = None,
    features: Path | None = None,
    seeds: int = 3,
    first_seed: int = 0,
    held_out: bool = False,
    plus: bool = False,
):
    """Made-up noise: on the perceptron, and with --tables and --features on CIFAR-10's features too.

    --held-out runs only the rows on which no constant of the rule was chosen, and --plus runs MaskingPlus.
    """
    sets, method = {"perceptron": data.made_up()}, methods.masking_plus if plus else methods.masking
    if tables and features:
        sets["features"] = data.real("worst", tables, features)
    print_head("learner", "noise", "classes", "cross-entropy", "true transition", *cases.MASKS)
    for name, even in sets.items():
        for noise in cases.NOISES:
            for long_tailed, base in enumerate([even, even.long_tailed()]):
                if not held_out or cases.held_out(name, noise, bool(long_tailed)):
                    draw, learner = cases.noisy(base, noise), training.LEARNERS[name]
                    score = methods.scorer(learner, draw, range(first_seed, first_seed + seeds))
                    print_row(name, noise, "long tail" if long_tailed else "even", *row(score, noise, method))


def row(score, noise, method):
    plain = score(methods.cross_entropy)
    cells = {name: score(method(mask)).beside(plain) for name, mask in cases.masks_for(noise).items()}
    return plain, score(methods.true_transition), *(cells.get(name, "") for name in cases.MASKS)


@app.command()
def real(tables: Path, features: Path, seeds: int = 3, cleanlab: bool = True, true_labels: bool = False):
    """Labels that people or rules got wrong, with no mask. --true-labels trains on the right ones."""
    learner = training.LEARNERS["features"]
    scorer = partial(methods.scorer, learner, seeds=range(seeds))
    peers = {"GCE": methods.generalised_cross_entropy, "true transition": methods.true_transition}
    peers, cleanlab = ({}, False) if true_labels else (peers, cleanlab)
    others = *peers, *["cleanlab"] * cleanlab, "true labels"
    print_head("labels", "wrong", "cross-entropy", "`MaskingLoss`", "`MaskingPlus`", *others)
    for name in data.REAL_SETS:
        given = data.real(name, tables, features)
        given = training.with_true_labels(given) if true_labels else given
        score = scorer(lambda _, given=given: given)
        plain = score(methods.cross_entropy)
        cells = [score(ours(given.classes)).beside(plain) for ours in (methods.masking, methods.masking_plus)]
        cells += map(score, peers.values())
        if cleanlab:
            cells.append(scorer(partial(training.cleaned_by_cleanlab, learner, given))(methods.cross_entropy))
        cells.append(scorer(lambda _, given=given: training.with_true_labels(given))(methods.cross_entropy))
        print_row(f"`{name}`", f"{(given.given != given.true).double().mean():.0%}", plain, *cells)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    app()
