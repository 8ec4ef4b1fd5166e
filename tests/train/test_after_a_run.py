"""What a user does with a finished run: `--compare`, `predict` and `--init`."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from kit.trainer import (
    command,
    error_of,
    loader,
    metrics_of,
    rows_of,
    succeed,
    weights_of,
    write_images,
)

from masking_fast import Mask
from masking_fast.data.sources import read_dataset
from masking_fast.train.experiment import Experiment
from masking_fast.train.settings import Settings
from masking_fast.train.verdict import paired_interval
from masking_fast.train.weights import load_classifier

OPTIONS = "--model", "tiny-cnn", "--mask", "full", "--epochs", 2


def write_photos(root, classes, count=20):
    labels = [row % len(classes) for row in range(count * len(classes))]
    write_images(root, [f"{classes[label]}/{row}.png" for row, label in enumerate(labels)], labels)
    return root


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), ["cat", "dog", "eel"])


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    succeed("train", photos, "--out", folder := tmp_path_factory.mktemp("run"), *OPTIONS)
    return folder


@pytest.fixture
def features(tmp_path):
    """Labels that mostly flip one way, and a clean test split."""
    rng, true = np.random.default_rng(0), np.arange(900) % 3
    given = np.where(rng.random(900) < 0.3, (true + 1) % 3, true)
    for split, labels in (("train", given), ("test", true)):
        np.save(tmp_path / split, 2 * np.eye(3)[true] + rng.normal(size=(900, 3)))
        np.save(tmp_path / f"{split}_labels", labels)
    return tmp_path


class TestCompare:
    def test_it_may_follow_a_finished_run_and_says_what_it_cannot_show(self, photos, run, tmp_path):
        copy = shutil.copytree(run, tmp_path / "run")
        printed = succeed("train", photos, "--out", copy, *OPTIONS, "--compare")
        assert all(words in printed for words in ("finished already", "holds zero", "as noisy as the rest"))
        ours, theirs = (metrics_of(folder)["settings"] for folder in (copy, copy / "noisy"))
        assert {name for name in ours if ours[name] != theirs[name]} == {"method", "mask"}

    def test_the_figures_are_those_of_the_two_runs(self, features):
        run = features / "run"
        printed = succeed("train", features, "--out", run, "--mask", "full", "--epochs", 1, "--compare")
        figures = json.loads((run / "comparison.json").read_text())
        assert figures["accuracy"] == metrics_of(run)["test_accuracy"]
        assert figures["cross_entropy_accuracy"] == metrics_of(run / "noisy")["test_accuracy"]
        assert figures["low"] < figures["difference"] < figures["high"]
        assert "as noisy" not in printed

    def test_a_clean_split_is_the_judge_unless_it_is_trained_on(self, features):
        for end in (".npy", "_labels.npy"):
            (features / f"test{end}").rename(features / f"clean_train{end}")
        arguments = "train", features, "--mask", "full", "--epochs", 1, "--compare", "--out"
        judged = f"on 900 held-out samples of {features / 'clean_train.npy'}"
        assert judged in succeed(*arguments, features / "run", "--no-clean-train")
        assert judged not in succeed(*arguments, features / "learned")

    def test_checked_labels_of_the_held_out_part_are_the_judge(self, features):
        for file in features.glob("test*"):
            file.unlink()
        data, run = read_dataset(str(features)), features / "run"
        rows = [int(name.removeprefix("train/")) for name in [*data.test.names[:50], *data.train.names[:30]]]
        (file := features / "checked.csv").write_text(
            "sample,true" + "".join(f"\ntrain/{n},{n % 3}" for n in rows)
        )
        options = "--epochs", 1, "--no-cross-validate", "--checked", file, "--compare"
        assert "on 50 held-out samples that are checked" in succeed("train", features, "--out", run, *options)
        head, _ = load_classifier(run / "model.safetensors")
        predicted = head(torch.tensor(np.load(features / "train.npy")[rows[:50]]).float()).argmax(1)
        right = (predicted == torch.tensor(rows[:50]) % 3).double().mean().item()
        figures = json.loads((run / "comparison.json").read_text())
        assert figures["accuracy"] == pytest.approx(right, abs=0.021)
        assert not figures["labels_as_noisy_as_training"]

    @pytest.mark.parametrize(
        ("count", "wins", "losses"), [(40, 0.1, 0.02), (400, 0.05, 0.05), (400, 0.3, 0.1)]
    )
    def test_the_interval_covers_the_true_difference(self, count, wins, losses):
        draws = torch.rand(2000, count, generator=torch.Generator().manual_seed(0))
        intervals = [paired_interval(row < wins, row > 1 - losses) for row in draws]
        assert 0.93 < np.mean([low <= wins - losses <= high for low, high in intervals]) < 0.995


class TestPredict:
    def test_it_agrees_with_the_run_and_lists_what_it_cannot_read(self, photos, run, tmp_path):
        (broken := tmp_path / "broken.jpg").write_text("<html>")
        out = tmp_path / "new/predictions.csv"
        result = command("predict", run, broken, photos, tmp_path / "lost.png", "--out", out, "--top-k", 2)
        assert result.exit_code == 0
        assert all(words in result.stderr for words in (str(broken), "lost.png", "2 could not be read"))
        rows = {row["sample"]: row for row in rows_of(out)}
        assert len(rows) == 60
        test = read_dataset(str(photos)).test
        right = [f"/{rows[image]['predicted']}/" in image for image in test.images]
        assert np.mean(right) == metrics_of(run)["test_accuracy"]
        assert all(float(row["probability"]) >= float(row["probability_2"]) for row in rows.values())

    def test_features_to_standard_output(self, features):
        succeed("train", features, "--out", features / "run", "--mask", "full", "--epochs", 1)
        inputs = np.load(features / "test.npy")[:5]
        inputs[1, 0] = np.nan
        np.save(features / "new", inputs)
        result = command("predict", features / "run", features / "new.npy")
        rows = list(csv.DictReader(result.stdout.splitlines()))
        assert [row["sample"] for row in rows] == [f"{features / 'new'}/{row}" for row in (0, 2, 3, 4)]
        assert "not finite in row 1" in result.stderr
        head, _ = load_classifier(features / "run/model.safetensors")
        chance, number = head(torch.tensor(inputs[[0, 2, 3, 4]]).float()).softmax(1).max(1)
        assert [int(row["predicted"]) for row in rows] == number.tolist()
        assert [float(row["probability"]) for row in rows] == pytest.approx(chance.tolist(), abs=0.02)

    def test_mistakes_are_named_and_lose_nothing(self, photos, run, tmp_path):
        (mine := tmp_path / "mine.csv").write_text("path,label")
        assert "other than predictions" in error_of(command("predict", run, photos, "--out", mine))
        assert "is not a file" in error_of(command("predict", run, photos, "--out", tmp_path))
        assert "no finished run" in error_of(command("predict", photos, photos))
        assert "name the folder" in error_of(command("predict", run / "model.safetensors", photos))
        assert "trained on images" in error_of(command("predict", run, "features.npy"))
        assert command("predict", run, mine, "--out", tmp_path / "out.csv").exit_code == 1
        assert [path.name for path in tmp_path.iterdir()] == ["mine.csv"]


class TestInit:
    def test_a_new_class_gets_a_new_row_and_the_others_keep_theirs(self, run, tmp_path):
        data = read_dataset(str(write_photos(tmp_path, ["Ant", "Cat", "eel"], 5)))
        experiment = Experiment(data, Settings(init=str(run), mask="full"))
        before, after = weights_of(run), experiment.model.state_dict()
        changed = [key for key in before if not torch.equal(before[key], after[key])]
        assert 1 <= len(changed) <= 2
        assert all(torch.equal(after[key][1:], before[key][[0, 2]]) for key in changed)
        assert experiment.run(loader()).card.classes == ["Ant", "Cat", "eel"]

    def test_the_transition_goes_on_under_an_edited_mask(self, features):
        succeed("train", features, "--out", features / "run", "--mask", "full", "--epochs", 3)
        [flip] = [
            row
            for row in rows_of(features / "run/transition.csv")
            if (row["true"], row["given"]) == ("0", "1")
        ]
        Mask.from_pairs([(0, 1)], 3).to_file(features / "mask.csv")
        settings = Settings(init=str(features / "run"), mask=str(features / "mask.csv"))
        start = Experiment(read_dataset(str(features)), settings).method.transition()
        assert start.values[1] == pytest.approx(float(flip["probability"]), abs=0.01)

    def test_the_refusal_points_to_it_and_it_goes_on(self, photos, run, tmp_path):
        assert f"with --init {run}" in error_of(
            command("train", photos, "--out", run, *OPTIONS, "--epochs", 3)
        )
        printed = succeed("train", photos, "--out", tmp_path, "--init", run, "--epochs", 1)
        assert "with 3 of its classes" in printed
        assert metrics_of(tmp_path)["history"][0]["train_loss"] < metrics_of(run)["history"][0]["train_loss"]
        assert rows_of(tmp_path / "labels.csv") == rows_of(run / "labels.csv")
        again = command("train", photos, "--out", tmp_path, "--model", "tiny-cnn", "--epochs", 1)
        assert "another --init" in error_of(again)

    @pytest.mark.parametrize("name", ["labels", "checked"])
    def test_corrections_and_no_flip_are_not_dropped_unasked(self, features, name):
        rows = "".join(f"{sample},0,0\n" for sample in read_dataset(str(features)).train.names)
        (features / "mine.csv").write_text(f"sample,label,true\n{rows}")
        arguments = "train", features, "--epochs", 1, "--no-cross-validate", "--out"
        succeed(*arguments, features / "first", f"--{name}", features / "mine.csv", "--no-flip")
        arguments += features / "next", "--init", features / "first"
        assert f"had --{name} {features / 'mine.csv'}" in error_of(command(*arguments))
        succeed(*arguments, f"--{name}", "none")
        assert metrics_of(features / "next")["settings"].items() >= {(name, None), ("flip", False)}
        again = "--config", features / "next/settings.toml", "--out", features / "next"
        assert "finished already" in succeed("train", *again)

    def test_a_run_that_cannot_serve_is_named(self, photos, run, features):
        out = "--out", features / "run"
        assert "trained on images" in error_of(command("train", features, *out, "--init", run))
        assert "has the model" in error_of(
            command("train", photos, *out, "--init", run, "--model", "small-cnn")
        )
        assert "no finished run" in error_of(command("train", photos, *out, "--init", photos))
