"""The paths that a GPU back end takes on large inputs, reached with small ones by shrinking its limits."""

import copy

import pytest
import torch
from kit import masks
from kit.compare import assert_same_bits, check, evaluate
from kit.problems import LOSS_FEATURES, for_product
from kit.training import assert_learned_the_same, noisy_batch, step, true_transition

import masking_fast as mf
from masking_fast.backends import GPU_NAMES, KERNELS
from masking_fast.backends.gpu import plans, table
from masking_fast.backends.gpu.passes import Passes
from masking_fast.backends.gpu.table import Tile

LIMITS = {"MOST_BLOCKS": 3, "MOST_PARTS": 2, "LEAST_STRETCH": 40, "MOST_SPLITS": 3, "ROWS_PER_COPY": 4}
LEAKY = {"leak": 0.05, "tensor_leak": True, "ignored": 0.2}
TILES = sorted({tile for entry in table.read() for tile in (entry.forward, entry.backward)})
ONE_ROW, SHORT_ROWS = Tile(32, 1, 2), Tile(4, 8, 1)


@pytest.fixture(autouse=True)
def use_tile(backend, monkeypatch):
    if backend.name not in GPU_NAMES:
        pytest.skip("only GPU back ends have plans")
    for name, limit in LIMITS.items():
        monkeypatch.setattr(plans, name, limit)

    def use(tile):
        monkeypatch.setattr(plans, "dense_tile", lambda *_: tile)
        tiles = tuple(entry._replace(forward=tile, backward=tile) for entry in table.read())
        monkeypatch.setitem(KERNELS, backend.name, Passes(backend.name, KERNELS[backend.name].kernels, tiles))

    use(ONE_ROW)
    return use


def long_and_short_columns(classes):
    return mf.Mask.column(classes, [3]) | masks.scattered_groups(classes, 3)


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_tile_of_the_table_on_rows_of_more_than_one_step(draw, use_tile, monkeypatch, tile, dtype):
    monkeypatch.setattr(plans, "MOST_SPLITS", 1)
    use_tile(tile)
    classes = tile.lanes * tile.depth * 16 // dtype.itemsize + 27
    check(mf.masking_loss, draw(mf.Mask.tridiagonal(classes), tile.height + 2, dtype=dtype, **LEAKY))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_rows_split_over_blocks(draw, dtype, per_sample, reduction):
    mask = long_and_short_columns(131)
    problem = draw(mask, 5, dtype=dtype, per_sample=per_sample, reduction=reduction, **LEAKY)
    problem["target"][:3] = torch.tensor([3, 130, -100])
    problem["logits"][0, :50] = -torch.inf
    check(mf.masking_loss, problem)


@pytest.mark.parametrize(
    "feature", ["weighted", "per-sample-structure", "smoothed-with-all", "soft-with-all"]
)
def test_blocks_that_take_several_tiles(draw, use_tile, feature):
    use_tile(SHORT_ROWS)
    check(mf.masking_loss, draw(mf.Mask.tridiagonal(5), 107, **LOSS_FEATURES[feature]))


def test_a_support_in_parts_of_several_tiles_with_a_wide_row_and_a_long_column(draw, soft):
    mask = masks.one_wide_row(150) | mf.Mask.column(150, [149])
    problem = draw(mask, 2, soft=soft, wider=True, structure_weight=0.1, reduction="none", leak=0.1)
    check(mf.masking_loss, problem)
    check(
        mf.transition_structure, {name: problem[name] for name in ("transition_logits", "support")}, slack=4
    )


def test_the_wide_blocks_of_long_dense_rows(draw, monkeypatch):
    monkeypatch.setattr(plans, "LONG_DENSE_ROW", 100)
    check(mf.masking_loss, draw(long_and_short_columns(1100), 2, label_smoothing=0.1, **LEAKY))


@pytest.mark.repeatable
@pytest.mark.parametrize(("classes", "batch"), [(6, 11), (90, 4)])
def test_deterministic_mode_is_right_and_repeats(draw, use_tile, classes, batch):
    use_tile(SHORT_ROWS)
    problem = draw(long_and_short_columns(classes), batch, **LEAKY)
    for op, arguments in [(mf.masking_loss, problem), (mf.transition_product, for_product(problem))]:
        assert_same_bits(evaluate(op, arguments), check(op, arguments))


@pytest.mark.parametrize(
    ("classes", "batch", "tile", "few_cells"), [(4, 40, SHORT_ROWS, plans.FEW_CELLS), (150, 4, ONE_ROW, 0)]
)
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_learning_from_copies_and_in_two_stages(
    backend, use_tile, monkeypatch, classes, batch, tile, few_cells, label_smoothing
):
    monkeypatch.setattr(plans, "FEW_CELLS", few_cells)
    use_tile(tile)
    mask = long_and_short_columns(classes)
    actual = mf.MaskingLoss(mask, label_smoothing=label_smoothing)
    expected = copy.deepcopy(actual)
    for seed in range(2):
        logits, target = noisy_batch(true_transition(mask), batch, seed=seed)
        step(actual, logits.to(backend.device), target.to(backend.device))
        with mf.backend("reference"):
            step(expected, logits, target)
    assert_learned_the_same(actual, expected, rtol=1e-4)
