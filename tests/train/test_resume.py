"""Stopping a run at any moment, and what its folder accepts afterwards."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from kit.limits import full_disk
from kit.trainer import (
    Stopped,
    assert_same_run,
    command,
    error_of,
    files_of,
    stopped_after,
    succeed,
    write_class_folders,
)
from PIL import Image

from masking_fast.train import loop
from masking_fast.train.methods import method_names
from masking_fast.train.methods.noisy import Noisy

# Two epochs of five steps.
OPTIONS = [
    "--noise",
    "tridiagonal",
    "--epochs",
    2,
    "--batch-size",
    9,
    "--model",
    "tiny-cnn",
    "--checkpoint-every",
    0,
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def check_often(monkeypatch):
    monkeypatch.setattr(loop, "CHECK_EVERY", 2)


def train(data, out, *more):
    return ["train", data, "--out", out, *OPTIONS, *more]


@pytest.mark.parametrize(
    "options",
    [
        *(f"--method {name}" for name in method_names()),
        "--method masking-elbo --precision fp16 --batch-size 3 --accumulate 3",
        "--model test_efficientnet --image-size 72",
    ],
)
def test_a_run_stopped_again_and_again_ends_as_an_unbroken_one(data, tmp_path, options):
    unbroken = succeed(*train(data, tmp_path / "unbroken", *options.split()))
    arguments = train(data, tmp_path / "broken", *options.split())
    for steps in [3, 6] + [7] * ("noisy run" in unbroken):
        with stopped_after(steps):
            command(*arguments)
    assert "continuing from step" in succeed(*arguments)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_stop_in_any_write_loses_nothing(data, tmp_path, monkeypatch):
    options = ["--epochs", 1, "--batch-size", 15]
    succeed(*train(data, tmp_path / "unbroken", *options))
    for moment in itertools.count():
        left = iter(range(moment))

        def fsync(file, left=left):
            if next(left, None) is None:
                os.ftruncate(file, 10)
                raise Stopped

        arguments = train(data, tmp_path / str(moment), *options)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", fsync)
                command(*arguments)
            break
        except Stopped:
            succeed(*arguments)
        assert_same_run(tmp_path / str(moment), tmp_path / "unbroken")
        assert not list((tmp_path / str(moment)).glob("*.partial"))
    assert moment == 13  # The identity, the settings, three checkpoints and eight results.


KILLED_IN_A_SAVE = """
import itertools, os, signal
from masking_fast.cli import app
from masking_fast.train import loop

loop.CHECK_EVERY, writes = 2, itertools.count()
def fsync(file):
    if next(writes) == 4:
        os.ftruncate(file, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
app()
"""


def test_a_process_killed_in_a_save(data, tmp_path):
    arguments = train(data, tmp_path / "killed")
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_SAVE, *map(str, arguments)])
    assert killed.returncode == -signal.SIGKILL
    assert "continuing from step 4 of 10" in succeed(*arguments)
    succeed(*train(data, tmp_path / "unbroken"))
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


@pytest.fixture
def half_done(data, tmp_path):
    with stopped_after(5):
        command(*train(data, tmp_path / "run"))
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epochs 3", "has --epochs 2, where this command has --epochs 3. Repeat"),
        ("--seed 1 --mask full", "where this command has --mask full; --seed 0, where"),
        ("--method noisy", "--method masking, where this command has --method noisy"),
        ("--no-flip", "has --flip, where this command has --no-flip"),
        ("--train-limit 30", "other data or labels"),
    ],
)
def test_other_settings_are_refused(data, half_done, options, message):
    before = files_of(half_done)
    assert message in error_of(command(*train(data, half_done, *options.split())))
    assert files_of(half_done) == before


def test_data_may_move(data, half_done, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    assert "continuing" in succeed(*train(moved, half_done, "--workers", 0))


@pytest.mark.parametrize("kind", ["images", "features"])
def test_a_change_to_any_one_sample_is_refused(tmp_path, kind):
    """The rows that change are not among those that the quick digest of the data takes."""

    def write(changed=None):
        for split, rows in ("train", 70), ("test", 4):
            values = np.arange(rows) + 100 * (split == "test")
            values[1] += 99 * (split == changed)
            if kind == "features":
                np.save(tmp_path / f"{split}.npy", values[:, None] / 100)
                np.save(tmp_path / f"{split}_labels.npy", np.arange(rows) % 2)
                continue
            for row, value in enumerate(values.tolist()):
                Image.new("L", (4, 4), value).save(tmp_path / f"{split}{row}.png")
            (tmp_path / f"{split}.txt").write_text("".join(f"{split}{n}.png {n % 2}\n" for n in range(rows)))

    write()
    arguments = "train", tmp_path, "--out", tmp_path / "run", "--epochs", 1, "--batch-size", 70
    succeed(*arguments, "--no-cross-validate")
    assert "its audit stays as it is" in succeed(*arguments, "--cross-validate")
    for changed, message in ("train", "other data or labels"), ("test", "other data in its test"):
        write(changed)
        assert message in error_of(command(*arguments))


def test_a_model_that_was_named_must_be_named_again(data, half_done):
    options = [option for option in OPTIONS if option not in ("--model", "tiny-cnn")]
    assert "--model tiny-cnn, where" in error_of(command("train", data, "--out", half_done, *options))


def test_a_finished_run_is_left_as_it_is(data, tmp_path):
    last_line = succeed(*train(data, tmp_path)).splitlines()[-1]
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*")}
    assert succeed(*train(data, tmp_path)).splitlines() == [
        f"the run in {tmp_path} is finished already",
        last_line,
    ]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!.]*")} == before


def test_a_folder_takes_one_run_at_a_time(data, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "another run is using" in error_of(command(*train(data, tmp_path)))


def test_a_full_disk_keeps_the_checkpoint(data, half_done, monkeypatch):
    def fsync(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = files_of(half_done)
    monkeypatch.setattr(os, "fsync", fsync)
    assert "checkpoint.pt: No space left on device" in error_of(command(*train(data, half_done)))
    assert files_of(half_done) == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits: logits.sum() * torch.nan, "loss"),
        (lambda logits: (0 * logits.sum()).sqrt(), "weights"),
    ],
    ids=["loss", "gradient"],
)
def test_divergence_keeps_the_last_good_checkpoint(data, tmp_path, monkeypatch, fault, message):
    forward, steps = Noisy.forward, itertools.count(1)
    monkeypatch.setattr(
        Noisy, "forward", lambda *inputs: fault(inputs[1]) if next(steps) == 7 else forward(*inputs)
    )
    line = error_of(command(*train(data, tmp_path, "--method", "noisy")))
    assert f"non-finite {message} in epoch 2" in line
    checkpoint = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert checkpoint["position"]["step"] == 5
    assert all(tensor.isfinite().all() for tensor in checkpoint["objective"].values())
    assert not (tmp_path / "metrics.json").exists()


def test_a_disk_that_fills_within_a_write_keeps_the_checkpoint(data, half_done):
    before = files_of(half_done)
    with full_disk(10_000):
        assert "checkpoint.pt: File too large" in error_of(command(*train(data, half_done)))
    assert files_of(half_done) == before
    assert not list(half_done.glob("*.partial"))


def test_one_wrong_bit_in_a_checkpoint_is_found(data, half_done):
    stored = bytearray((half_done / "checkpoint.pt").read_bytes())
    weights = max(torch.load(half_done / "checkpoint.pt")["objective"].values(), key=torch.numel)
    stored[stored.index(bytes(weights.untyped_storage()[:16].tolist()))] ^= 1
    (half_done / "checkpoint.pt").write_bytes(stored)
    assert "checkpoint.pt is damaged" in error_of(command(*train(data, half_done)))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_is_data_and_never_code(data, half_done):
    torch.save({"position": Touch(half_done / "touched")}, half_done / "checkpoint.pt")
    assert "checkpoint.pt is damaged" in error_of(command(*train(data, half_done)))
    assert not (half_done / "touched").exists()
