"""`train --checked`, and the `clean_train` split."""

import numpy as np
import pytest
from kit.trainer import (
    assert_same_run,
    command,
    error_of,
    metrics_of,
    rows_of,
    stopped_after,
    succeed,
    write_images,
)

QUICK = "--epochs", 12, "--batch-size", 100, "--no-cross-validate"


def write_features(root, name, count, noisy=False):
    """Gives the true classes. With `noisy`, the first two classes mostly get each other's label."""
    generator, true = np.random.default_rng(count), np.arange(count) % 3
    exchanged = noisy & (true < 2) & (generator.random(count) < 0.65)
    root.mkdir(exist_ok=True)
    np.save(root / f"{name}.npy", np.eye(3)[true] + 0.25 * generator.standard_normal((count, 3)))
    np.save(root / f"{name}_labels.npy", np.where(exchanged, 1 - true, true))
    return true


@pytest.fixture
def data(tmp_path):
    true = write_features(tmp_path / "data", "train", 900, noisy=True)
    write_features(tmp_path / "data", "test", 90)
    lines = [f"train/{row},{true[row]}" for row in range(90)]
    (tmp_path / "checked.csv").write_text("\n".join(["sample,true", *lines, "train/99,", "test/0,0"]))
    return tmp_path / "data"


@pytest.mark.parametrize("method", ["masking", "masking-plus"])
def test_a_file_of_checked_labels_turns_the_classes_the_right_way_round(data, tmp_path, method):
    options = "--method", method, *QUICK
    output = succeed(
        "train", data, "--out", tmp_path / "run", "--checked", tmp_path / "checked.csv", *options
    )
    assert "90 checked labels" in output
    assert "1 more" in " ".join(output.split())
    assert metrics_of(tmp_path / "run")["test_accuracy"] > 0.9
    succeed("train", data, "--out", tmp_path / "alone", *options)
    assert metrics_of(tmp_path / "alone")["test_accuracy"] < 0.5


def test_a_run_continues_exactly_and_only_with_the_same_checked_labels(data, tmp_path):
    file = tmp_path / "checked.csv"
    arguments = "train", data, "--checked", file, *QUICK, "--epochs", 3, "--train-limit", 500, "--out"
    succeed(*arguments, tmp_path / "whole")
    with stopped_after(7):
        command(*arguments, tmp_path / "run")
    assert "continuing" in succeed(*arguments, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    file.write_text(file.read_text().replace(",1\n", ",2\n"))
    assert "other checked labels" in error_of(command(*arguments, tmp_path / "run"))


def test_a_method_that_cannot_use_them_says_so(data, tmp_path):
    options = "--checked", tmp_path / "checked.csv", "--method", "noisy"
    assert "noisy takes no --checked" in error_of(command("train", data, "--out", tmp_path / "run", *options))


def test_a_clean_split_is_learned_from_but_not_audited(data, tmp_path):
    write_features(data, "clean_train", 300)
    assert "300 checked labels" in succeed("train", data, "--out", tmp_path / "run", *QUICK)
    assert metrics_of(tmp_path / "run")["test_accuracy"] > 0.9
    assert len(rows_of(tmp_path / "run/labels.csv")) == 900
    succeed("train", data, "--out", tmp_path / "alone", *QUICK, "--no-clean-train")
    assert metrics_of(tmp_path / "alone")["test_accuracy"] < 0.5


def test_an_image_in_both_lists_has_a_given_and_a_checked_label(tmp_path):
    paths = [f"images/{row}.png" for row in range(20)]
    write_images(tmp_path, paths, [row % 2 for row in range(20)])
    lists = {"train": range(12), "clean_train": range(9, 16), "test": range(16, 20)}
    for name, rows in lists.items():
        lines = [f"{paths[row]} {0 if name == 'train' and row == 9 else row % 2}" for row in rows]
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    output = succeed("train", tmp_path, "--out", tmp_path / "run", "--model", "tiny-cnn", "--epochs", 1)
    assert "7 checked labels, of which 1 correct" in output
