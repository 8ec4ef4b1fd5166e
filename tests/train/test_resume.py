"""Stopping a run at any moment, and what its folder accepts afterwards."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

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
from masking_fast.train.methods import method_class, method_names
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


def test_data_may_move_but_not_change(data, half_done, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    assert "continuing" in succeed(*train(moved, half_done, "--workers", 0))
    Image.new("RGB", (8, 8)).save(moved / "train/c0/0.png")
    assert "other data or labels" in error_of(command(*train(moved, half_done)))


def test_a_finished_run_does_not_vouch_for_other_test_images(data, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    succeed(*train(moved, tmp_path / "run", "--epochs", 1))
    Image.new("RGB", (8, 8)).save(moved / "test/c0/0.png")
    assert "other data in its test" in error_of(command(*train(moved, tmp_path / "run", "--epochs", 1)))


def test_a_run_of_the_first_release_keeps_its_recipe_its_samples_and_its_proposal(
    data, tmp_path, monkeypatch
):
    """That release had another default model, trained on copies of test images, and proposed a mask."""
    moved = shutil.copytree(data, tmp_path / "data")
    shutil.copy(moved / "test/c0/0.png", moved / "train/c0/copy.png")
    arguments = "train", moved, "--epochs", 1, "--checkpoint-every", 0, "--out"
    with monkeypatch.context() as release:
        release.setattr("masking_fast.data.sources._without_copies", lambda dataset: dataset)
        release.setattr(method_class("masking"), "learns_mask_up_to", 0)
        succeed(*arguments, tmp_path / "unbroken", "--model", "tiny-cnn")
        assert "--model tiny-cnn, where" in error_of(command(*arguments, tmp_path / "unbroken"))
        with stopped_after(9):
            command(*arguments, tmp_path / "run", "--model", "tiny-cnn")
    identity = json.loads((file := tmp_path / "run/run.json").read_text())
    newer = "held_out_digest", "init_digest", "left_out"
    file.write_text(json.dumps({name: value for name, value in identity.items() if name not in newer}))
    assert "continuing from step" in succeed(*arguments, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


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
