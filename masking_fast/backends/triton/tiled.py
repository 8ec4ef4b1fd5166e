"""The fused head as launches of tiled_kernels.py, around those of the loss for hard targets."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast.backends import jobs
from masking_fast.backends import triton as kernels
from masking_fast.backends.gpu.passes import Passes, architecture
from masking_fast.backends.gpu.table import ANY_GPU, Entry, Tile
from masking_fast.backends.jobs import Gradients, Head
from masking_fast.backends.triton import hard, tiled_kernels
from masking_fast.backends.triton.language import options
from masking_fast.mask import MAX_CELLS

BUSY_BLOCKS = 512  # with fewer tiles than this, the axis that they stream is split
LEAST_STEPS = 8  # in a stretch


class Tiling(NamedTuple):
    """A block holds `held` rows of one matrix, and streams the other `step` rows at a time."""

    held: int
    step: int
    warps: int
    stages: int

    def cut(self, held: int, streamed: int) -> tuple[tuple[int, int], dict[str, int]]:
        """The grid for matrices of so many rows, and the launch's settings."""
        tiles, steps = -(-held // self.held), -(-streamed // self.step)
        stretch = self.step * max(-(-steps // max(BUSY_BLOCKS // tiles, 1)), LEAST_STEPS)
        settings = {"HELD": self.held, "STEP": self.step, "num_stages": self.stages, **options(self.warps)}
        return (tiles, -(-streamed // stretch)), settings | {"stretch": stretch}


# For a card, the bytes of a number and the widest head: the tilings of the forward and the backward pass.
# Those for any card are untuned, and fit the least shared memory that one has.
TILINGS = {
    ("sm_90", 2, 64): (Tiling(128, 128, 4, 3), Tiling(64, 128, 4, 3)),
    ("sm_90", 2, 128): (Tiling(128, 64, 4, 3), Tiling(64, 128, 4, 2)),
    ("sm_90", 2, 256): (Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
    ("sm_90", 4, 64): (Tiling(128, 64, 8, 2), Tiling(128, 64, 8, 2)),
    (ANY_GPU, 2, 128): (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)),
    (ANY_GPU, 2, 256): (Tiling(64, 32, 8, 2), Tiling(64, 32, 8, 2)),
}

_SOURCES_AT, _TILE = hard.SOURCES_AT.value, Tile(8, 16, 1)
_ON_TABLES: Any = SimpleNamespace(
    GRAIN=kernels.GRAIN,
    hard_forward=partial(kernels.hard_forward, tabled=True),
    hard_backward=partial(kernels.hard_backward, tabled=True),
    theta_gradient=kernels.theta_gradient,
)
_LOSS = Passes("triton", _ON_TABLES, (Entry(ANY_GPU, 4, MAX_CELLS, "triton", _TILE, _TILE),))


def saved_size(call: Head) -> int:
    return sum(_sizes(call))


def head_forward(call: Head) -> tuple[Tensor, Tensor]:
    """`saved` holds the rows' means of the head if the features take a gradient, the table and the loss's."""
    operands = features, weight, _ = _operands(call)
    (rows, width), averages = features.shape, call.foreseen()[0]
    grid, settings = _tilings(call)[0].cut(rows, len(weight))
    empty = partial(features.new_empty, dtype=torch.float32)
    parts = empty(rows, grid[1], 2), empty(rows, grid[1], width) if averages else None
    table, means = empty(rows, _pitch(call)), empty(rows * width * averages)
    with torch.cuda.device_of(features):
        tiled_kernels.sums[grid](*operands, *parts, rows, len(weight), WIDTH=width, **settings)
        tiled_kernels.tabulate[rows, 1](
            *operands, *parts, table, means if averages else None, grid[1], **_by_row(call)
        )
    result, saved = _LOSS.elbo_forward(call.rows(table, slice(None)))
    return result, torch.cat([means, table.view(-1), saved])


def head_backward(call: Head, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]) -> Gradients:
    jobs.check_saved(saved, saved_size(call))
    features, weight, _ = _operands(call)
    means, table, saved = saved.split(_sizes(call))
    rows, loss = len(features), call.rows(table.view(-1, _pitch(call)), slice(None))
    slopes, *others = _LOSS.elbo_backward(loss, saved, grad_output, [any(wanted[:3]), *wanted[3:]])
    if slopes is None:
        return [None, None, None, *others]
    in_features = torch.empty_like(features) if wanted[0] else None
    factors = table.new_empty(2, rows)
    keys = table.new_empty(len(table) - rows * _SOURCES_AT, dtype=torch.int32)
    with torch.cuda.device_of(features):
        tiled_kernels.features_gradient[rows, 1](
            weight, table, slopes, means if wanted[0] else None, in_features, factors, keys, **_by_row(call)
        )
        if not any(wanted[1:3]):
            return [in_features, None, None, *others]
        return [in_features, *_head_gradients(call, table, slopes, factors, keys, wanted[1:3]), *others]


def _head_gradients(
    call: Head, table: Tensor, slopes: Tensor, factors: Tensor, keys: Tensor, wanted: Sequence[bool]
) -> Gradients:
    operands = features, weight, _ = _operands(call)
    (classes, width), tiling = weight.shape, _tilings(call)[1]
    (tiles, splits), settings = tiling.cut(classes, len(features))
    keys, order = keys.sort(stable=True)
    edges = torch.arange(0, (tiles + 1) * tiling.held, tiling.held, dtype=keys.dtype, device=keys.device)
    pairs = keys, order, torch.searchsorted(keys, edges.clamp_(max=classes))
    like = weight if splits == 1 else table
    out = [
        like.new_empty(splits, *shape) if want else None
        for shape, want in zip([weight.shape, [classes]], wanted, strict=True)
    ]
    largest = torch.linalg.vector_norm(factors[0], torch.inf)
    sizes = len(features), classes, _pitch(call)
    tiled_kernels.weight_gradient[tiles, splits](
        *operands, table, slopes, factors, largest, *pairs, *out, *sizes, WIDTH=width, **settings
    )
    return [x if x is None else x.squeeze(0) if splits == 1 else x.sum(0).to(weight.dtype) for x in out]


def _operands(call: Head) -> tuple[Tensor, Tensor, Tensor | None]:
    features, weight, bias = (x if x is None else x.resolve_neg().contiguous() for x in call[:3])
    return features, weight, bias  # type: ignore[return-value]


def _pitch(call: Head) -> int:
    return _SOURCES_AT + call.layout.widest_column


def _sizes(call: Head) -> list[int]:
    rows, width = call.features.shape
    loss = _LOSS.saved_size(call.rows(call.features, slice(None)))
    return [rows * width if call.foreseen()[0] else 0, rows * _pitch(call), loss]


def _tilings(call: Head) -> tuple[Tiling, Tiling]:
    features = call.features
    cards = architecture(features.device), ANY_GPU
    return next(
        tilings
        for (card, itemsize, widest), tilings in TILINGS.items()
        if card in cards and itemsize == features.itemsize and features.shape[1] <= widest
    )


def _by_row(call: Head) -> dict[str, Any]:
    return {
        "labels": call.target.contiguous(),
        "packed": call.layout.packed,
        "pitch": _pitch(call),
        "classes": call.layout.classes,
        "nnz": call.layout.nnz,
        "ignores": int(call.ignore_index is not None),
        "ignore_index": call.ignore_index or 0,
        "WIDTH": call.features.shape[1],
        **options(1),
    }
