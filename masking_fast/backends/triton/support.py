"""s = softmax(theta) over each row of the support, the structure term, and the way back to theta.

A tile is [draws × rows, lanes]. Rows are mostly no wider than the lanes, so later passes find them in cache.
"""

import triton
import triton.language as tl

from masking_fast.backends.gpu import plans
from masking_fast.backends.triton import maths
from masking_fast.backends.triton.batch import WIDE
from masking_fast.backends.triton.language import kernel, read, write
from masking_fast.backends.triton.maths import INFINITY

HEADER = tl.constexpr(plans.HEADER)


@triton.jit
def _draws(HEIGHT: tl.constexpr, STACK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * STACK + tl.arange(0, STACK * HEIGHT)[:, None] // HEIGHT


@triton.jit
def cells_of(row_start: tl.tensor, row: tl.tensor, present: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's first cell in these rows, where the rows end, and the width of the widest."""
    begin, end = tl.load(row_start + row, present, 0), tl.load(row_start + row + 1, present, 0)
    return begin + tl.arange(0, LANES)[None, :], end, tl.max(end - begin)


@triton.jit
def _theta(pointers: tl.tensor, present: tl.tensor, FROM_ODDS: tl.constexpr) -> tl.tensor:
    return tl.log(tl.load(pointers, present, 0.0)) if FROM_ODDS else read(pointers, present, -INFINITY)


@triton.jit
def _tile(
    theta: tl.tensor,
    row_start: tl.tensor,
    top: tl.tensor,
    drawn: tl.tensor,
    classes: tl.tensor,
    FROM_ODDS: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tuple:
    """The cells of the rows from `top`, as `cells_of` gives them, and each row's sum of exp(theta)."""
    row = top + tl.arange(0, theta.shape[0])[:, None] % HEIGHT
    first, end, widest = cells_of(row_start, row, drawn & (row < classes), LANES)
    shifts, totals = maths.no_sums(theta.shape[0], LANES)
    for at in range(0, widest, LANES):
        shifts, totals = maths.include(
            shifts, totals, _theta(theta + first + at, first + at < end, FROM_ODDS)
        )
    shift, total = maths.join(shifts, totals)
    return first, end, widest, shift[:, None], total[:, None]


@triton.jit
def _side(allowed: tl.tensor, cell: tl.tensor, present: tl.tensor) -> tl.tensor:
    """-1 for cells on the mask, and +1 for those off it."""
    return -1.0 if allowed is None else tl.where(tl.load(allowed + cell, present, 0) != 0, -1.0, 1.0)


@kernel
def normalise(
    theta: tl.tensor,
    theta_stride: tl.int64,
    leak: tl.tensor,
    fixed_leak: tl.float32,
    theta_snapshot: tl.tensor,
    leak_snapshot: tl.tensor,
    packed: tl.tensor,
    allowed: tl.tensor,
    saved: tl.tensor,
    scratch: tl.tensor,
    draws: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    alpha: tl.float32,
    beta: tl.float32,
    structure_weight: tl.float32,
    log_s_at: tl.int64,
    costs_at: tl.int64,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """With a snapshot to take, `theta` holds the odds."""
    FROM_ODDS: tl.constexpr = theta_snapshot is not None
    block, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if block == 0:
        _zero(scratch, costs_at)
        _zero(saved + HEADER, log_s_at - HEADER)
        if part == 0:
            value = tl.full((), fixed_leak, tl.float32) if leak is None else tl.load(leak)
            tl.device_assert((value >= 0) & (value <= 1), "leak must be between 0 and 1")
            tl.store(saved + 1, value)
            if FROM_ODDS:
                tl.store(leak_snapshot, value)

    draw = _draws(HEIGHT, STACK)
    own, log_s = theta + draw * theta_stride, saved + log_s_at + draw * nnz
    costs = tl.zeros((STACK * HEIGHT, LANES), tl.float32)
    for top in range(part * HEIGHT, classes, parts * HEIGHT):
        first, end, widest, shift, total = _tile(
            own, packed, top, draw < draws, classes, FROM_ODDS, LANES, HEIGHT
        )
        for at in range(0, widest, LANES):
            cell = first + at
            x = _theta(own + cell, cell < end, FROM_ODDS)
            tl.store(log_s + cell, (x - shift) - tl.log(total), cell < end)
            if FROM_ODDS:
                tl.store(theta_snapshot + cell, x, cell < end)
            if structure_weight != 0:
                tempered = (tl.exp(x - shift) / total - alpha) / beta
                costs += tl.where(
                    cell < end, maths.softplus(_side(allowed, cell, cell < end) * tempered), 0.0
                )
    if structure_weight != 0:
        each = block.to(tl.int64) * STACK + tl.arange(0, STACK)
        cost = tl.sum(tl.reshape(tl.sum(costs, 1), (STACK, HEIGHT)), 1) / classes
        tl.store(scratch + costs_at + each * parts + part, cost, each < draws)


@triton.jit
def _zero(buffer: tl.tensor, size: tl.tensor) -> None:
    for at in range(tl.program_id(1) * WIDE, size, tl.num_programs(1) * WIDE):
        place = at + tl.arange(0, WIDE)
        tl.store(buffer + place, 0.0, place < size)


@kernel
def structure(
    theta: tl.tensor,
    theta_stride: tl.int64,
    packed: tl.tensor,
    out: tl.tensor,
    draws: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    alpha: tl.float32,
    beta: tl.float32,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    draw = _draws(HEIGHT, STACK)
    own = theta + draw * theta_stride
    for top in range(tl.program_id(1) * HEIGHT, classes, tl.num_programs(1) * HEIGHT):
        first, end, widest, shift, total = _tile(
            own, packed, top, draw < draws, classes, False, LANES, HEIGHT
        )
        for at in range(0, widest, LANES):
            cell = first + at
            s = tl.exp(read(own + cell, cell < end, -INFINITY) - shift) / total
            write(out + draw * nnz + cell, maths.sigmoid((s - alpha) / beta), cell < end)


@triton.jit
def _in_log_s(
    cell: tl.tensor, end: tl.tensor, context: tl.tuple, allowed: tl.tensor, TALLIED: tl.constexpr
) -> tl.tuple:
    """s, and the gradient in ln s: from the tallies and K, or from the gradient in f(s)."""
    theta, grad_output, shift, total, scale, alpha, beta = context
    present = cell < end
    s = tl.exp(read(theta + cell, present, -INFINITY) - shift) / total
    given, tempered = read(grad_output + cell, present, 0.0), (s - alpha) / beta
    if TALLIED:
        side = _side(allowed, cell, present)
        slope = given + maths.weighted(scale, s * side * maths.sigmoid(side * tempered) / beta)
    else:
        slope = given * s * maths.sigmoid_slope(tempered) / beta
    return s, tl.where(present, slope, 0.0)


@kernel
def theta_gradient(
    theta: tl.tensor,
    theta_stride: tl.int64,
    packed: tl.tensor,
    allowed: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.int64,
    out: tl.tensor,
    draws: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    alpha: tl.float32,
    beta: tl.float32,
    structure_weight: tl.float32,
    TALLIED: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """From a gradient g in ln s, that in theta: g - s * (the row's sum of g)."""
    draw = _draws(HEIGHT, STACK)
    own, above = theta + draw * theta_stride, grad_output + draw * grad_output_stride
    scale = 0.0
    if TALLIED:
        scale = maths.weighted(structure_weight, tl.load(above + nnz + 1, draw < draws, 0.0) / classes)
    for top in range(tl.program_id(1) * HEIGHT, classes, tl.num_programs(1) * HEIGHT):
        first, end, widest, shift, total = _tile(
            own, packed, top, draw < draws, classes, False, LANES, HEIGHT
        )
        context = own, above, shift, total, scale, alpha, beta
        slopes = tl.zeros((STACK * HEIGHT, LANES), tl.float32)
        for at in range(0, widest, LANES):
            slopes += _in_log_s(first + at, end, context, allowed, TALLIED)[1]
        row_slope = tl.sum(slopes, 1)[:, None]
        for at in range(0, widest, LANES):
            s, slope = _in_log_s(first + at, end, context, allowed, TALLIED)
            write(out + draw * nnz + first + at, slope - maths.weighted(row_slope, s), first + at < end)
