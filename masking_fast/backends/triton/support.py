"""s = softmax(theta) over each row of the support, the structure term, and the gradient in theta.

A tile is [draws × rows, lanes]. Rows are mostly no wider than the lanes, so later passes find them in cache.
"""

import triton
import triton.language as tl

from masking_fast.backends.triton import maths
from masking_fast.backends.triton.batch import LEAK
from masking_fast.backends.triton.language import is_first_block, kernel, read, write
from masking_fast.backends.triton.maths import INFINITY


@triton.jit
def _draws(HEIGHT: tl.constexpr, STACK: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * STACK + tl.arange(0, STACK * HEIGHT)[:, None] // HEIGHT


@triton.jit
def _cells(row_start: tl.tensor, row: tl.tensor, present: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's first cell in these rows, where the rows end, and the width of the widest."""
    begin, end = tl.load(row_start + row, present, 0), tl.load(row_start + row + 1, present, 0)
    return begin + tl.arange(0, LANES)[None, :], end, tl.max(end - begin)


@triton.jit
def _tile(
    theta: tl.tensor,
    row_start: tl.tensor,
    top: tl.tensor,
    drawn: tl.tensor,
    classes: tl.tensor,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tuple:
    """The cells of the rows from `top`, as `_cells` gives them, and each row's sum of exp(theta)."""
    row = top + tl.arange(0, theta.shape[0])[:, None] % HEIGHT
    first, end, widest = _cells(row_start, row, drawn & (row < classes), LANES)
    shifts, totals = maths.no_sums(theta.shape[0], LANES)
    for at in range(0, widest, LANES):
        shifts, totals = maths.include(shifts, totals, read(theta + first + at, first + at < end, -INFINITY))
    shift, total = maths.join(shifts, totals)
    return first, end, widest, shift[:, None], total[:, None]


@triton.jit
def _side(allowed: tl.tensor, cell: tl.tensor, present: tl.tensor) -> tl.tensor:
    """-1 for cells on the mask, and +1 for those off it."""
    return -1.0 if allowed is None else tl.where(tl.load(allowed + cell, present, 0) != 0, -1.0, 1.0)


@kernel
def normalise(
    saved: tl.tensor,
    theta: tl.tensor,
    theta_stride: tl.int64,
    leak: tl.tensor,
    fixed_leak: tl.float32,
    packed: tl.tensor,
    allowed: tl.tensor,
    draws: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    alpha: tl.float32,
    beta: tl.float32,
    structure_weight: tl.float32,
    header_at: tl.int64,
    log_s_at: tl.int64,
    costs_at: tl.int64,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    STACK: tl.constexpr,
) -> None:
    """Saves ln s, the leak, and the parts of each draw's K."""
    block, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if is_first_block():
        value = tl.full((), fixed_leak, tl.float32) if leak is None else tl.load(leak)
        tl.device_assert((value >= 0) & (value <= 1), "leak must be between 0 and 1")
        tl.store(saved + header_at + LEAK, value)

    draw = _draws(HEIGHT, STACK)
    own, log_s = theta + draw * theta_stride, saved + log_s_at + draw * nnz
    costs = tl.zeros((STACK * HEIGHT, LANES), tl.float32)
    for top in range(part * HEIGHT, classes, parts * HEIGHT):
        first, end, widest, shift, total = _tile(own, packed, top, draw < draws, classes, LANES, HEIGHT)
        for at in range(0, widest, LANES):
            cell = first + at
            x = read(own + cell, cell < end, -INFINITY)
            tl.store(log_s + cell, (x - shift) - tl.log(total), cell < end)
            if structure_weight != 0:
                tempered = (tl.exp(x - shift) / total - alpha) / beta
                costs += tl.where(
                    cell < end, maths.softplus(_side(allowed, cell, cell < end) * tempered), 0.0
                )
    if structure_weight != 0:
        each = block.to(tl.int64) * STACK + tl.arange(0, STACK)
        cost = tl.sum(tl.reshape(tl.sum(costs, 1), (STACK, HEIGHT)), 1) / classes
        tl.store(saved + costs_at + each * parts + part, cost, each < draws)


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
        first, end, widest, shift, total = _tile(own, packed, top, draw < draws, classes, LANES, HEIGHT)
        for at in range(0, widest, LANES):
            cell = first + at
            s = tl.exp(read(own + cell, cell < end, -INFINITY) - shift) / total
            write(out + draw * nnz + cell, maths.sigmoid((s - alpha) / beta), cell < end)


@triton.jit
def _grad_log_s(
    cell: tl.tensor, end: tl.tensor, context: tl.tuple, allowed: tl.tensor, TALLIED: tl.constexpr
) -> tl.tuple:
    """s, and the gradient in ln s: from the tallies and K, or from the gradient in f(s)."""
    theta, grad_output, shift, total, scale, alpha, beta = context
    present = cell < end
    s = tl.exp(read(theta + cell, present, -INFINITY) - shift) / total
    given, tempered = read(grad_output + cell, present, 0.0), (s - alpha) / beta
    if TALLIED:
        side = _side(allowed, cell, present)
        grad_log_s = given + maths.weighted(scale, s * side * maths.sigmoid(side * tempered) / beta)
    else:
        grad_log_s = given * s * maths.sigmoid_derivative(tempered) / beta
    return s, tl.where(present, grad_log_s, 0.0)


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
    own, incoming = theta + draw * theta_stride, grad_output + draw * grad_output_stride
    scale = 0.0
    if TALLIED:
        scale = maths.weighted(structure_weight, tl.load(incoming + nnz + 1, draw < draws, 0.0) / classes)
    for top in range(tl.program_id(1) * HEIGHT, classes, tl.num_programs(1) * HEIGHT):
        first, end, widest, shift, total = _tile(own, packed, top, draw < draws, classes, LANES, HEIGHT)
        context = own, incoming, shift, total, scale, alpha, beta
        sums = tl.zeros((STACK * HEIGHT, LANES), tl.float32)
        for at in range(0, widest, LANES):
            sums += _grad_log_s(first + at, end, context, allowed, TALLIED)[1]
        row_sum = tl.sum(sums, 1)[:, None]
        for at in range(0, widest, LANES):
            s, grad_log_s = _grad_log_s(first + at, end, context, allowed, TALLIED)
            write(out + draw * nnz + first + at, grad_log_s - maths.weighted(row_sum, s), first + at < end)
