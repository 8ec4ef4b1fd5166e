"""The fused head as launches of tiled_kernels.py, around those of the loss for hard targets."""

from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast.backends import jobs
from masking_fast.backends import triton as kernels
from masking_fast.backends.gpu.passes import Passes, architecture
from masking_fast.backends.gpu.table import ANY_GPU, Entry, Tile
from masking_fast.backends.jobs import VOTE_SIZE, Gradients, Head, Wanted
from masking_fast.backends.linear_loss import OPERANDS
from masking_fast.backends.triton import hard, tiled_kernels
from masking_fast.backends.triton.language import options
from masking_fast.backends.triton.launches import Launches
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


# For a GPU, the bytes of a number and the widest head: the tilings of the forward and the backward pass.
# Those for any GPU are untuned, and fit the least shared memory that one has.
TILINGS = {
    ("sm_90", 2, 64): (Tiling(128, 128, 4, 3), Tiling(64, 128, 4, 3)),
    ("sm_90", 2, 128): (Tiling(128, 64, 4, 3), Tiling(64, 128, 4, 2)),
    ("sm_90", 2, 256): (Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
    ("sm_90", 4, 64): (Tiling(128, 64, 8, 2), Tiling(128, 64, 8, 2)),
    (ANY_GPU, 2, 128): (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)),
    (ANY_GPU, 2, 256): (Tiling(64, 32, 8, 2), Tiling(64, 32, 8, 2)),
}

_SOURCES_AT = hard.SOURCES_AT.value
_ON_TABLES: Any = SimpleNamespace(
    GRAIN=kernels.GRAIN, elbo=partial(Launches, tabled=True), theta_gradient=kernels.theta_gradient
)
_LOSS = Passes("triton", _ON_TABLES, (Entry(ANY_GPU, 4, MAX_CELLS, "triton", Tile(8, 16, 1)),))


def saved_size(job: Head) -> int:
    return sum(_saved_sizes(job))


def head_forward(job: Head) -> tuple[Tensor, Tensor]:
    """`saved` holds the votes, the rows' means if the features take a gradient, the table and the loss's."""
    operands = features, weight, _ = _operands(job)
    (rows, width), tiling = features.shape, _tilings(job)[0]
    grid, settings = tiling.cut(rows, len(weight))
    empty, averages = partial(features.new_empty, dtype=torch.float32), "features" in job.trained.split()
    parts = (
        empty(rows, grid[1], tiled_kernels.PER_PART.value),
        empty(rows, grid[1], width) if averages else None,
    )
    table, means = empty(rows, _pitch(job)), empty(rows * width * averages)
    loss = _LOSS.plain(job.loss(table))
    voter_stride = loss.voter_stride if job.options.votes else 0
    with torch.cuda.device_of(features):
        tiled_kernels.sums[grid](*operands, *parts, rows, len(weight), WIDTH=width, **settings)
        tiled_kernels.tabulate[rows, 1](
            *operands,
            *parts,
            table,
            means if averages else None,
            grid[1],
            voter_stride,
            **_by_row(job),
            STEP=tiling.step,
        )
    result, saved, _ = _LOSS.elbo(loss).forward(table, loss.target)
    votes, unused = (
        saved[: VOTE_SIZE * loss.voters],
        saved.new_zeros(_saved_sizes(job)[0] - VOTE_SIZE * loss.voters),
    )
    return result, torch.cat([votes, unused, means, table.view(-1), saved])


def head_backward(job: Head, saved: Tensor, grad_output: Tensor, wanted: Wanted) -> Gradients:
    jobs.check_saved(saved, saved_size(job))
    features, weight, _ = _operands(job)
    _, means, table, saved = saved.split(_saved_sizes(job))
    rows, loss = len(features), _LOSS.plain(job.loss(table.view(-1, _pitch(job))))
    of_loss = {"logits" if name in OPERANDS else name for name in wanted}
    found = _LOSS.elbo(loss).backward(loss.logits, loss.target, saved, grad_output, of_loss)
    if (grad_table := found.pop("logits", None)) is None:
        return found
    if "features" in wanted:
        found["features"] = torch.empty_like(features)
    factors, keys = (
        table.new_empty(2, rows),
        table.new_empty(len(table) - rows * _SOURCES_AT, dtype=torch.int32),
    )
    live_features = torch.empty_like(features)
    outputs = found.get("features"), live_features, factors, keys
    with torch.cuda.device_of(features):
        tiled_kernels.features_gradient[rows, 1](
            features, weight, table, grad_table, means, *outputs, **_by_row(job)
        )
        if "head_weight" in wanted or "head_bias" in wanted:
            found |= _head_gradients(
                job._replace(features=live_features), table, grad_table, factors, keys, wanted
            )
    return found


def _head_gradients(
    job: Head, table: Tensor, grad_table: Tensor, factors: Tensor, keys: Tensor, wanted: Wanted
) -> Gradients:
    operands = features, weight, _ = _operands(job)
    (classes, width), tiling = weight.shape, _tilings(job)[1]
    (tiles, splits), settings = tiling.cut(classes, len(features))
    keys, order = keys.sort(stable=True)
    edges = torch.arange(0, (tiles + 1) * tiling.held, tiling.held, dtype=keys.dtype, device=keys.device)
    pairs = keys, order, torch.searchsorted(keys, edges.clamp_(max=classes))
    like, names = weight if splits == 1 else table, ("head_weight", "head_bias")
    out = {name: like.new_empty(splits, *getattr(job, name).shape) for name in names if name in wanted}
    largest = torch.linalg.vector_norm(factors[0], torch.inf)
    sizes = len(features), classes, _pitch(job)
    tiled_kernels.weight_gradient[tiles, splits](
        *operands,
        table,
        grad_table,
        factors,
        largest,
        *pairs,
        *map(out.get, names),
        *sizes,
        WIDTH=width,
        **settings,
    )
    return {name: x.squeeze(0) if splits == 1 else x.sum(0).to(weight.dtype) for name, x in out.items()}


def _operands(job: Head) -> tuple[Tensor, Tensor, Tensor | None]:
    operands = (getattr(job, name) for name in OPERANDS)
    features, weight, bias = (x if x is None else x.resolve_neg().contiguous() for x in operands)
    return features, weight, bias  # type: ignore[return-value]


def _pitch(job: Head) -> int:
    return _SOURCES_AT + job.options.layout.widest_column


def _saved_sizes(job: Head) -> list[int]:
    (rows, width), averages = job.features.shape, "features" in job.trained.split()
    votes = (VOTE_SIZE * job.voters + 3) // 4 * 4  # so that the means start on 16 bytes
    return [votes, rows * width * averages, rows * _pitch(job), _LOSS.saved_size(job.loss(job.features))]


def _tilings(job: Head) -> tuple[Tiling, Tiling]:
    features = job.features
    gpus = architecture(features.device), ANY_GPU
    return next(
        tilings
        for (gpu, itemsize, widest), tilings in TILINGS.items()
        if gpu in gpus and itemsize == features.itemsize and features.shape[1] <= widest
    )


def _by_row(job: Head) -> dict[str, Any]:
    return {
        "labels": job.target.contiguous(),
        "packed": job.options.layout.packed,
        "pitch": _pitch(job),
        "classes": job.options.layout.classes,
        "nnz": job.options.layout.nnz,
        "ignores": int(job.options.ignore_index is not None),
        "ignore_index": job.options.ignore_index or 0,
        "WIDTH": job.features.shape[1],
        **options(1),
    }
