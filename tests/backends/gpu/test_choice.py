"""The table that picks a GPU back end, and the self-check before one serves, on stand-ins for the kernels."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from kit.errors import raises_naming

import masking_fast as mf
from masking_fast import backends
from masking_fast.backends import GPU_NAMES, readiness, replay
from masking_fast.backends.gpu import self_check, table
from masking_fast.backends.gpu.table import Entry, Tile
from masking_fast.backends.jobs import kernels_for
from masking_fast.mask import MAX_CELLS

CPU, TILE = torch.device("cpu"), Tile(32, 4, 2)


class StandIn:
    """The reference as a GPU back end, with a fault to order."""

    def __init__(self):
        self.kernels, self.passes, self.fault = (
            SimpleNamespace(is_emulated=lambda: True, LEAST_CAPABILITY=(8, 0)),
            0,
            lambda x: x,
        )

    def elbo(self, job):
        self.passes += 1
        passes = replay.elbo(job)

        def backward(*arguments):
            return {name: self.fault(gradient) for name, gradient in passes.backward(*arguments).items()}

        return SimpleNamespace(forward=passes.forward, backward=backward)


@pytest.fixture
def stand_ins(monkeypatch):
    found = {name: StandIn() for name in GPU_NAMES}
    monkeypatch.setattr(readiness, "load", found.get)
    monkeypatch.setattr(backends, "KERNELS", backends.KERNELS | found)
    monkeypatch.setattr(readiness, "is_built", lambda name: True)
    monkeypatch.setattr(readiness, "_verdicts", {})
    monkeypatch.setattr(
        readiness, "preferences", lambda *_: ((100, "triton"), (MAX_CELLS, "cuda"), (MAX_CELLS, "triton"))
    )
    return found


def crash(gradient):
    raise RuntimeError("no kernel image")


def test_the_shipped_table_has_a_valid_tile_for_every_row_on_every_gpu():
    entries = table.read()
    for gpu in {entry.gpu for entry in entries} | {"sm_120"}:
        for itemsize in (2, 4):
            for name in GPU_NAMES:
                assert table.find(entries, gpu, itemsize, MAX_CELLS, name).backend == name
    for entry in entries:
        lanes, height, depth = entry.tile
        assert lanes * height in (32, 64, 128, 256, 512)
        assert depth in (1, 2, 4, 8, 16)
        if entry.backend == "cuda":  # It holds a tile in shared memory, and Triton in registers.
            assert 16 * lanes * height * depth <= 32 * 1024


def test_a_gpu_s_own_entries_come_first_and_survive_a_file(tmp_path):
    rows = [
        ("any", 2, 50, "cuda"),
        ("sm_90", 2, 900, "cuda"),
        ("sm_90", 2, 60, "triton"),
        ("sm_90", 2, 60, "cuda"),
    ]
    entries = tuple(Entry(*row, TILE) for row in [*rows, ("sm_90", 4, 60, "cuda")])
    table.write(entries, tmp_path / "table.csv")
    assert table.read(tmp_path / "table.csv") == entries
    assert table.entries(entries, "sm_90", 2) == [entries[i] for i in (2, 3, 1, 0)]
    assert table.entries(entries, "sm_80", 2) == [entries[0]]
    assert table.find(entries, "sm_90", 2, 61, "cuda") == entries[1]


def test_the_length_of_a_row_picks_the_back_end_and_only_that_one_is_checked(stand_ins):
    assert backends.from_table(CPU, 2, 100) == "triton"
    assert not stand_ins["cuda"].passes
    assert backends.from_table(CPU, 2, 101) == "cuda"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (crash, "no kernel image"),
        (lambda x: x * 1.01, "gradient in logits"),
        (lambda x: x / 0, "differs"),
    ],
)
def test_after_a_failed_check_the_next_back_end_serves_and_one_warning_says_so(stand_ins, fault, words):
    stand_ins["cuda"].fault = fault
    with pytest.warns(UserWarning, match=f"cuda back end.*{words}") as caught:
        assert [backends.from_table(CPU, 2, 101) for _ in range(3)] == ["triton"] * 3
    assert len(caught) == 1
    assert words in backends.status()["cuda"]["reason"]
    with raises_naming(RuntimeError, "cuda", words), mf.backend("cuda"):
        pass


def test_each_set_of_kernels_is_checked_when_it_is_first_needed(stand_ins):
    assert backends.from_table(CPU, 2, 101) == "cuda"
    stand_ins["cuda"].fault = crash
    with pytest.warns(UserWarning, match="cuda back end for a dense loss"):
        assert backends.from_table(CPU, 2, 101, "dense loss") == "triton"
    assert backends.from_table(CPU, 2, 101) == "cuda"


def test_every_name_for_a_set_of_kernels_has_a_check():
    checked = {kernels_for(job) for _, job, _ in self_check._jobs(CPU)}
    losses = {"loss", "loss of pixels", "dense loss", "loss in theta", "dense loss in theta"}
    assert checked == losses | {"product", "structure", "sigmoid"}


def test_the_reference_serves_when_all_fail(stand_ins):
    stand_ins["cuda"].fault = stand_ins["triton"].fault = crash
    with pytest.warns(UserWarning, match="self-check"):
        assert backends.from_table(CPU, 2, 101) == "reference"


def test_threads_that_arrive_together_share_one_check(stand_ins):
    readiness.obstacle("triton", CPU)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(readiness.obstacle, ["cuda"] * 8, [CPU] * 8)) == [None] * 8
    assert stand_ins["cuda"].passes == stand_ins["triton"].passes > 0


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_check_passes_in_any_mode_and_leaves_the_random_state_alone(stand_ins, mode):
    before = torch.get_rng_state()
    with mode(), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert readiness.obstacle("cuda", CPU) is None
    assert torch.equal(torch.get_rng_state(), before)


def test_the_check_waits_until_a_graph_is_captured(stand_ins, monkeypatch):
    gpu, checked = torch.device("cuda", 0), []
    monkeypatch.setattr(readiness, "_declined", lambda *_: None)
    monkeypatch.setattr(
        readiness.self_check, "failure", lambda passes, device, kernels: checked.append(device)
    )
    for capturing, expected in [(True, []), (False, [gpu]), (False, [gpu])]:
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda now=capturing: now)
        assert readiness.obstacle("cuda", gpu) is None
        assert checked == expected


@pytest.mark.parametrize(
    ("built", "emulated", "words"), [(False, False, "install nvcc"), (True, False, "no CUDA device")]
)
def test_info_says_why_one_cannot_serve(stand_ins, monkeypatch, built, emulated, words):
    monkeypatch.setattr(readiness, "is_built", lambda name: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for stand_in in stand_ins.values():
        stand_in.kernels.is_emulated = lambda: emulated
    report = backends.status()["cuda"]
    assert (report["built"], report["available"]) == (built, False)
    assert words in report["reason"]
