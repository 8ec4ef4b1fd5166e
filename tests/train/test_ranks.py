"""Two machines, as torchrun sees them: two launchers on loopback, each with its own process and folder."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from kit.trainer import (
    assert_same_run,
    command,
    error_of,
    metrics_of,
    rows_of,
    stopped_after,
    succeed,
    weights_of,
    write_class_folders,
)
from PIL import Image

from masking_fast.train import loop
from masking_fast.train.weights import load_classifier

pytestmark = pytest.mark.skipif(not dist.is_gloo_available(), reason="torch was built without gloo")

COMMON = ["--noise", "tridiagonal", "--epochs", 2, "--precision", "fp32", "--checkpoint-every", 0]
WITHOUT_BATCH_NORM = [*COMMON, "--model", "paper-cnn", "--lr", 0.01]
COMPARED, RESUMED = ["masking", "s-adaptation"], ["masking", "masking-gan", "masking-plus", "mentornet"]


def on_each_machine(data, broken):
    loop.CHECK_EVERY = 2
    for method in COMPARED:
        split = ["--batch-size", 4, "--accumulate", 1 if method == "masking" else 2]
        succeed("train", data, "--out", method, "--method", method, *WITHOUT_BATCH_NORM, *split)
    for method in RESUMED:
        options = [data, "--method", method, *COMMON, "--model", "tiny-cnn", "--batch-size", 4]
        succeed("train", *options, "--out", f"unbroken-{method}")
        with stopped_after(15 if method == "masking-gan" else 9):
            command("train", *options, "--out", f"resumed-{method}")
        succeed("train", *options, "--out", f"resumed-{method}")
    for method in ("vat", "mean-teacher"):
        succeed("train", data, "--out", method, "--method", method, *COMMON, "--model", "tiny-cnn")
    errors = [
        command("train", data, "--out", "masking", *COMMON).stderr,
        command("train", broken, "--out", "broken", *COMMON, "--image-size", 72).stderr,
        command("train", "absent" if dist.get_rank() else data, "--out", "absent", *COMMON).stderr,
    ]
    Path("errors.json").write_text(json.dumps(errors))
    uneven = command("train", data, "--out", "uneven", *COMMON, "--train-limit", 40 + dist.get_rank())
    assert "process 1 has other data or labels" in error_of(uneven)
    lose_the_second_machine(data)


def lose_the_second_machine(data):
    """It vanishes in its eighth step, as if killed, but with a status that its launcher takes for success."""
    step, rank = loop.Loop._step, dist.get_rank()

    def fatal(self, *arguments):
        if rank == 1 and self.position.step == 7:
            os._exit(0)
        return step(self, *arguments)

    with patch.object(loop.Loop, "_step", fatal):
        result = command("train", data, "--out", "lost", *COMMON, "--model", "tiny-cnn", "--batch-size", 4)
    Path("lost.txt").write_text(error_of(result))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("machines")
    write_class_folders(root / "data", train=47, test=31, blur=400)
    write_class_folders(root / "broken")
    (root / "broken/test/c0/3.png").write_text("the second test image, which the second process reads")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "ACCELERATE_USE_CPU": "1"}
    launchers = []
    for rank in range(2):
        (root / str(rank)).mkdir()
        where = f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
        where += " --local-addr 127.0.0.1"
        line = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *where.split(),
            __file__,
            root / "data",
            root / "broken",
        ]
        env["PYTHONPATH"] = os.pathsep.join(sys.path)  # for `kit`
        launchers.append(subprocess.Popen(line, cwd=root / str(rank), env=env))
    try:
        assert [launcher.wait(300) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    return root


@pytest.mark.parametrize("method", COMPARED)
def test_two_processes_train_as_one_with_their_batches_together(root, tmp_path, method):
    batch_size = 8 if method == "masking" else 16
    succeed(
        "train",
        root / "data",
        "--out",
        tmp_path,
        "--method",
        method,
        *WITHOUT_BATCH_NORM,
        "--batch-size",
        batch_size,
    )
    runs = root / "0" / method, tmp_path
    torch.testing.assert_close(*map(weights_of, runs), atol=1e-4, rtol=1e-3)
    two, one = ([float(row["probability"]) for row in rows_of(run / "transition.csv")] for run in runs)
    assert two == pytest.approx(one, abs=1e-3)
    two, one = map(metrics_of, runs)
    assert (two["processes"], two["train_size"]) == (2, 47)
    assert two["history"][-1] == pytest.approx(one["history"][-1], abs=1e-4)


def test_each_test_image_counts_once(root):
    model, card = load_classifier(root / "0/unbroken-masking/model.safetensors")
    paths = list((root / "data/test").glob("*/*"))
    pixels = torch.from_numpy(np.stack([np.array(Image.open(path)) for path in paths]))
    guesses = model(card.normalise(pixels)).argmax(1)
    correct = sum(card.classes[guess] == path.parent.name for guess, path in zip(guesses, paths, strict=True))
    assert 0 < correct < 31
    assert metrics_of(root / "0/unbroken-masking")["test_accuracy"] == correct / 31


@pytest.mark.parametrize("method", RESUMED)
def test_a_stopped_run_ends_as_an_unbroken_one(root, method):
    assert_same_run(root / f"0/resumed-{method}", root / f"0/unbroken-{method}")


@pytest.mark.parametrize("method", ["vat", "mean-teacher"])
def test_methods_of_several_passes_train_on_two_processes(root, method):
    metrics = metrics_of(root / "0" / method)
    assert (metrics["processes"], metrics["epochs"]) == (2, 2)


def test_only_the_first_machine_writes(root):
    assert [path.name for path in (root / "1").iterdir()] == ["errors.json"]


@pytest.mark.parametrize("rank", "01")
def test_what_one_process_finds_wrong_stops_both(root, rank):
    other_settings, broken_image, no_data = json.loads((root / rank / "errors.json").read_text())
    assert "--model paper-cnn, where this command has --model fast-cnn" in other_settings
    assert "test/c0/3.png" in broken_image
    assert "absent does not exist" in no_data


def test_a_lost_process_stops_the_other_and_leaves_the_checkpoint(root):
    assert "another process of this run has stopped" in (root / "0/lost.txt").read_text()
    assert torch.load(root / "0/lost/checkpoint.pt")["position"]["step"] == 6


def test_another_number_of_processes_is_refused(root):
    result = command(
        "train", root / "data", "--out", root / "0/masking", *WITHOUT_BATCH_NORM, "--batch-size", 4
    )
    assert "has another number of processes." in error_of(result)


def test_the_process_group_is_left_before_python_shuts_down():
    program = """
import atexit, torch.distributed as dist
atexit.register(lambda: print(dist.is_initialized()))
import masking_fast.train.ranks
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "False\n"


if __name__ == "__main__":
    on_each_machine(*sys.argv[1:])
