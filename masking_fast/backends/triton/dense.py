"""Every label's likelihood from a theta, in log space: the transition product, and soft or smoothed targets.

A tile is [rows, labels], and each lane loops over its own label's column. For the gradient a tile is
[rows, true classes], and each lane loops over its own row of the support. A column or row that is far longer
than its neighbours is left until last, when all lanes share it. A product has no `target`.
"""

import triton
import triton.language as tl

from masking_fast.backends.triton import batch, maths
from masking_fast.backends.triton.batch import DENOMINATOR, LEAK, NONE, TOTALS, Labelling
from masking_fast.backends.triton.language import add, index_of, is_given, kernel, read, write
from masking_fast.backends.triton.maths import INFINITY
from masking_fast.backends.triton.rows import Span, row_sums
from masking_fast.sparse.layout import Cells


@triton.jit
def _runs(starts: tl.tensor, item: tl.tensor, classes: tl.tensor) -> tl.tuple:
    """Where each lane's cells begin and end, and 1 for each long run of cells, which is left empty here."""
    begin, end = tl.load(starts + item, item < classes, 0), tl.load(starts + item + 1, item < classes, 0)
    is_long = end - begin > 4 * (tl.sum(end - begin) // item.shape[0]) + 8
    return begin, tl.where(is_long, begin, end), is_long.to(tl.int32)


@triton.jit
def _walk_columns(
    place: tl.tensor, end: tl.tensor, step: tl.constexpr, index: Cells, tile: tl.tuple
) -> tl.tuple:
    z, log_s, shift, live = tile
    shifts, totals = maths.no_sums(z.shape[0], place.shape[0])
    for at in range(0, tl.max(end - place), step):
        present = place + at < end
        source, cell = (
            tl.load(index.source + place + at, present, 0),
            tl.load(index.cell + place + at, present, 0),
        )
        wanted = live & present[None, :]
        shifted = read(z + source[None, :], wanted, -INFINITY) - shift
        shifts, totals = maths.include(shifts, totals, shifted + tl.load(log_s + cell[None, :], wanted, 0.0))
    return shifts, totals


@triton.jit
def _columns(
    first: tl.tensor, classes: tl.tensor, index: Cells, tile: tl.tuple, WIDTH: tl.constexpr
) -> tl.tuple:
    """The sums of exp(z - shift + ln s) over the columns of WIDTH labels."""
    starts, lane = index.column_start, tl.arange(0, WIDTH)
    begin, end, pending = _runs(starts, first + lane, classes)
    shifts, totals = _walk_columns(begin, end, 1, index, tile)
    for _ in range(tl.sum(pending)):
        pick = tl.argmax(pending, 0)
        bounds = starts + first + pick
        parts = _walk_columns(tl.load(bounds) + lane, tl.load(bounds + 1), WIDTH, index, tile)
        shift, total = maths.join(parts[0], parts[1])
        shifts = tl.where(lane[None, :] == pick, shift[:, None], shifts)
        totals = tl.where(lane[None, :] == pick, total[:, None], totals)
        pending = tl.where(lane == pick, 0, pending)
    return shifts, totals


@triton.jit
def _by_row(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """From a number that all the threads of a row hold."""
    return tl.max(tl.reshape(x, (x.shape[0] // LANES, LANES)), 1)


@kernel
def forward(
    logits: tl.tensor,
    target: tl.tensor,
    saved: tl.tensor,
    result: tl.tensor,
    logits_stride: tl.int64,
    target_stride: tl.int64,
    weight: tl.tensor,
    packed: tl.tensor,
    rows: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    per_sample: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    structure_weight: tl.float32,
    reduction: tl.int32,
    sign: tl.float32,
    header_at: tl.int64,
    log_s_at: tl.int64,
    row_sums_at: tl.int64,
    costs_at: tl.int64,
    totals_at: tl.int64,
    parts: tl.int32,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = LANES * min(DEPTH, 2)
    header, labelling = saved + header_at, Labelling(weight, ignores, ignore_index, classes)
    index, leak = index_of(packed, classes, nnz), maths.leak_terms(tl.load(header + LEAK), classes)
    denominator = batch.save_denominator(target, labelling, rows, reduction, header, HEIGHT * LANES)
    losses = tl.zeros((HEIGHT,), tl.float32)
    for top in range(tl.program_id(0).to(tl.int64) * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = top + tl.arange(0, HEIGHT).to(tl.int64)
        inside, z, draw = row < rows, logits + row * logits_stride, row * per_sample
        label, live, mass, stray = batch.read_labels(target, labelling, row, inside)
        batch.refuse(stray)
        own_row = top + (tl.arange(0, HEIGHT * LANES) // LANES).to(tl.int64)  # each thread's
        span = Span(logits + own_row * logits_stride, 1, tl.where(own_row < rows, classes, 0), classes)
        sums = row_sums(span, None, own_row < rows, LANES, DEPTH, VECTOR, True, False)
        shift, total = _by_row(sums.shift, LANES), _by_row(sums.total, LANES)
        tl.store(saved + row_sums_at + row, shift, inside)
        tl.store(saved + row_sums_at + rows + row, total, inside)

        tile = z[:, None], saved + log_s_at + draw[:, None] * nnz, shift[:, None], live[:, None]
        terms = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, classes, WIDTH):
            column = first + tl.arange(0, WIDTH)
            valid = live[:, None] & (column < classes)[None, :]
            column_shift, column_total = _columns(first, classes, index, tile, WIDTH)
            log_p, _kept, _grad_leak = maths.likelihood(total[:, None], column_shift, column_total, leak)
            if target is None:
                tl.store(result + row[:, None] * classes + column[None, :], log_p, valid)
            else:
                given = batch.targets(target, row * target_stride, label, column, valid)
                smoothed = (1.0 - smoothing) * given + smoothing * leak.uniform
                terms += maths.weighted(batch.class_weights(labelling, column) * smoothed, log_p)

        if target is not None:
            costs = saved + costs_at + own_row * per_sample * parts
            cost = _by_row(batch.structure_cost(costs, parts, structure_weight, own_row < rows, LANES), LANES)
            loss = sign * tl.where(live, maths.weighted(mass, cost) - tl.sum(terms, 1), 0.0)
            if reduction == NONE:
                tl.store(result + row, loss, inside)
            losses += loss
    if reduction != NONE:
        batch.reduce(tl.sum(losses), denominator, header, saved + totals_at, result)


@triton.jit
def _walk_rows(
    cell: tl.tensor,
    end: tl.tensor,
    step: tl.constexpr,
    shifted: tl.tensor,
    context: tl.tuple,
    tallies: tl.tensor,
    copy: tl.tensor,
) -> tl.tensor:
    """Each lane's sum of its cells' gradients in ln s. It also adds each to the tallies."""
    label_of, log_s, planes, classes, live, per_sample, own = context
    posterior = tl.zeros((live.shape[0], cell.shape[0]), tl.float32)
    for at in range(0, tl.max(end - cell), step):
        here = cell + at
        wanted = live & (here < end)[None, :]
        slots = planes + tl.load(label_of + here, here < end, 0)[None, :]
        term = shifted + tl.load(log_s + here[None, :], wanted, -INFINITY)
        share = tl.load(slots + classes, wanted, 0.0) * tl.exp(term - tl.load(slots, wanted, 0.0))
        posterior += share
        if is_given(tallies):
            if per_sample != 0:
                tl.store(tallies + own + here[None, :], share, wanted)
            else:
                summed = tl.sum(share, 0)
                add(tallies + copy + here, summed, (here < end) & (summed != 0))
    return posterior


@kernel
def backward(
    logits: tl.tensor,
    target: tl.tensor,
    saved: tl.tensor,
    scratch: tl.tensor,
    grad_output: tl.tensor,
    grad_logits: tl.tensor,
    grad_target: tl.tensor,
    tallies: tl.tensor,
    logits_stride: tl.int64,
    target_stride: tl.int64,
    weight: tl.tensor,
    packed: tl.tensor,
    grad_output_stride: tl.int64,
    rows: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    per_sample: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    sign: tl.float32,
    header_at: tl.int64,
    log_s_at: tl.int64,
    row_sums_at: tl.int64,
    copies: tl.int64,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = LANES * min(DEPTH, 2)
    header, labelling = saved + header_at, Labelling(weight, ignores, ignore_index, classes)
    index, leak = index_of(packed, classes, nnz), maths.leak_terms(tl.load(header + LEAK), classes)
    block, lane = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    # For each row and label: its column's shift, and the factor for each term of the column.
    planes = scratch + (block * HEIGHT + tl.arange(0, HEIGHT)[:, None]) * classes * 2
    copy = block % copies * (nnz + TOTALS)
    for top in range(block * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = top + tl.arange(0, HEIGHT).to(tl.int64)
        inside, z = row < rows, logits + row[:, None] * logits_stride
        label, live, mass, _stray = batch.read_labels(target, labelling, row, inside)
        shift = tl.load(saved + row_sums_at + row, live, 0.0)[:, None]
        total = tl.load(saved + row_sums_at + rows + row, live, 1.0)[:, None]
        log_s = saved + log_s_at + row[:, None] * per_sample * nnz
        scale = tl.zeros((HEIGHT,), tl.float32)
        if target is not None:
            scale = tl.where(
                live,
                tl.load(grad_output + row * grad_output_stride, live) * sign / tl.load(header + DENOMINATOR),
                0.0,
            )

        kept_sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        leak_sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, classes, WIDTH):
            column = first + lane
            valid, out = live[:, None] & (column < classes)[None, :], row[:, None] * classes + column[None, :]
            column_shift, column_total = _columns(
                first, classes, index, (z, log_s, shift, live[:, None]), WIDTH
            )
            log_p, kept, grad_leak = maths.likelihood(total, column_shift, column_total, leak)
            if target is None:
                grad_log_p = tl.load(
                    grad_output + row[:, None] * grad_output_stride + column[None, :], valid, 0.0
                )
            else:
                given = batch.targets(target, row * target_stride, label, column, valid)
                factor = tl.where(valid, -scale[:, None] * batch.class_weights(labelling, column), 0.0)
                grad_log_p = factor * ((1.0 - smoothing) * given + smoothing * leak.uniform)
                if is_given(grad_target):
                    derivative = tl.where(log_p == -INFINITY, 0.0, factor * (1.0 - smoothing) * log_p)
                    write(grad_target + out, derivative, valid)
            slots = planes + column[None, :]
            tl.store(slots, column_shift, valid)
            tl.store(slots + classes, grad_log_p * kept * maths.inverse_or_zero(column_total), valid)
            kept_sums += grad_log_p * kept
            leak_sums += grad_log_p * grad_leak
        tl.debug_barrier()

        own = row * (nnz + TOTALS)
        if is_given(tallies):
            totals = tl.sum(leak_sums, 1), scale * mass
            batch.tally_totals(tallies + own + nnz, tallies + copy + nnz, totals, live, per_sample)

        starts = index.row_start
        context = index.label_of, log_s, planes, classes, live[:, None], per_sample, own[:, None]
        softmax_scale = tl.sum(kept_sums, 1)[:, None] / total
        for first in range(0, classes, WIDTH):
            column = first + lane
            within = (column < classes)[None, :]
            shifted = read(z + column[None, :], live[:, None] & within, -INFINITY) - shift
            begin, end, pending = _runs(starts, column, classes)
            posterior = _walk_rows(begin, end, 1, shifted, context, tallies, copy)
            for _ in range(tl.sum(pending)):
                pick = tl.argmax(pending, 0)
                bounds, its = starts + first + pick, read(z + first + pick, live[:, None], -INFINITY) - shift
                cells, last = tl.load(bounds) + lane, tl.load(bounds + 1)
                parts = _walk_rows(cells, last, WIDTH, its, context, tallies, copy)
                posterior = tl.where(lane[None, :] == pick, tl.sum(parts, 1)[:, None], posterior)
                pending = tl.where(lane == pick, 0, pending)
            if is_given(grad_logits):
                pointers = grad_logits + row[:, None] * classes + column[None, :]
                write(pointers, posterior - softmax_scale * tl.exp(shifted), inside[:, None] & within)
        tl.debug_barrier()
