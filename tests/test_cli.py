"""The command, as a user runs it."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from kit.trainer import assert_same_run, command, error_of, files_of, metrics_of, rows_of, succeed
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from masking_fast import backends
from masking_fast.cli import TRAIN_EXTRA_MODULES
from masking_fast.data.structures import MASKS
from masking_fast.train import demo, trackers

RUN_FILES = {
    "metrics.json",
    "transition.csv",
    "advice.csv",
    "suspects.csv",
    "to_check.csv",
    "report.html",
    "labels.csv",
    "model.safetensors",
    "run.json",
    "settings.toml",
    "checkpoint.pt",
}


def command_without(modules, *arguments):
    """Runs `python -m masking_fast` in a process where `modules` cannot be imported."""
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules}));"
        "runpy.run_module('masking_fast', run_name='__main__')"
    )
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three colours, in images of mixed sizes, modes and formats."""
    root = tmp_path_factory.mktemp("colours")
    for split, count in (("Train", 21), ("val", 4)):
        for colour in ("blue", "green", "red"):
            (root / split / colour).mkdir(parents=True)
            for index in range(count):
                mode, suffix = [("RGB", "JPG"), ("RGBA", "png"), ("P", "gif")][index % 3]
                image = Image.new("RGB", (12 + index, 12 + (split == "val")), colour).convert(mode)
                image.save(root / split / colour / f"{index}.{suffix}")
    return root


def test_help_needs_no_torch():
    result = command_without({"torch", "numpy", *TRAIN_EXTRA_MODULES}, "train", "--help")
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in [*MASKS, "clean", "masking", "noisy"])


def test_info_needs_no_extra():
    result = command_without(TRAIN_EXTRA_MODULES, "info", "--json")
    assert result.returncode == 0, result.stderr
    status = json.loads(result.stdout)["backends"]
    assert set(status) == {"reference", "cpu", "triton", "cuda"}
    assert status["reference"]["available"] is True
    assert all(facts["available"] or facts["reason"] for facts in status.values())


def test_info_says_why_a_back_end_cannot_run(monkeypatch):
    status = {
        "cpu": {"built": True, "available": True, "reason": None, "isa": "avx2"},
        "cuda": {"built": True, "available": False, "reason": "no driver [found]"},
    }
    monkeypatch.setattr(backends, "status", lambda: status)
    lines = [" ".join(line.split()) for line in command("info").stdout.splitlines()]
    assert lines[-2:] == ["cpu yes yes isa: avx2", "cuda yes no no driver [found]"]


@pytest.mark.parametrize("arguments", [["demo"], ["train", "data"]], ids=lambda arguments: arguments[0])
def test_a_missing_extra_is_named(tmp_path, arguments):
    result = command_without(TRAIN_EXTRA_MODULES, *arguments, "--out", tmp_path / "run")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert 'pip install ".[train]"' in line


def test_demo_recovers_the_accuracy_with_the_extra_demo_alone(tmp_path):
    result = command_without({"matplotlib", "simplejpeg", "timm", "torchvision"}, "demo", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    metrics = metrics_of(tmp_path)
    assert metrics["method"] == "masking"
    assert metrics["test_accuracy"] >= 0.85
    assert metrics["test_accuracy"] >= metrics["cross_entropy_test_accuracy"] + 0.15
    assert f"cross-entropy  {metrics['cross_entropy_test_accuracy']:.1%}" in result.stdout
    assert f"MASKING        {metrics['test_accuracy']:.1%}" in result.stdout

    labels = rows_of(tmp_path / "labels.csv")
    flips, totals = (
        Counter((r["original"], r["label"]) for r in labels),
        Counter(r["original"] for r in labels),
    )
    cells = rows_of(tmp_path / "transition.csv")
    errors = [abs(float(r["probability"]) - flips[r["true"], r["given"]] / totals[r["true"]]) for r in cells]
    assert len(errors) == 100
    assert sum(errors) / 2 / 10 < 0.08

    [row] = [line.split() for line in result.stdout.splitlines() if line.split()[:2] == ["9", "."]]
    assert row[9:11] == [f"{100 * float(cell['probability']):.0f}" for cell in cells[-2:]]
    assert row[-2:] == ["40", "60"]


def test_a_second_demo_keeps_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SETTINGS", replace(demo.SETTINGS, epochs=1, image_size=4, batch_size=512))
    monkeypatch.chdir(tmp_path)
    command("demo")
    first = files_of(tmp_path / "runs/demo")
    assert "run-2" in command("demo").stdout
    assert files_of(tmp_path / "runs/demo") == first
    assert set(files_of(tmp_path / "runs/demo/run-2")) == set(first) == RUN_FILES - {"checkpoint.pt"}


def test_train_writes_a_run(data, tmp_path):
    out = tmp_path / "new" / "[run]"
    result = command("train", data, "--out", out, "--noise", "tridiagonal", "--epochs", 2, "--seed", 3)
    assert result.exit_code == 0
    assert f"saved in {out}" in result.stdout
    assert set(files_of(out)) == RUN_FILES

    metrics = metrics_of(out)
    expected = {"format_version": 1, "method": "masking", "train_size": 63, "test_size": 12, "epochs": 2}
    assert metrics.items() >= expected.items()
    chosen = {"mask": "tridiagonal", "model": "fast-cnn", "image_size": 12, "batch_size": 8, "seed": 3}
    assert metrics["settings"].items() >= chosen.items()
    assert metrics["test_accuracy"] == metrics["history"][1]["test_accuracy"]
    assert metrics["backend"] == backends.choose(torch.zeros(8, 3, device=metrics["device"]))
    assert 0 < metrics["leak"] < 1

    labels = rows_of(out / "labels.csv")
    assert all((data / row["path"]).is_file() and f"/{row['original']}/" in row["path"] for row in labels)
    changed = sum(row["label"] != row["original"] for row in labels)
    assert metrics["labels_changed"] == pytest.approx(changed / 63)
    assert f"changed {changed / 63:.1%}" in result.stdout

    cells = rows_of(out / "transition.csv")
    assert [row["given"] for row in cells if row["true"] == "red"] == ["blue", "green", "red"]
    for name in metrics["classes"]:
        total = sum(float(row["probability"]) for row in cells if row["true"] == name)
        assert total == pytest.approx(1, abs=1e-5)


def test_train_streams_large_images_to_a_timm_model(data, tmp_path):
    options = ["--model", "test_resnet", "--image-size", 72, "--epochs", 3, "--lr", 0.003, "--batch-size", 9]
    assert (
        command("train", data, "--out", tmp_path, "--mask", "identity", *options, "--no-flip").exit_code == 0
    )
    metrics = metrics_of(tmp_path)
    assert metrics["test_accuracy"] == 1
    chosen = {"image_size": 72, "learning_rate": 0.003, "batch_size": 9, "flip": False, "optimizer": "adamw"}
    assert metrics["settings"].items() >= chosen.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--mask lost.csv", "the file lost.csv does not exist"),
        ("--method gan", "unknown method 'gan': choose from clean, f-correction, masking,"),
        ("--method oracle --mask full", "needs a --noise"),
        ("--mask diagonal", "unknown mask 'diagonal': choose from tridiagonal,"),
        ("--noise full", "unknown noise 'full': choose from tridiagonal, column, block"),
        ("--noise column", "needs at least 6 classes, and the data has 3"),
        ("--mask full --model resnet_18", "unknown model 'resnet_18': did you mean resnet18"),
        ("--mask full --model resnet18.nothing", "cannot find the model 'resnet18.nothing'"),
        ("--mask full --model test_vit --image-size 4", "--image-size 4"),
        ("--mask full --model small-cnn --pretrained", "small-cnn has no pretrained weights"),
        ("--epochs 0", "--epochs must be at least 1, not 0"),
        ("--batch-size 1", "--batch-size must be at least 2, not 1"),
        ("--image-size -3", "--image-size must be from 1 to 4096, not -3"),
        ("--accumulate 0", "--accumulate must be at least 1, not 0"),
        ("--precision int8", "unknown precision 'int8': choose from fp32, bf16, fp16"),
        ("--mask full --tracker board", "unknown tracker 'board'"),
        ("--mask full --estimate anchor", "masking starts from no noisy run, so it takes no --estimate"),
        ("--mask clothing1m", "it is for 14 classes, and the data has 3"),
        ("--learning-rate nan", "--learning-rate must be in (0, 1e+30], not nan"),
        ("--seed -1", "--seed must be from 0 to 4294967295, not -1"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(data, tmp_path, options, message):
    assert message in error_of(command("train", data, "--out", tmp_path / "run", *options.split()))
    assert not (tmp_path / "run").exists()


def test_a_missing_folder_is_named(tmp_path):
    line = error_of(command("train", tmp_path / "nowhere", "--out", tmp_path))
    assert line == f"error: {tmp_path / 'nowhere'} does not exist"


def test_a_broken_test_image_is_named_before_training(data, tmp_path):
    broken = shutil.copytree(data, tmp_path / "data") / "val/red/broken.jpg"
    broken.write_text("<html>Not found</html>")
    result = command("train", tmp_path / "data", "--out", tmp_path / "run", "--mask", "full")
    assert str(broken) in error_of(result)
    assert "epoch 1" not in result.stdout


@pytest.mark.parametrize("out", ["file", "file/run"])
def test_an_unwritable_out_is_named_before_training(data, tmp_path, out):
    (tmp_path / "file").write_text("keep")
    result = command("train", data, "--out", tmp_path / out, "--mask", "full")
    assert f"cannot write to --out {tmp_path / out}" in error_of(result)
    assert (result.stdout, files_of(tmp_path)) == ("", {"file": b"keep"})


@pytest.mark.parametrize("name", sorted(RUN_FILES))
def test_earlier_files_are_never_overwritten(data, tmp_path, name):
    (tmp_path / name).write_text("keep")
    assert name in error_of(command("train", data, "--out", tmp_path, "--mask", "full"))
    assert files_of(tmp_path) == {name: b"keep"}


@pytest.mark.parametrize("method", ["noisy", "masking"])
def test_divergence_stops_the_run_and_frees_its_folder(data, tmp_path, method):
    arguments = ["train", data, "--out", tmp_path, "--method", method, "--mask", "full", "--epochs", 1]
    assert "non-finite loss in epoch 1" in error_of(command(*arguments, "--lr", 1e30))
    assert files_of(tmp_path) == {}
    assert command(*arguments).exit_code == 0


def test_a_tracker_that_is_not_installed_is_named(data, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "get_available_trackers", list)
    line = error_of(command("train", data, "--out", tmp_path, "--mask", "full", "--tracker", "wandb"))
    assert "--tracker wandb needs that package" in line


def test_a_tracker_gets_each_epoch(data, tmp_path):
    succeed("train", data, "--out", tmp_path, "--mask", "full", "--epochs", 2, "--tracker", "tensorboard")
    events = EventAccumulator(str(tmp_path / "logs/masking-fast")).Reload()
    for name in ("train_loss", "test_accuracy"):
        expected = [epoch[name] for epoch in metrics_of(tmp_path)["history"]]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(expected)


def test_saved_settings_and_saved_labels_repeat_a_run(data, tmp_path):
    options = ["--epochs", 1, "--no-flip", "--seed", 5, "--accumulate", 2]
    succeed("train", data, "--out", tmp_path / "first", "--noise", "tridiagonal", *options)
    succeed("train", "--config", tmp_path / "first/settings.toml", "--out", tmp_path / "config")
    assert_same_run(tmp_path / "first", tmp_path / "config")
    labels = tmp_path / "first/labels.csv"
    succeed(
        "train", data, "--out", tmp_path / "labels", "--labels", labels, "--mask", "tridiagonal", *options
    )
    assert_same_run(tmp_path / "first", tmp_path / "labels")
    assert rows_of(tmp_path / "labels/labels.csv") == rows_of(labels)


def test_flags_overrule_the_file_and_its_paths_count_from_it(data, tmp_path):
    (tmp_path / "images").symlink_to(data)
    text = (
        'data = "images"\nout = "run"\nmask = "full"\nEpochs = 7\nbatch-size = 21\nlr = 1e-2\nflip = false\n'
    )
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8-sig")
    succeed("train", "--config", tmp_path / "mine.toml", "--epochs", 1)
    expected = {"epochs": 1, "batch_size": 21, "learning_rate": 0.01, "flip": False}
    assert metrics_of(tmp_path / "run")["settings"].items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs = 3", "unknown setting 'epocs': did you mean epochs"),
        ("epochs = ", "not valid TOML"),
        ("epochs = 2.5", "Invalid value for '--epochs'"),
        ("epochs = [1, 2]", "epochs takes one value"),
        ("lr = 1\nlearning_rate = 2", "sets learning_rate twice"),
        ("format_version = 2", "format version 2"),
    ],
)
def test_a_bad_settings_file_is_named(data, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    result = command("train", data, "--out", tmp_path / "run", "--config", tmp_path / "bad.toml")
    assert result.exit_code != 0
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def stopped(data, tmp_path_factory):
    """The command of a run that has a model to predict with, and a checkpoint to continue from."""
    arguments = "train", data, "--epochs", 1, "--model", "tiny-cnn", "--out", tmp_path_factory.mktemp("run")
    succeed(*arguments, "--batch-size", 63)
    (arguments[-1] / "metrics.json").unlink()
    return *arguments[:-2], "--batch-size", 63, *arguments[-2:]


@pytest.mark.parametrize(
    "exhaust", [lambda *_, **__: torch.empty(2**60, dtype=torch.uint8), lambda *_, **__: bytes(2**60)]
)
@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("train", "masking_fast.train.device_model.Classifier.forward"),
        ("train", "torch.load"),
        ("train", "PIL.Image.Image.convert"),
        ("predict", "masking_fast.train.device_model.Classifier.forward"),
        ("predict", "PIL.Image.Image.convert"),
        ("audit", "masking_fast.audit.command.run_audit"),
    ],
)
def test_running_out_of_memory_says_what_to_lower_and_blames_no_file(
    data, stopped, monkeypatch, name, place, exhaust
):
    arguments, advice = {
        "train": (stopped[1:], "lower --batch-size"),
        "predict": ((stopped[-1], data), "lower --batch-size"),
        "audit": (("--logits", "a", "--labels", "b", "--out", "c"), "audit fewer rows"),
    }[name]
    monkeypatch.setattr(place, exhaust)
    assert f"out of memory: {advice}" in error_of(command(name, *arguments))
