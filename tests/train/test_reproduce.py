"""`masking-fast reproduce`, on a few images."""

import json
from statistics import mean, stdev

import pytest
from kit.trainer import command, error_of, metrics_of, stopped_after, succeed, write_class_folders
from PIL import Image

from masking_fast.train.methods import method_names
from masking_fast.train.reproduce import report
from masking_fast.train.reproduce.paper import COMPARISONS, VARIANTS


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("data"), classes=10, train=40, test=20)


def cells_of(table):
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in table.splitlines()
        if line.startswith("| ")
    ]
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}


def test_every_method_has_a_row():
    assert {variant.method for variant in VARIANTS.values()} == set(method_names())


def test_the_papers_budget_has_its_steps_and_no_longer_run():
    comparison = COMPARISONS["cifar10-column"]
    budget = comparison.budgets["paper"]
    assert budget.epochs * 50_000 / budget.batch_size == 150_000
    assert set(VARIANTS) - set(comparison.variants("paper")) == {"masking-twice"}


def test_a_comparison_resumes_and_reports_its_runs(data, tmp_path):
    arguments = [
        "reproduce",
        "cifar10-column",
        "--data",
        data,
        "--out",
        tmp_path,
        "--epochs",
        1,
        "--batch-size",
        20,
    ]
    with stopped_after(2 * 4):
        command(*arguments)
    trained = succeed(*arguments, "--seeds", 2).count("epoch 1/")
    assert trained == 2 * len(VARIANTS) - 4

    table = cells_of((tmp_path / "table.md").read_text(encoding="utf-8"))
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(table) == list(results["runs"]) == list(VARIANTS)
    for name, row in table.items():
        runs = [metrics_of(tmp_path / f"seed-{seed}" / name) for seed in range(2)]
        assert results["runs"][name] == runs
        assert [run["settings"]["seed"] for run in runs] == [0, 1]
        assert runs[0]["epochs"] == (2 if name == "masking-twice" else 1)
        assert (runs[0]["labels_changed"] == 0) == (name == "clean")
        accuracies = [100 * run["test_accuracy"] for run in runs]
        assert row["accuracy"] == f"{mean(accuracies):.1f} ± {stdev(accuracies):.1f}"
    assert Image.open(tmp_path / "curves.png").width > 500
    assert "has --epochs 1, where" in error_of(command(*arguments, "--epochs", 2))


@pytest.mark.parametrize(
    ("name", "published"),
    [("cifar10-column", "56%"), ("cifar10-tridiagonal", "80%"), ("cifar100-block", "84%")],
)
def test_the_share_of_the_gap(name, published):
    run = {"epochs": 1, "transition_error": None, "settings": {"model": "m"}, "train_size": 1}
    runs = {
        name: [{**run, "test_accuracy": x}] for name, x in [("noisy", 0.4), ("masking", 0.7), ("clean", 0.8)]
    }
    row = cells_of(report.table(COMPARISONS[name], runs))["masking"]
    assert (row["accuracy"], row["gap closed"], row["its gap closed"]) == ("70.0", "75%", published)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mnist", "unknown experiment 'mnist': choose from cifar10-column,"),
        ("cifar10-column --budget huge", "choose from small, paper"),
        ("cifar10-column --seeds 0", "--seeds must be at least 1"),
        ("cifar10-column --method gan", "unknown method 'gan'"),
        ("clothing1m", "name its --data"),
        ("cifar100-block --data DATA", "is for 100 classes"),
    ],
)
def test_bad_arguments_are_named(data, tmp_path, arguments, message):
    words = [data if word == "DATA" else word for word in arguments.split()]
    assert message in error_of(command("reproduce", *words, "--out", tmp_path / "out"))
    assert not (tmp_path / "out").exists()
