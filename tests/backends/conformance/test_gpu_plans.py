"""The paths that a GPU back end takes on large inputs, reached with small ones by shrinking its limits."""

import pytest
import torch
from kit import masks, modules
from kit.compare import assert_same_bits, check, evaluate
from kit.problems import LOSS_FEATURES, for_product

import masking_fast as mf
from masking_fast.backends import GPU_NAMES, KERNELS
from masking_fast.backends.gpu import plans, table
from masking_fast.backends.gpu.passes import Passes
from masking_fast.backends.gpu.table import Tile

LIMITS = {"MOST_BLOCKS": 3, "MOST_PARTS": 2, "LEAST_STRETCH": 40, "MOST_SPLITS": 3, "ROWS_PER_COPY": 4}
LIMITS |= {"STRETCH_MULTIPLE": 1, "LABEL_LANES": 32, "LABEL_STRETCH": 32}
LEAKY = {"leak": 0.05, "tensor_leak": True, "ignored": 0.2}
TILES = sorted({(entry.tile, entry.bytes, entry.backend) for entry in table.read()})
ONE_ROW, SHORT_ROWS = Tile(32, 1, 1), Tile(4, 8, 1)


@pytest.fixture(autouse=True)
def use_tile(backend, monkeypatch):
    if backend.name not in GPU_NAMES:
        pytest.skip("only GPU back ends have plans")
    for name, limit in LIMITS.items():
        monkeypatch.setattr(plans, name, limit)

    def use(tile):
        monkeypatch.setattr(plans, "dense_tile", lambda *_: tile)
        tiles = tuple(entry._replace(tile=tile) for entry in table.read())
        monkeypatch.setitem(KERNELS, backend.name, Passes(backend.name, KERNELS[backend.name].kernels, tiles))

    use(ONE_ROW)
    return use


def long_and_short_columns(classes):
    return mf.Mask.column(classes, [3]) | masks.scattered_groups(classes, 3)


@pytest.mark.parametrize(("tile", "itemsize", "name"), TILES, ids=str)
def test_each_tile_of_the_table_on_rows_of_two_steps(
    backend, draw, use_tile, monkeypatch, tile, itemsize, name
):
    if name != backend.name:
        pytest.skip("the other back end's tile")
    dtype = torch.float32 if itemsize == 4 else torch.bfloat16
    monkeypatch.setattr(plans, "MOST_SPLITS", 1)
    use_tile(tile)
    classes = tile.lanes * tile.depth * 16 // dtype.itemsize + 27
    check(mf.masking_loss, draw(mf.Mask.tridiagonal(classes), tile.height + 2, dtype=dtype, **LEAKY))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_rows_split_over_blocks(draw, dtype, per_sample, reduction):
    mask = long_and_short_columns(531)
    problem = draw(mask, 5, dtype=dtype, per_sample=per_sample, reduction=reduction, **LEAKY)
    problem["target"][:3] = torch.tensor([3, 530, -100])
    problem["logits"][0, :200] = -torch.inf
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
    ("classes", "batch", "tile"), [(4, 40, SHORT_ROWS), (300, 5, ONE_ROW), (900, 2, ONE_ROW)]
)
@pytest.mark.parametrize("form", ["hard", "smoothed", "mixup"])
def test_a_module_s_step_on_blocks_of_several_tiles_and_on_split_rows(
    backend, use_tile, classes, batch, tile, form
):
    use_tile(tile)
    mask = long_and_short_columns(classes)
    logits, target, options = modules.batch_of(form, mask, batch, device=backend.device)
    criterion = modules.criterion_on(mask, **options)
    for _ in range(2):  # The first guesses wrong, and the second right.
        modules.check_module(criterion, logits, target)
    modules.check_votes(backend, modules.job_of(form, mask, backend.device, batch))
