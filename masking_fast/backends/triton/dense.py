"""The jobs that need every label's likelihood: the transition product, and soft or smoothed targets.

A tile is [rows, labels] and each lane walks its own label's column, or going back, [rows, true classes]
and each lane walks its own row of the support. One that is far longer than its neighbours is left until
last, when all lanes walk it together. A product has neither `labels` nor `soft`.
"""

import triton
import triton.language as tl

from masking_fast.backends.triton import maths
from masking_fast.backends.triton.batch import NONE, TOTALS, read_labels, reduce, row_losses, tally_totals
from masking_fast.backends.triton.language import add, index_of, kernel, read, write
from masking_fast.backends.triton.maths import INFINITY
from masking_fast.backends.triton.rows import row_sums


@triton.jit
def _runs(starts: tl.tensor, item: tl.tensor, classes: tl.tensor) -> tl.tuple:
    """Where each lane's walk begins and ends, and 1 for the long ones, whose walks here are empty."""
    begin, end = tl.load(starts + item, item < classes, 0), tl.load(starts + item + 1, item < classes, 0)
    is_long = end - begin > 4 * (tl.sum(end - begin) // item.shape[0]) + 8
    return begin, tl.where(is_long, begin, end), is_long.to(tl.int32)


@triton.jit
def _walk_columns(
    place: tl.tensor, end: tl.tensor, step: tl.constexpr, index: tl.tuple, tile: tl.tuple
) -> tl.tuple:
    cell_at, source_at = index[3], index[4]
    z, log_s, shift, live = tile
    shifts, totals = maths.no_sums(z.shape[0], place.shape[0])
    for at in range(0, tl.max(end - place), step):
        present = place + at < end
        source, cell = tl.load(source_at + place + at, present, 0), tl.load(cell_at + place + at, present, 0)
        wanted = live & present[None, :]
        shifted = read(z + source[None, :], wanted, -INFINITY) - shift
        shifts, totals = maths.include(shifts, totals, shifted + tl.load(log_s + cell[None, :], wanted, 0.0))
    return shifts, totals


@triton.jit
def _columns(
    first: tl.tensor, classes: tl.tensor, index: tl.tuple, tile: tl.tuple, WIDTH: tl.constexpr
) -> tl.tuple:
    """The sums of exp(z - shift + ln s) over the columns of WIDTH labels."""
    starts, lane = index[1], tl.arange(0, WIDTH)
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
def _targets(
    soft: tl.tensor, soft_rows: tl.tensor, label: tl.tensor, column: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """As given, before smoothing."""
    if soft is None:
        given = ((label[:, None] == column[None, :]) & valid).to(tl.float32)
    else:
        given = read(soft + soft_rows[:, None] + column[None, :], valid, 0.0)
    return given


@triton.jit
def _class_weights(weight: tl.tensor, column: tl.tensor, classes: tl.tensor) -> tl.tensor:
    inside = column[None, :] < classes
    return inside.to(tl.float32) if weight is None else tl.load(weight + column[None, :], inside, 0.0)


@kernel
def forward(
    logits: tl.tensor,
    logits_stride: tl.int64,
    labels: tl.tensor,
    soft: tl.tensor,
    soft_stride: tl.int64,
    weight: tl.tensor,
    packed: tl.tensor,
    saved: tl.tensor,
    scratch: tl.tensor,
    result: tl.tensor,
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
    log_s_at: tl.int64,
    row_sums_at: tl.int64,
    costs_at: tl.int64,
    totals_at: tl.int64,
    parts: tl.int32,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = LANES * min(DEPTH, 2)
    index, leak = index_of(packed, classes, nnz), maths.leak_terms(tl.load(saved + 1), classes)
    losses, masses = tl.zeros((HEIGHT,), tl.float32), tl.zeros((HEIGHT,), tl.float32)
    for top in range(tl.program_id(0).to(tl.int64) * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = top + tl.arange(0, HEIGHT).to(tl.int64)
        inside, z, draw = row < rows, logits + row * logits_stride, row * per_sample
        label, live, mass = read_labels(labels, weight, (ignores, ignore_index), row, inside, classes)
        shift, total = row_sums(z, tl.where(inside, classes, 0), classes, LANES, DEPTH)
        tl.store(saved + row_sums_at + row, shift, inside)
        tl.store(saved + row_sums_at + rows + row, total, inside)

        tile = z[:, None], saved + log_s_at + draw[:, None] * nnz, shift[:, None], live[:, None]
        terms = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, classes, WIDTH):
            column = first + tl.arange(0, WIDTH)
            valid = live[:, None] & (column < classes)[None, :]
            column_shift, column_total = _columns(first, classes, index, tile, WIDTH)
            log_p, _kept, _slope = maths.likelihood(total[:, None], column_shift, column_total, leak)
            if labels is None and soft is None:
                tl.store(result + row[:, None] * classes + column[None, :], log_p, valid)
            else:
                given = _targets(soft, row * soft_stride, label, column, valid)
                smoothed = (1.0 - smoothing) * given + smoothing * leak[0]
                terms += maths.weighted(_class_weights(weight, column, classes) * smoothed, log_p)

        if labels is not None or soft is not None:
            structure = scratch + costs_at, parts, structure_weight
            loss = sign * row_losses(tl.sum(terms, 1), mass, structure, draw, live, LANES)
            tl.store(result + row, loss, inside & (reduction == NONE))
            losses, masses = losses + loss, masses + mass
    reduce(losses, masses, reduction, scratch, scratch + totals_at, result, saved)


@triton.jit
def _walk_rows(
    cell: tl.tensor,
    end: tl.tensor,
    step: tl.constexpr,
    shifted: tl.tensor,
    context: tl.tuple,
    tallies: tl.tensor,
    copy: tl.tensor,
    LEARNS: tl.constexpr,
) -> tl.tensor:
    """Each lane's sum of its cells' gradients in ln s. Those, or the votes, are tallied on the way."""
    label_of, log_s, planes, classes, live, total, per_sample, own = context
    posterior = tl.zeros((live.shape[0], cell.shape[0]), tl.float32)
    for at in range(0, tl.max(end - cell), step):
        here = cell + at
        wanted = live & (here < end)[None, :]
        slots = planes + tl.load(label_of + here, here < end, 0)[None, :]
        term = shifted + tl.load(log_s + here[None, :], wanted, -INFINITY)
        share = tl.load(slots + classes, wanted, 0.0) * tl.exp(term - tl.load(slots, wanted, 0.0))
        posterior += share
        if LEARNS:
            voters = tl.load(slots + classes + classes, wanted, 0.0)
            share = maths.weighted(voters, maths.eighth_power(tl.exp(shifted) / total))
        if tallies is not None:
            if per_sample != 0:
                tl.store(tallies + own + here[None, :], share, wanted)
            else:
                summed = tl.sum(share, 0)
                add(tallies + copy + here, summed, (here < end) & (summed != 0))
    return posterior


@kernel
def backward(
    logits: tl.tensor,
    logits_stride: tl.int64,
    labels: tl.tensor,
    soft: tl.tensor,
    soft_stride: tl.int64,
    weight: tl.tensor,
    packed: tl.tensor,
    saved: tl.tensor,
    scratch: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.int64,
    gradient: tl.tensor,
    target_gradient: tl.tensor,
    tallies: tl.tensor,
    rows: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    per_sample: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    sign: tl.float32,
    log_s_at: tl.int64,
    row_sums_at: tl.int64,
    copies: tl.int64,
    LEARNS: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = LANES * min(DEPTH, 2)
    index, leak = index_of(packed, classes, nnz), maths.leak_terms(tl.load(saved + 1), classes)
    block, lane = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    # For each row and label: its column's shift, the scale of a share in it, and the weight of its votes.
    planes = scratch + (block * HEIGHT + tl.arange(0, HEIGHT)[:, None]) * classes * (3 if LEARNS else 2)
    copy = block % copies * (nnz + TOTALS)
    for top in range(block * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = top + tl.arange(0, HEIGHT).to(tl.int64)
        inside, z = row < rows, logits + row[:, None] * logits_stride
        label, live, mass = read_labels(labels, weight, (ignores, ignore_index), row, inside, classes)
        shift = tl.load(saved + row_sums_at + row, live, 0.0)[:, None]
        total = tl.load(saved + row_sums_at + rows + row, live, 1.0)[:, None]
        log_s = saved + log_s_at + row[:, None] * per_sample * nnz
        scale = tl.zeros((HEIGHT,), tl.float32)
        if labels is not None or soft is not None:
            scale = tl.where(
                live, tl.load(grad_output + row * grad_output_stride, live) * sign / tl.load(saved), 0.0
            )
        if LEARNS:
            unit = _one_sample(soft, row * soft_stride, live, classes, WIDTH)

        kept_slopes = tl.zeros((HEIGHT, WIDTH), tl.float32)
        leak_slopes, leak_weights, samples = kept_slopes, kept_slopes, kept_slopes
        for first in range(0, classes, WIDTH):
            column = first + lane
            valid, out = live[:, None] & (column < classes)[None, :], row[:, None] * classes + column[None, :]
            column_shift, column_total = _columns(
                first, classes, index, (z, log_s, shift, live[:, None]), WIDTH
            )
            log_p, kept, leak_slope = maths.likelihood(total, column_shift, column_total, leak)
            if labels is None and soft is None:
                slope = tl.load(grad_output + row[:, None] * grad_output_stride + column[None, :], valid, 0.0)
            else:
                given = _targets(soft, row * soft_stride, label, column, valid)
                pull = tl.where(valid, -scale[:, None] * _class_weights(weight, column, classes), 0.0)
                slope = pull * ((1.0 - smoothing) * given + smoothing * leak[0])
                if target_gradient is not None:
                    in_target = tl.where(log_p == -INFINITY, 0.0, pull * (1.0 - smoothing) * log_p)
                    write(target_gradient + out, in_target, valid)
            slots = planes + column[None, :]
            tl.store(slots, column_shift, valid)
            tl.store(slots + classes, slope * kept * maths.inverse_or_zero(column_total), valid)
            kept_slopes += slope * kept
            if LEARNS:
                voters = maths.weighted(unit[:, None], tl.where(given > 0, given, 0.0))
                leak_votes, leak_weight, voters = maths.evidence(voters, total, log_p, kept)
                tl.store(slots + classes + classes, voters, valid)
                leak_slopes, leak_weights = leak_slopes + leak_votes, leak_weights + leak_weight
                samples += voters
            else:
                leak_slopes += slope * leak_slope
        tl.debug_barrier()

        own = row * (nnz + TOTALS)
        if tallies is not None:
            if LEARNS:
                totals = tl.sum(leak_slopes, 1), tl.sum(leak_weights, 1), tl.sum(samples, 1)
            else:
                totals = tl.sum(leak_slopes, 1), scale * mass  # type: ignore[assignment]
            tally_totals(tallies + own + nnz, tallies + copy + nnz, totals, live, per_sample)

        starts = index[0]
        context = index[5], log_s, planes, classes, live[:, None], total, per_sample, own[:, None]
        softmax_scale = tl.sum(kept_slopes, 1)[:, None] / total
        for first in range(0, classes, WIDTH):
            column = first + lane
            within = (column < classes)[None, :]
            shifted = read(z + column[None, :], live[:, None] & within, -INFINITY) - shift
            begin, end, pending = _runs(starts, column, classes)
            posterior = _walk_rows(begin, end, 1, shifted, context, tallies, copy, LEARNS)
            for _ in range(tl.sum(pending)):
                pick = tl.argmax(pending, 0)
                bounds, its = starts + first + pick, read(z + first + pick, live[:, None], -INFINITY) - shift
                cells, last = tl.load(bounds) + lane, tl.load(bounds + 1)
                parts = _walk_rows(cells, last, WIDTH, its, context, tallies, copy, LEARNS)
                posterior = tl.where(lane[None, :] == pick, tl.sum(parts, 1)[:, None], posterior)
                pending = tl.where(lane == pick, 0, pending)
            if gradient is not None:
                pointers = gradient + row[:, None] * classes + column[None, :]
                write(pointers, posterior - softmax_scale * tl.exp(shifted), inside[:, None] & within)
        tl.debug_barrier()


@triton.jit
def _one_sample(
    soft: tl.tensor, soft_rows: tl.tensor, live: tl.tensor, classes: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """One over each row's sum, so that an unnormalised target still counts as one sample."""
    unit = live.to(tl.float32)
    if soft is not None:
        sums = tl.zeros((live.shape[0], WIDTH), tl.float32)
        for first in range(0, classes, WIDTH):
            column = first + tl.arange(0, WIDTH)[None, :]
            given = read(soft + soft_rows[:, None] + column, live[:, None] & (column < classes), 0.0)
            sums += tl.where(given < 0, 0.0, given)
        total = tl.sum(sums, 1)
        unit = tl.where(total < INFINITY, maths.inverse_or_zero(total), 0.0)
    return unit
