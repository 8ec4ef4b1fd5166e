"""The loss for hard targets: a log-sum-exp over each row, and another over its label's sources.

Several short rows share a block, and a few very long rows are each split over several. Where they
are TABLED, the logits and their gradient are the tables of head.py.
"""

import triton
import triton.language as tl

from masking_fast.backends.gpu import plans
from masking_fast.backends.triton import maths
from masking_fast.backends.triton.batch import NONE, TOTALS, read_labels, reduce, row_losses, tally_totals
from masking_fast.backends.triton.language import add, index_of, is_last, kernel, read, write
from masking_fast.backends.triton.maths import INFINITY, LOWEST
from masking_fast.backends.triton.rows import row_sums, write_softmax

MOST_SPLITS = tl.constexpr(plans.MOST_SPLITS)
SOURCES_AT = tl.constexpr(2)  # in a row of a table


@kernel
def forward(
    logits: tl.tensor,
    logits_stride: tl.int64,
    labels: tl.tensor,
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
    structure_weight: tl.float32,
    reduction: tl.int32,
    sign: tl.float32,
    log_s_at: tl.int64,
    row_sums_at: tl.int64,
    costs_at: tl.int64,
    totals_at: tl.int64,
    stretches_at: tl.int64,
    parts: tl.int32,
    stretch: tl.int32,
    TABLED: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    _, column_start, _, cell_at, source_at, _ = index_of(packed, classes, nnz)
    low, splits = tl.program_id(1) * stretch, tl.num_programs(1)
    size = tl.maximum(tl.minimum(stretch, classes - low), 0)
    leak = maths.leak_terms(tl.load(saved + 1), classes)
    losses, masses = tl.zeros((HEIGHT,), tl.float32), tl.zeros((HEIGHT,), tl.float32)
    finishes = splits == 1
    for top in range(tl.program_id(0).to(tl.int64) * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = top + tl.arange(0, HEIGHT).to(tl.int64)
        inside, z, draw = row < rows, logits + row * logits_stride, row * per_sample
        label, live, mass = read_labels(labels, weight, (ignores, ignore_index), row, inside, classes)
        begin, end = tl.load(column_start + label), tl.load(column_start + label + 1)
        if TABLED:
            shift, total = tl.load(z, inside, 0.0), tl.load(z + 1, inside, 1.0)
        else:
            shift, total = row_sums(z + low, tl.where(inside, size, 0), size, LANES, DEPTH)
        if HEIGHT == 1:  # noqa: SIM102 (decided when compiling)
            if splits > 1:
                shift, total, finishes = _merge(shift, total, scratch + 1 + top, scratch + stretches_at, row)
        inside, live = inside & finishes, live & finishes

        log_s = saved + log_s_at + draw * nnz
        end = tl.where(live, end, begin)
        shifts, totals = maths.no_sums(HEIGHT, LANES)
        for at in range(0, tl.max(end - begin), LANES):
            place = begin[:, None] + at + tl.arange(0, LANES)[None, :]
            present = place < end[:, None]
            source, cell = tl.load(source_at + place, present, 0), tl.load(cell_at + place, present, 0)
            if TABLED:
                source = place - begin[:, None] + SOURCES_AT
            shifted = read(z[:, None] + source, present, -INFINITY) - shift[:, None]
            term = shifted + tl.load(log_s[:, None] + cell, present, 0.0)
            shifts, totals = maths.include(shifts, totals, term)
        column_shift, column_total = maths.join(shifts, totals)

        sums = saved + row_sums_at + row
        tl.store(sums, shift, inside)
        tl.store(sums + rows, total, inside)
        tl.store(sums + rows + rows, column_shift, inside)
        tl.store(sums + rows + rows + rows, column_total, inside)
        log_p, _kept, _slope = maths.likelihood(total, column_shift, column_total, leak)
        structure = scratch + costs_at, parts, structure_weight
        loss = sign * row_losses(maths.weighted(mass, log_p), mass, structure, draw, live, LANES)
        tl.store(result + row, loss, inside & (reduction == NONE))
        losses, masses = losses + loss, masses + mass
    if finishes:
        reduce(losses, masses, reduction, scratch, scratch + totals_at, result, saved)


@triton.jit
def _merge(
    shift: tl.tensor, total: tl.tensor, ticket: tl.tensor, stretches: tl.tensor, row: tl.tensor
) -> tl.tuple:
    """The sums of a whole row from those of its stretches, in the last block to finish one."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    shifts = stretches + row * 2 * splits
    tl.store(shifts + split, shift)
    tl.store(shifts + splits + split, total)
    last = is_last(ticket, splits)
    other = tl.arange(0, MOST_SPLITS)[None, :]
    present = (other < splits) & last
    shift, total = maths.join(
        tl.load(shifts[:, None] + other, present, LOWEST, volatile=True),
        tl.load(shifts[:, None] + splits + other, present, 0.0, volatile=True),
    )
    return shift, total, last


@kernel
def backward(
    logits: tl.tensor,
    logits_stride: tl.int64,
    labels: tl.tensor,
    weight: tl.tensor,
    packed: tl.tensor,
    saved: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.int64,
    gradient: tl.tensor,
    tallies: tl.tensor,
    rows: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    per_sample: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    sign: tl.float32,
    log_s_at: tl.int64,
    row_sums_at: tl.int64,
    copies: tl.int64,
    stretch: tl.int32,
    LEARNS: tl.constexpr,
    CONGRUENT: tl.constexpr,
    TABLED: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    _, column_start, _, cell_at, source_at, _ = index_of(packed, classes, nnz)
    block, low = tl.program_id(0).to(tl.int64), tl.program_id(1) * stretch
    size = tl.maximum(tl.minimum(stretch, classes - low), 0)
    unit, leak = sign / tl.load(saved), maths.leak_terms(tl.load(saved + 1), classes)
    for top in range(block * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = (
            rows - 1 - top - tl.arange(0, HEIGHT).to(tl.int64)
        )  # the forward pass left the last in the cache
        inside, z = row >= 0, logits + row * logits_stride
        label, live, mass = read_labels(labels, weight, (ignores, ignore_index), row, inside, classes)
        begin, end = tl.load(column_start + label), tl.load(column_start + label + 1)
        sums = saved + row_sums_at + row
        shift, total = tl.load(sums, live, 0.0), tl.load(sums + rows, live, 1.0)
        column_shift = tl.load(sums + rows + rows, live, 0.0)
        column_total = tl.load(sums + rows + rows + rows, live, 1.0)
        log_p, kept, leak_slope = maths.likelihood(total, column_shift, column_total, leak)
        scale = tl.where(live, tl.load(grad_output + row * grad_output_stride, live, 0.0) * unit * mass, 0.0)
        softmax_scale, share_scale = scale * kept / total, scale * kept * maths.inverse_or_zero(column_total)
        if gradient is not None and TABLED:
            out = gradient + row * logits_stride
            tl.store(out, scale * kept, inside)
        elif gradient is not None:
            out = gradient + row * classes
            sizes = tl.where(inside, size, 0)
            write_softmax(
                z + low, out + low, sizes, size, live, shift, softmax_scale, LANES, DEPTH, CONGRUENT
            )
        # The sources are written again by other threads, and a tile's tallies come after the last one's.
        tl.debug_barrier()

        if tallies is not None:
            shared = tallies + block % copies * (nnz + TOTALS)
            own = tl.where(per_sample != 0, row, block % copies) * (nnz + TOTALS) + tallies
            if LEARNS:
                totals = maths.evidence(live.to(tl.float32), total, log_p, kept)
                vote_scale = maths.weighted(totals[2], 1.0 / total)
            else:
                totals = -scale * leak_slope, scale
            if low == 0:
                tally_totals(own + nnz, shared + nnz, totals, live, per_sample)

        # Sources ascend, so those of this stretch lie no further from their places than the column's gaps.
        gaps = classes - (end - begin)
        end = tl.where(live, tl.minimum(end, begin + low + size), begin)
        origin, begin = begin, begin + tl.maximum(low - gaps, 0)
        log_s = saved + log_s_at + row * per_sample * nnz
        for at in range(0, tl.max(end - begin), LANES):
            place = begin[:, None] + at + tl.arange(0, LANES)[None, :]
            present = place < end[:, None]
            source, cell = tl.load(source_at + place, present, 0), tl.load(cell_at + place, present, 0)
            present = present & (source >= low) & (source < low + size)
            if TABLED:
                source = place - origin[:, None] + SOURCES_AT
            shifted = read(z[:, None] + source, present, -INFINITY) - shift[:, None]
            term = shifted + tl.load(log_s[:, None] + cell, present, 0.0)
            unscaled, share = tl.exp(shifted), share_scale[:, None] * tl.exp(term - column_shift[:, None])
            if gradient is not None:
                write(out[:, None] + source, softmax_scale[:, None] * unscaled - share, present)
            if LEARNS:
                votes = maths.eighth_power(maths.weighted(vote_scale[:, None], unscaled))
                add(own[:, None] + cell, votes, present)
            elif tallies is not None:
                add(own[:, None] + cell, -share, present)
