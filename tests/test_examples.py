"""The examples for other people's trainers, on the real libraries: in one process, and in two on loopback."""

import os
import runpy
import socket
import subprocess
import sys

import examples_driver
import pytest
import torch
import torch.distributed as dist
from examples_driver import BREAK, EPOCHS, EXAMPLES, LABELLED, NAMES
from kit.training import samples_seen

import masking_fast as mf

TRAINING_ROWS, HELD_OUT_ROWS = 1024, 256
TRUTH = torch.tensor([[0.7, 0.3, 0, 0], [0, 0.7, 0.3, 0], [0, 0, 0.7, 0.3], [0, 0, 0, 1]])

each_example = pytest.mark.parametrize("name", NAMES)


def launch(folder, processes, *launcher):
    """What each process found."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    line = [sys.executable, *launcher, examples_driver.__file__]
    with subprocess.Popen(line, cwd=folder, env=environment) as process:
        try:
            assert process.wait(600) == 0
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(processes)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("alone"), 1)


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    if not dist.is_gloo_available():
        pytest.skip("torch was built without gloo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
    return launch(tmp_path_factory.mktemp("together"), 2, "-m", "torch.distributed.run", *where.split())


@pytest.fixture(params=["alone", "together"])
def ranks(request):
    return request.getfixturevalue(request.param)


def assert_same_state(one, other):
    torch.testing.assert_close(one["state"], other["state"], rtol=0, atol=0)


def test_every_example_is_run():
    """test_plus.py runs the last."""
    assert sorted(path.stem for path in examples_driver.EXAMPLES.glob("*.py")) == sorted(
        [*NAMES, "masking_plus"]
    )


@each_example
def test_a_resumed_run_learns_the_transition_of_an_unbroken_one(ranks, name):
    for rank in ranks:
        stopped, resumed, unbroken = (rank[name][stage] for stage in ("stopped", "resumed", "unbroken"))
        # A run that began again from nothing would end the same, but would take more rows to get there.
        assert resumed["rows"]["train"] == (EPOCHS - BREAK) * TRAINING_ROWS // len(ranks)
        assert not torch.equal(stopped["transition"], resumed["transition"])
        assert_same_state(resumed, unbroken)


@each_example
def test_evaluation_leaves_the_transition_alone(ranks, name):
    assert sum(rank[name]["evaluated"]["rows"]["eval"] for rank in ranks) >= HELD_OUT_ROWS
    for rank in ranks:
        assert rank[name]["evaluated"]["rows"]["train"] == 0
        assert_same_state(rank[name]["evaluated"], rank[name]["unbroken"])


@each_example
def test_two_processes_learn_one_transition_from_the_rows_of_both(together, name):
    first, second = (rank[name]["unbroken"] for rank in together)
    assert_same_state(first, second)
    # DDP's copy of the first rank's buffers could make them agree, but on half of the rows.
    assert first["rows"]["train"] == second["rows"]["train"] == EPOCHS * TRAINING_ROWS // 2
    seen, rows = samples_seen(first["state"]), EPOCHS * TRAINING_ROWS
    # A mixed row counts by its heaviest label's share, so the rows of one rank would make at most half.
    assert rows / 2 < seen < rows if name == "timm_mixup" else seen == rows


@each_example
def test_the_script_finds_the_noise_and_prints_it(alone, name):
    script = alone[0]["scripts"][name]
    truth, start = mf.Transition.from_dense(TRUTH), mf.MaskingLoss(mf.Mask.tridiagonal(4)).transition()
    assert mf.Transition.from_dense(script["transition"]).distance(truth) < start.distance(truth) / 2
    assert str(script["transition"].numpy().round(2)) in script["printed"]


def test_the_transition_stays_when_the_network_begins_to_memorise(tmp_path):
    _, criterion = runpy.run_path(str(EXAMPLES / "plain_loop.py"))["train"](tmp_path, 20)
    assert criterion.transition().distance(mf.Transition.from_dense(TRUTH)) < 0.1


def error(step, reference):
    return (step["accumulated"] - step[reference]).norm() / step[reference].norm()


def test_hugging_face_accumulates_the_gradient_of_the_whole_batch(ranks):
    for rank in ranks:
        assert error(rank["gradients"]["held"], "whole") < 1e-5


def test_the_checks_that_need_the_libraries(alone):
    status, report = alone[0]["checks"]
    assert status == pytest.ExitCode.OK, report


def test_while_it_learns_each_accumulated_batch_sees_the_transition_that_the_last_one_left(ranks):
    for rank in ranks:
        step = rank["gradients"]["learning"]
        assert step["samples"] == sum(LABELLED)
        assert error(step, "in turn") < 1e-5
        assert error(step, "whole") < 0.1
