"""How a pass is cut into blocks, and where its numbers lie. Pure functions of shapes."""

from typing import Any, NamedTuple

import torch

from masking_fast.backends.gpu.table import Tile
from masking_fast.backends.jobs import VOTE_SIZE

TOTALS = 2  # follow the cells of the tallies
HEADER, PER_BLOCK, PER_STRETCH, PER_SOFT_ROW = 8, 3, 5, 3  # floats, in the parts of `Saved`
WARP, VECTOR_BYTES = 32, 16
SWEEP_THREADS = 256
MOST_BLOCKS = 2**15
MOST_PARTS = 1024
BUSY_BLOCKS, BUSY_THREADS = 1024, 2**17  # enough to fill a GPU
LEAST_STRETCH, MOST_SPLITS = 2048, 128
STRETCH_MULTIPLE = 64  # so that each stretch of a row is aligned as the row is
FEW_CELLS = 4096  # up to here atomic sums are spread over copies
ROWS_PER_COPY, CELLS_IN_COPIES = 256, 2**16
MOST_THREADS, LONG_DENSE_ROW = 512, 2**15  # from here the scratch allows few blocks, so they are wide
LABELS_PER_LANE, LEAST_THREADS = 32, 128  # in a dense pass
MOST_SCRATCH = 2**25  # floats; fewer blocks run where each needs much memory of its own
PIXELS = Tile(1, 128, 1)
LABEL_LANES, LABEL_STRETCH = 128, 1024  # in the passes by label and by class


class Grain(NamedTuple):
    """How much a back end's kernels do at a time."""

    rows: int  # that a thread takes together in a dense pass with a shared theta: a stack
    cells: int  # of a row of the support, that a thread holds
    blocks: int  # at most, in a forward pass of whole rows, whose last block adds up a number from each
    holds_rows: bool  # whether a long row is always split, so that each block can keep its part on the chip
    partials: int = 2  # floats for each row and split, in the passes by label and by class


class Shape(NamedTuple):
    """All that a plan needs to know of a job."""

    rows: int
    classes: int
    nnz: int
    widest_row: int
    itemsize: int
    voters: int
    pixels: bool  # whether the logits are [B, C, ...]
    per_sample: bool
    dense: bool  # whether every label's likelihood is needed
    normalised: bool


class Grid(NamedTuple):
    """A pass over the logits, by `blocks` × `splits` blocks of a `Tile`.

    Block `(b, k)` takes the tiles of rows `b, b + blocks, …`, and in them the `stretch` classes from
    `k · stretch`. Rows are split only where `height` is 1. Each group of `lanes` threads takes `stack` rows,
    so a tile has `height · stack`.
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
    """Offsets into the floats that a forward pass works in, and leaves for its backward pass.

    The votes come first. Each back end has its own use for the header, which starts on 16 bytes.
    """

    header: int
    totals: int  # [PER_BLOCK, blocks]: each block's part of a sum over the batch
    stretches: int  # [rows, splits, PER_STRETCH]: the sums over each stretch of a split row
    row_sums: int  # [2, rows], if dense: the shift and the sum of each row
    soft_rows: int  # [rows, PER_SOFT_ROW], if dense and normalised: what a soft target holds
    log_s: int  # [draws, nnz], unless normalised
    costs: int  # [draws, sweep.parts], unless normalised: the parts of K
    size: int


class Plan(NamedTuple):
    forward: Grid
    backward: Grid
    # A job that is dense and normalised goes on from `forward`, which takes the rows' sums, to a pass by
    # label and one by class. Their scratch is [stacks, classes, stack] and then [rows, splits, partials].
    labels: Grid
    sweep: Sweep
    saved: Saved
    copies: int  # of the tallies
    planes: int  # any other dense backward pass has the scratch [blocks, height, planes, classes]
    forward_scratch: int
    backward_scratch: int


def saved(shape: Shape) -> Saved:
    """Sizes may be symbolic, so nothing here branches on one."""
    rows: Any = shape.rows
    header = (VOTE_SIZE * shape.voters + 3) // 4 * 4
    totals = header + HEADER
    stretches = totals + PER_BLOCK * torch.sym_min(rows, MOST_BLOCKS)
    row_sums = stretches + PER_STRETCH * rows * _most_splits(shape.classes)
    soft_rows = row_sums + (2 * rows if shape.dense else 0)
    log_s = (soft_rows + (PER_SOFT_ROW * rows if shape.dense and shape.normalised else 0) + 3) // 4 * 4
    draws = 0 if shape.normalised else rows if shape.per_sample else 1
    costs = log_s + draws * shape.nnz
    size = costs + (0 if shape.normalised else draws + MOST_PARTS)
    return Saved(header, totals, stretches, row_sums, soft_rows, log_s, costs, size)


def plan(shape: Shape, tile: Tile, grain: Grain, multiprocessors: int, ordered: bool) -> Plan:
    """If `ordered`, each block has a copy of the tallies to itself, and adds to it a row at a time."""
    stack, planes, splits, most = 1, 0, 1, MOST_BLOCKS
    if shape.pixels:
        tile = PIXELS
    elif shape.dense and not shape.normalised:
        stack = 1 if shape.per_sample else grain.rows
        tile, planes = dense_tile(shape.rows, shape.classes, stack), max(2, stack)
    elif tile.height == 1:
        held = tile.lanes * tile.depth * VECTOR_BYTES // shape.itemsize
        splits = _cover(shape.classes, held) if grain.holds_rows else 4 * multiprocessors // shape.rows
        # A row's blocks wait for each other, so the GPU must have space for all of them at once.
        splits = _within(splits, 1, min(_most_splits(shape.classes), multiprocessors))
    if grain.holds_rows and not planes:  # Slots that no row fills would only take shared memory.
        vectors = _cover(
            _cover(shape.classes, splits * STRETCH_MULTIPLE) * STRETCH_MULTIPLE * shape.itemsize, VECTOR_BYTES
        )
        tile = tile._replace(depth=min(tile.depth, _cover(vectors, tile.lanes)))
    forward = _grid(shape, tile, stack, splits, most if splits > 1 else min(grain.blocks, most))

    pitch = shape.nnz + TOTALS
    if ordered:
        tile, most = (
            Tile(max(tile.lanes, WARP), 1, tile.depth),
            _within(MOST_SCRATCH // pitch, 1, BUSY_BLOCKS),
        )
    if planes:
        most = min(most, max(MOST_SCRATCH // (tile.height * planes * shape.classes), BUSY_BLOCKS // 8))
        if tile.height == 1 and shape.classes >= LONG_DENSE_ROW:
            tile = tile._replace(lanes=MOST_THREADS)
    backward = _grid(shape, tile, stack, splits, most)
    if shape.per_sample or ordered:
        copies = shape.rows if shape.per_sample else backward.blocks
    else:
        spare = min(shape.rows, CELLS_IN_COPIES) // pitch if shape.nnz <= FEW_CELLS else 0
        copies = 1 + min(spare, (shape.rows - 1) // ROWS_PER_COPY)

    labels, scratch = _labels_grid(shape, grain), 0
    if shape.dense and shape.normalised:
        scratch = (
            _cover(shape.rows, labels.stack) * labels.stack * (shape.classes + grain.partials * labels.splits)
        )
    return Plan(
        forward,
        backward,
        labels,
        sweep(shape.classes, shape.nnz, shape.widest_row, shape.rows if shape.per_sample else None, grain),
        saved(shape),
        copies,
        planes,
        forward_scratch=scratch,
        backward_scratch=scratch + backward.blocks * backward.height * planes * shape.classes,
    )


def sweep(classes: int, nnz: int, widest_row: int, draws: int | None, grain: Grain) -> Sweep:
    """`draws` is None for a shared theta. The lanes suit the mean row, unless one row is far wider.

    A lane has one cell of such a row while there are threads to spare, and then as many as it can hold.
    """
    cells = _power_of_two(_cover(nnz, classes)) * classes * (draws or 1)
    held = _within(_cover(cells, BUSY_THREADS), 1, grain.cells)
    lanes = _power_of_two(max(_cover(nnz, classes * held), widest_row // 64))
    lanes = _within(lanes, 1 if held > 1 else 2, SWEEP_THREADS)
    height = SWEEP_THREADS // lanes if draws is None else min(SWEEP_THREADS // lanes, _power_of_two(classes))
    stack = SWEEP_THREADS // (lanes * height)
    blocks = _cover(draws or 1, stack)
    return Sweep(lanes, height, stack, blocks, _within(MOST_PARTS // blocks, 1, _cover(classes, height)))


def dense_tile(rows: int, classes: int, stack: int) -> Tile:
    """Wider than the table's, so that the rows at work stay in the cache. A few stacks are wider still."""
    if stack == 1:
        lanes = _within(_power_of_two(_cover(classes, LABELS_PER_LANE)), 4, LEAST_THREADS)
    else:
        for_few = min(_cover(classes, 2), BUSY_THREADS // 2 // _cover(rows, stack))
        lanes = _power_of_two(max(_cover(classes * stack, LABELS_PER_LANE), for_few))
        lanes = _within(lanes, stack, MOST_THREADS)
    return Tile(lanes, _cover(LEAST_THREADS, lanes), 4 if classes > LABELS_PER_LANE else 1)


def _labels_grid(shape: Shape, grain: Grain) -> Grid:
    """A lane takes a few labels, or just one where the rows are too few to fill the GPU otherwise."""
    stacks = _cover(shape.rows, grain.rows)
    each = _within(stacks * shape.classes // BUSY_THREADS, 1, LABEL_STRETCH // LABEL_LANES)
    lanes = _within(_power_of_two(_cover(shape.classes, each)), 4, LABEL_LANES)
    splits = _within(_cover(shape.classes, lanes * each), 1, MOST_PARTS) if lanes == LABEL_LANES else 1
    return _grid(
        shape, Tile(lanes, LABEL_LANES // lanes, 1), grain.rows, splits, min(grain.blocks, MOST_BLOCKS)
    )


def _most_splits(classes: int) -> Any:
    return torch.sym_min(2 * (classes // LEAST_STRETCH), MOST_SPLITS)


def _grid(shape: Shape, tile: Tile, stack: int, splits: int, most_blocks: int) -> Grid:
    blocks = min(_cover(shape.rows, tile.height * stack), most_blocks)
    stretch = _cover(shape.classes, splits * STRETCH_MULTIPLE) * STRETCH_MULTIPLE
    return Grid(*tile, blocks, _cover(shape.classes, stretch), stretch, stack)


def _cover(size: int, step: int) -> int:
    return -(-size // step)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _within(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
