"""What the conformance suite leaves out of the CUDA kernels. It runs on a GPU or under the shim."""

import itertools
import math

import pytest
import torch
from kit import masks, problems
from kit.backends import BACKENDS
from kit.compare import check
from kit.errors import raises_naming

import masking_fast as mf
from masking_fast.backends import KERNELS, value_checks
from masking_fast.backends.gpu import plans, table
from masking_fast.backends.gpu.passes import Passes
from masking_fast.backends.gpu.table import Tile

CUDA = next((backend for backend in BACKENDS if backend.name == "cuda"), None)
pytestmark = pytest.mark.skipif(
    CUDA is None, reason="needs a GPU, or `python -m tests.backends.gpu.cuda_shim`"
)

POWERS = [2**n for n in range(10)]
BLOCKS = [(lanes, height) for lanes in POWERS for height in POWERS if 32 <= lanes * height <= 512]
TILES = [Tile(*block, depth) for block in BLOCKS for depth in (1, 4)]
EVERYTHING = {"leak": 0.05, "tensor_leak": True, "ignored": 0.2, "weighted": True}


@pytest.fixture(autouse=True)
def forced():
    with CUDA.forced():
        yield


@pytest.fixture
def use_tile(monkeypatch):
    def use(tile):
        tiles = tuple(entry._replace(tile=tile) for entry in table.read())
        monkeypatch.setitem(KERNELS, "cuda", Passes("cuda", KERNELS["cuda"].kernels, tiles))

    return use


def draw(*arguments, **options):
    return problems.draw(*arguments, device=CUDA.device, **options)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_valid_tile_on_hard_targets(use_tile, tile):
    use_tile(tile)
    dtype = problems.DTYPES[TILES.index(tile) % 3]
    classes = tile.lanes * tile.depth * 16 // dtype.itemsize + 27  # more than one step
    mask = mf.Mask.tridiagonal(classes) | mf.Mask.column(classes, [3])
    check(mf.masking_loss, draw(mask, tile.height + 2, dtype=dtype, **EVERYTHING))


@pytest.mark.parametrize("tile", [Tile(*block, 2) for block in BLOCKS], ids=str)
def test_every_valid_block_on_smoothed_targets(use_tile, monkeypatch, tile):
    use_tile(tile)  # and plans afresh
    monkeypatch.setattr(plans, "dense_tile", lambda *_: tile)
    mask = masks.one_wide_row(tile.lanes + 51) | mf.Mask.column(tile.lanes + 51, [3])
    stacked = tile.lanes >= 4 and tile.height not in (2, 16)
    options = EVERYTHING | {"per_sample": not stacked, "label_smoothing": 0.1}
    check(mf.masking_loss, draw(mask, tile.height * (4 if stacked else 1) + 1, **options))


@pytest.mark.parametrize("classes", [7, 140])
@pytest.mark.parametrize("soft", [False, True])
def test_a_stack_with_one_faint_row_among_others(classes, soft):
    problem = draw(mf.Mask.tridiagonal(classes), 11, soft=soft, label_smoothing=0.1)
    gap = problem["logits"][5, 0] = 90
    check(mf.masking_loss, problem, slack=gap / 20)  # as in test_extremes.py: float32 rounds the gap


@pytest.mark.parametrize("mask", [mf.Mask.tridiagonal(70), masks.one_wide_row(70)], ids=["narrow", "wide"])
def test_lanes_that_hold_several_cells(monkeypatch, mask):
    monkeypatch.setattr(plans, "BUSY_THREADS", 1)
    problem = draw(mask, 3, per_sample=True, wider=True, structure_weight=0.1, leak=0.1)
    check(mf.masking_loss, problem)
    structure = {name: problem[name] for name in ("transition_logits", "support")}
    check(mf.transition_structure, structure, slack=4)


@pytest.mark.parametrize("tile", [Tile(4, 8, 2), Tile(32, 1, 1)], ids=str)
@pytest.mark.parametrize("dtype", problems.DTYPES, ids=str)
def test_every_pair_of_alignments_of_the_logits_and_their_gradient(use_tile, monkeypatch, tile, dtype):
    """An odd class count takes the gradient through each. The last row ends where its buffer does."""
    monkeypatch.setattr(plans, "LEAST_STRETCH", 100)
    monkeypatch.setattr(plans, "STRETCH_MULTIPLE", 1)
    use_tile(tile)
    for classes, offset in itertools.product([25, 211], range(16 // dtype.itemsize)):
        problem = draw(mf.Mask.tridiagonal(classes), 8, dtype=dtype, seed=offset)
        buffer = problem["logits"].new_full((offset + 7 * 256 + classes,), math.nan)
        rows = buffer.as_strided((8, classes), (256, 1), offset)
        check(mf.masking_loss, problem | {"logits": rows.copy_(problem["logits"])})


@pytest.mark.parametrize("size", [4095, 4096, 9001])
@pytest.mark.parametrize("offset", [0, 3])
def test_a_sigmoid_of_several_blocks(size, offset):
    s = torch.linspace(0, 0.1, size + offset, device=CUDA.device)[offset:]
    check(mf.tempered_sigmoid, {"s": s}, slack=4)


@pytest.fixture
def only_the_kernels_check(monkeypatch):
    if not CUDA.emulated:
        pytest.skip("a GPU cannot be used again after an assert")
    monkeypatch.setattr(value_checks, "checked", lambda call: call)


@pytest.mark.usefixtures("only_the_kernels_check")
@pytest.mark.parametrize("label", [10, -1, 2**32 + 3])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_a_stray_target_is_a_device_side_assert(label, label_smoothing):
    problem = draw(mf.Mask.tridiagonal(10), 70, weighted=True, label_smoothing=label_smoothing)
    problem["target"][69] = label
    with raises_naming(RuntimeError, "device-side assert", f"target {label} ", "10 classes"):
        mf.masking_loss(**problem)


@pytest.mark.usefixtures("only_the_kernels_check")
@pytest.mark.parametrize("leak", [-0.25, 1.5, math.nan])
def test_a_leak_out_of_range_is_a_device_side_assert(leak):
    with raises_naming(RuntimeError, "device-side assert", "leak", str(leak)):
        mf.masking_loss(**draw(mf.Mask.tridiagonal(10), 6, leak=leak, tensor_leak=True))
