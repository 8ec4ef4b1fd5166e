"""Checked labels, for docs/accuracy.md: `python -m benchmarks.noise.checked --help`.

The constants were chosen on the draws from 100 up, and the tables use those from 0.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import typer
from rich.progress import Progress
from sklearn.linear_model import LogisticRegression

import masking_fast as mf
from benchmarks.noise import data, training
from benchmarks.table import print_head, print_row
from masking_fast.data.noise import corrupt
from masking_fast.train.experiment import Experiment
from masking_fast.train.loader import Loader
from masking_fast.train.run import load_data
from masking_fast.train.settings import Settings

SETS = ["hausa", "trec", "noisyag", "cifar100n_25", "worst"]
LEARNER, UNCHECKED = training.LEARNERS["features"], -100
KNITWEAR, SWEATER = 2, 4

app = typer.Typer(add_completion=False)


def at_random(drawn, count, seed):
    return torch.randperm(len(drawn.true), generator=torch.Generator().manual_seed(seed))[:count]


def only(rows, drawn):
    return torch.full_like(drawn.true, UNCHECKED).index_copy(0, rows, drawn.true[rows])


def with_loss(drawn, rows, seed, teacher=False):
    """The accuracy, and each class's."""
    model = LEARNER.build(drawn, seed)
    criterion = mf.MaskingPlus(model, drawn.classes) if teacher else mf.MaskingLoss(drawn.classes)

    def step(model, inputs, labels, progress):
        extra = (inputs, progress) if teacher else ()
        return criterion(model(inputs), labels[:, 0], *extra, checked=labels[:, 1] if len(rows) else None)

    both = replace(drawn, given=torch.stack([drawn.given, only(rows, drawn)], 1))
    return training.recalls(LEARNER.train(model, both, step, seed), drawn)


def with_trainer(drawn, rows, seed):
    """`masking-fast train` with its defaults. Rows that have no given label make up a `clean_train` split."""
    labelled = drawn.given != UNCHECKED
    splits = {
        "train": (drawn.inputs[labelled], drawn.given[labelled]),
        "test": (drawn.test_inputs, drawn.test_true),
    }
    with tempfile.TemporaryDirectory() as folder:
        settings, table = Settings(data=folder, seed=seed), Path(folder, "checked.csv")
        if not labelled.all():
            splits["clean_train"] = drawn.inputs[rows], drawn.true[rows]
        elif len(rows):
            table.write_text("sample,true\n" + "".join(f"train/{row},{drawn.true[row]}\n" for row in rows))
            settings = replace(settings, checked=str(table))
        for name, (inputs, labels) in splits.items():
            np.save(Path(folder, name), inputs)
            np.save(Path(folder, f"{name}_labels"), labels)
        result = Experiment(load_data(settings), settings).run(Loader(Progress(disable=True), 0))
    return 100 * result.metrics["test_accuracy"]


def logistic_regression():
    return LogisticRegression(C=1 / (2 * LEARNER.penalty), max_iter=200)


def clean_learning(seed):
    from cleanlab.classification import CleanLearning

    return CleanLearning(logistic_regression(), seed=seed, find_label_issues_kwargs={"n_jobs": 1})


def score(model, drawn, rows, labels, **options):
    model.fit(drawn.inputs[rows].numpy(), labels[rows].numpy(), **options)
    return 100 * np.mean(model.predict(drawn.test_inputs.numpy()) == drawn.test_true.numpy())


def accuracies(drawn, rows, seed):
    everyone, checked = slice(None), only(rows, drawn)
    apart = replace(drawn, given=drawn.given.index_fill(0, rows, UNCHECKED))
    return {
        "checked alone": score(logistic_regression(), drawn, rows, drawn.true),
        "cleanlab": score(clean_learning(seed), drawn, everyone, checked.where(checked >= 0, drawn.given)),
        "`MaskingLoss`": with_loss(drawn, rows, seed)[0],
        "`MaskingPlus`": with_loss(drawn, rows, seed, teacher=True)[0],
        "`MaskingClassifier`": score(
            mf.MaskingClassifier(random_state=seed), drawn, everyone, drawn.given, checked=checked
        ),
        "`train`": with_trainer(drawn, rows, seed),
        "`MaskingLoss`, apart": with_loss(apart, rows, seed)[0],
        "`MaskingPlus`, apart": with_loss(apart, rows, seed, teacher=True)[0],
        "`train`, apart": with_trainer(apart, rows, seed),
    }


@app.command()
def real(tables: Path, features: Path, draws: int = 3):
    """Rows drawn at random, and the mean share of the gap from cross-entropy to clean labels."""
    shares = {}
    for name in SETS:
        drawn = data.real(name, tables, features)
        noisy, clean = (
            np.mean([training.run(LEARNER, labelled, F.cross_entropy, seed)[0] for seed in range(draws)])
            for labelled in (drawn, training.with_true_labels(drawn))
        )
        alone = np.mean([with_loss(drawn, torch.arange(0), seed)[0] for seed in range(draws)])
        trained_alone = np.mean([with_trainer(drawn, torch.arange(0), seed) for seed in range(draws)])
        for each in (10, 30):
            runs = (accuracies(drawn, at_random(drawn, each * drawn.classes, n), n) for n in range(draws))
            found = {
                "cross-entropy": noisy,
                "none checked": alone,
                "`train`, none checked": trained_alone,
                **pd.DataFrame(runs).mean(),
                "clean": clean,
            }
            if not shares:
                print_head("labels", "checked a class", *found)
            print_row(f"`{name}`", each, *(f"{accuracy:.1f}" for accuracy in found.values()))
            shares.setdefault(each, []).append([(x - noisy) / (clean - noisy) for x in found.values()])
    for each, rows in shares.items():
        print_row("share of the gap", each, *(f"{share:.0%}" for share in np.mean(rows, 0)))


def picks(drawn, count, seed):
    """`to_check` always offers the same places, so each seed audits the rows in another order."""
    order = at_random(drawn, len(drawn.true), seed + 50)
    shuffled = drawn.select(order)
    judge = mf.MaskingClassifier(penalty=LEARNER.penalty, cv=3, max_iter=300, random_state=seed)
    findings = judge.fit(shuffled.inputs.numpy(), shuffled.given.numpy()).findings_
    return {
        "none": order[:0],
        "random": at_random(drawn, count, seed),
        "twice as many": at_random(drawn, 2 * count, seed),
        "`to_check`": order[findings.to_check(count)],
        "top suspects": order[findings.suspects[:count]],
        "corrections alone": order[shuffled.given != shuffled.true][:count],
    }


@app.command()
def picked(tables: Path, features: Path, each: int = 15, draws: int = 3):
    """`MaskingLoss`, with `each` rows a class picked in several ways."""
    for name in SETS:
        drawn = data.real(name, tables, features)
        found = pd.DataFrame(
            {way: with_loss(drawn, rows, n)[0] for way, rows in picks(drawn, each * drawn.classes, n).items()}
            for n in range(draws)
        ).mean()
        if name == SETS[0]:
            print_head("labels", *found.keys())
        print_row(f"`{name}`", *(f"{accuracy:.1f}" for accuracy in found))


@app.command()
def clothing(tables: Path, features: Path, draws: int = 3):
    """Clothing1M's confusions, put on the last 14 classes of `cifar100n_25`, with 20 rows checked a class."""
    counts = torch.tensor(pd.read_csv(tables / "clothing1m_confusion.csv", index_col=0).to_numpy())
    noise = mf.Transition.from_dense(counts / counts.sum(1, keepdim=True))
    whole = data.real("cifar100n_25", tables, features)
    first = whole.classes - len(counts)
    kept, test = whole.select(whole.true >= first), whole.test_true >= first
    true, held_out = kept.true - first, (whole.test_inputs[test], whole.test_true[test] - first)
    print_head("draw", "loss", "accuracy", "knitwear", "sweater")
    for seed in range(draws):
        drawn = data.Data(kept.inputs, corrupt(true, noise, seed), true, *held_out)
        for name, (accuracy, classes) in {
            "none checked": with_loss(drawn, torch.arange(0), seed),
            "checked": with_loss(drawn, at_random(drawn, 20 * len(counts), seed), seed),
            "true transition": training.run(LEARNER, drawn, training.true_transition(drawn), seed),
        }.items():
            print_row(seed, name, *(f"{x:.1f}" for x in (accuracy, classes[KNITWEAR], classes[SWEATER])))


@app.command()
def speed(tables: Path, features: Path):
    """A fit to the 50,000 × 256 features of `worst`."""
    drawn = data.real("worst", tables, features)
    print_head("classifier", "CPU seconds", "accuracy")
    for model in [mf.MaskingClassifier(random_state=0), clean_learning(0)] * 2:
        start = time.process_time()
        accuracy = score(model, drawn, slice(None), drawn.given)
        print_row(type(model).__name__, f"{time.process_time() - start:.1f}", f"{accuracy:.1f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    app()
