"""How a pass is cut into blocks, and where its numbers lie. Pure functions of shapes.

None depends on how many multiprocessors a card has, so the order of a sum follows from the tile alone.
"""

from typing import Any, NamedTuple

import torch

from masking_fast.backends.gpu.table import Tile
from masking_fast.backends.rule import TOTALS

HEADER = 2  # `saved` opens with the denominator of the mean, and the leak
WARP = 32
SWEEP_THREADS, UPDATE_THREADS = 256, 1024
MOST_BLOCKS = 2**16
MOST_PARTS = 1024
BUSY_BLOCKS, BUSY_THREADS = 1024, 2**17  # enough to fill a card: with fewer rows, long ones are split
LEAST_STRETCH, MOST_SPLITS = 8192, 64
FEW_CELLS = 4096  # up to here one block learns by itself, and atomic sums are spread over copies
ROWS_PER_COPY, ROOM_FOR_COPIES = 256, 2**16
MOST_THREADS, LONG_DENSE_ROW = 512, 2**15  # from here the scratch allows few blocks, so they are wide
LABELS_PER_LANE, LEAST_THREADS = 32, 128  # in a dense pass
MOST_SCRATCH = 2**25  # floats; fewer blocks run where each needs much memory of its own


class Grain(NamedTuple):
    """How much a back end's kernels do at a time."""

    rows: int  # that a thread takes together in a dense pass with a shared theta: a stack
    cells: int  # of a row of the support, that a thread holds
    blocks: int  # at most, in a forward pass, whose last block adds up a number from each


class Shape(NamedTuple):
    """All that a plan needs to know of a call."""

    rows: int
    classes: int
    nnz: int
    widest_row: int
    per_sample: bool
    dense: bool  # whether every label's likelihood is needed
    learns: bool


class Grid(NamedTuple):
    """A pass over the logits, by `blocks` × `splits` blocks of a `Tile`.

    Block `(b, k)` takes the tiles of rows `b, b + blocks, …`, and in them the `stretch` classes from
    `k · stretch`. Rows are split only where `height` is 1, and never in a dense pass. Each group of
    `lanes` threads takes `stack` rows, so a tile has `height · stack`.
    """

    lanes: int
    height: int
    depth: int
    blocks: int
    splits: int
    stretch: int
    stack: int


class Sweep(NamedTuple):
    """A pass over the rows of the support, by `blocks` × `parts` blocks.

    Block `(b, p)` takes the `stack` draws of theta from `b · stack`, and in each of them the tiles
    `p, p + parts, …` of `height` rows, with `lanes` threads on each row. All three are powers of two.
    """

    lanes: int
    height: int
    stack: int
    blocks: int
    parts: int


class Saved(NamedTuple):
    """Offsets into what a forward pass leaves for its backward pass.

    Between the header and `log_s` is zeroed room for the votes, where the call learns.
    """

    log_s: int  # [draws, nnz]
    row_sums: int  # [2, rows]: the shift and the sum of each row; [4, rows] with its label's column's
    size: int


class Scratch(NamedTuple):
    """Offsets into the working memory of a forward pass.

    It opens with tickets, by which a block learns that it is the last: one for the grid, and then one for
    each row that is split. They are floats, like all else here.
    """

    costs: int  # [draws, sweep.parts]: the parts of K
    totals: int  # [2, grid.blocks]: each block's loss and mass
    stretches: int  # [rows, 3, grid.splits]: for each stretch of a split row, a shift and up to two sums
    size: int


class ForwardPlan(NamedTuple):
    grid: Grid
    sweep: Sweep
    saved: Saved
    scratch: Scratch


class BackwardPlan(NamedTuple):
    grid: Grid
    sweep: Sweep
    saved: Saved
    copies: int  # of the tallies
    planes: int  # a dense pass has the scratch [grid.blocks, grid.height, planes, classes]


def saved(shape: Shape) -> Saved:
    """Sizes may be symbolic, so nothing here branches on one."""
    votes: Any = shape.nnz + TOTALS + torch.sym_min(shape.rows, ROOM_FOR_COPIES) if shape.learns else 0
    row_sums = HEADER + votes + shape.nnz * (shape.rows if shape.per_sample else 1)
    return Saved(HEADER + votes, row_sums, row_sums + shape.rows * (2 if shape.dense else 4))


def forward(shape: Shape, tile: Tile, grain: Grain) -> ForwardPlan:
    tile, stack = _tile_and_stack(shape, tile, grain)
    grid = _grid(shape, tile, stack, min(grain.blocks, MOST_BLOCKS))
    cells = _sweep_of(shape, grain)
    split_rows = shape.rows if grid.splits > 1 else 0
    if split_rows:  # whichever block finishes a row gives its loss to the totals, so no block has two rows
        grid = grid._replace(blocks=split_rows)
    costs = 1 + split_rows
    totals = costs + cells.parts * (shape.rows if shape.per_sample else 1)
    stretches = totals + 2 * grid.blocks
    scratch = Scratch(costs, totals, stretches, stretches + 3 * split_rows * grid.splits)
    return ForwardPlan(grid, cells, saved(shape), scratch)


def backward(shape: Shape, tile: Tile, grain: Grain, ordered: bool) -> BackwardPlan:
    """If `ordered`, each block has a copy of the tallies to itself, and adds to it a row at a time."""
    most, pitch = MOST_BLOCKS, shape.nnz + TOTALS
    tile, stack = _tile_and_stack(shape, tile, grain)
    planes = max(3 if shape.learns else 2, stack) if shape.dense else 0
    if ordered:
        tile = Tile(max(tile.lanes, WARP), 1, tile.depth)
        most = _within(MOST_SCRATCH // pitch, 1, BUSY_BLOCKS)
    if planes:
        most = min(most, max(MOST_SCRATCH // (tile.height * planes * shape.classes), BUSY_BLOCKS // 8))
        if tile.height == 1 and shape.classes >= LONG_DENSE_ROW:
            tile = tile._replace(lanes=MOST_THREADS)
    grid = _grid(shape, tile, stack, most)
    if shape.per_sample or ordered:
        copies = shape.rows if shape.per_sample else grid.blocks
    else:
        spare = min(shape.rows, ROOM_FOR_COPIES) // pitch if shape.nnz <= FEW_CELLS else 0
        copies = 1 + min(spare, (shape.rows - 1) // ROWS_PER_COPY)
    return BackwardPlan(grid, _sweep_of(shape, grain), saved(shape), copies, planes)


def sweep(
    classes: int, nnz: int, widest_row: int, draws: int | None, grain: Grain, threads: int = SWEEP_THREADS
) -> Sweep:
    """`draws` is None for a shared theta. The lanes suit the mean row, unless one row is far wider.

    A lane has one cell of such a row while there are threads to spare, and then as many as it can hold.
    """
    spare = BUSY_THREADS if threads == SWEEP_THREADS else threads
    held = _within(
        _cover(_power_of_two(_cover(nnz, classes)) * classes * (draws or 1), spare), 1, grain.cells
    )
    lanes = _power_of_two(max(_cover(nnz, classes * held), widest_row // 64))
    lanes = _within(lanes, 1 if held > 1 else 2, SWEEP_THREADS)
    height = threads // lanes if draws is None else min(threads // lanes, _power_of_two(classes))
    stack = threads // (lanes * height)
    blocks = _cover(draws or 1, stack)
    return Sweep(lanes, height, stack, blocks, _within(MOST_PARTS // blocks, 1, _cover(classes, height)))


def update(classes: int, nnz: int, widest_row: int, grain: Grain) -> Sweep:
    if nnz <= FEW_CELLS:
        return sweep(classes, nnz, widest_row, None, grain, UPDATE_THREADS)._replace(parts=1)
    return sweep(classes, nnz, widest_row, None, grain)


def dense_tile(rows: int, classes: int, stack: int) -> Tile:
    """Wider than the table's, so that the rows at work stay in the cache. A few stacks are wider still."""
    if stack == 1:
        lanes = _within(_power_of_two(_cover(classes, LABELS_PER_LANE)), 4, LEAST_THREADS)
    else:
        for_few = min(_cover(classes, 2), BUSY_THREADS // 2 // _cover(rows, stack))
        lanes = _power_of_two(max(_cover(classes * stack, LABELS_PER_LANE), for_few))
        lanes = _within(lanes, stack, MOST_THREADS)
    return Tile(lanes, _cover(LEAST_THREADS, lanes), 4 if classes > LABELS_PER_LANE else 1)


def _tile_and_stack(shape: Shape, tile: Tile, grain: Grain) -> tuple[Tile, int]:
    stack = grain.rows if shape.dense and not shape.per_sample else 1
    return dense_tile(shape.rows, shape.classes, stack) if shape.dense else tile, stack


def _sweep_of(shape: Shape, grain: Grain) -> Sweep:
    return sweep(shape.classes, shape.nnz, shape.widest_row, shape.rows if shape.per_sample else None, grain)


def _grid(shape: Shape, tile: Tile, stack: int, most_blocks: int) -> Grid:
    blocks, splits = min(_cover(shape.rows, tile.height * stack), most_blocks), 1
    if tile.height == 1 and not shape.dense:
        splits = _within(min(BUSY_BLOCKS // shape.rows, shape.classes // LEAST_STRETCH), 1, MOST_SPLITS)
    return Grid(*tile, blocks, splits, _cover(shape.classes, splits), stack)


def _cover(size: int, step: int) -> int:
    return -(-size // step)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _within(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
