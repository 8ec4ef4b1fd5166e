"""The loss for hard targets, its gradient and the votes: one kernel for the forward and the backward pass.

With j the label, e = exp(z - shift), and `kept` as in csrc/maths/likelihood.h:

    d loss / d z[y] = kept (e[y] / sum e - s[y, j] e[y] / sum s e)

The first term is written for the whole row. The label's sources are gathered, in log space, and written
again with the second. If a module's label has every class as a source, both terms come from one sweep.

Both passes run the same machine code, so the gradient has the same bits whichever of them writes it.
As in rows.py, a tensor has an item for each thread, so all the lanes of a row hold that row's numbers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from masking_fast.backends.gpu import plans
from masking_fast.backends.jobs import Votes
from masking_fast.backends.triton import batch, maths, votes
from masking_fast.backends.triton.batch import DENOMINATOR, LEAK, NONE, TOTALS, Labelling
from masking_fast.backends.triton.language import add, index_of, is_given, kernel, log, read, write
from masking_fast.backends.triton.maths import INFINITY, LOWEST
from masking_fast.backends.triton.rows import NO_CLASS, Span, row_sums, top_class, write_gradient
from masking_fast.sparse.layout import Cells

# What a launch does. A row that is split over blocks takes two: one saves the sums over each stretch, and
# the other joins them and goes on. The tiled head has no logits, only a table of what they would give.
WHOLE_ROWS, SUM_STRETCHES, JOIN_STRETCHES, FROM_TABLE = map(tl.constexpr, range(4))
SHIFT, TOTAL, TOP, COLUMN_SHIFT, COLUMN_TOTAL = map(tl.constexpr, range(plans.PER_STRETCH))
SOURCES_AT = tl.constexpr(3)  # A row of a table has the first three, and then its sources' logits.
PER_STRETCH, MOST_SPLITS = tl.constexpr(plans.PER_STRETCH), tl.constexpr(plans.MOST_SPLITS)
LINEAR_LIMIT = tl.constexpr(1e-25)  # above this, terms that underflowed are too small to show in a sum


class Column(NamedTuple):
    """The sources of each row's label, and where to find their values."""

    begin: tl.tensor  # the first place that can hold a class from `low` to `high`
    low: tl.tensor
    high: tl.tensor
    z: tl.tensor  # pointers
    stride: tl.tensor
    transition: tl.tensor  # pointers: to s in label order, or to ln s in the order of theta


class Sources(NamedTuple):
    present: tl.tensor
    offset: tl.tensor  # in the row
    cell: tl.tensor
    z: tl.tensor
    log_s: tl.tensor


@kernel
def loss(
    logits: tl.tensor,
    target: tl.tensor,
    saved: tl.tensor,
    result: tl.tensor,
    grad_output: tl.tensor,
    grad_logits: tl.tensor,
    tallies: tl.tensor,
    guess: tl.tensor,
    evidence: tl.tensor,
    theta: tl.tensor,
    leak: tl.tensor,
    weight: tl.tensor,
    packed: tl.tensor,
    logits_stride: tl.int64,
    grad_logits_stride: tl.int64,
    grad_output_stride: tl.int64,
    rows: tl.int64,
    pixels: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    widest_column: tl.int32,
    per_sample: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    structure_weight: tl.float32,
    reduction: tl.int32,
    sign: tl.float32,
    voters: tl.int32,
    voter_stride: tl.int32,
    header_at: tl.int64,
    totals_at: tl.int64,
    stretches_at: tl.int64,
    log_s_at: tl.int64,
    costs_at: tl.int64,
    parts: tl.int32,
    copies: tl.int64,
    stretch: tl.int32,
    STAGE: tl.constexpr,
    NORMALISED: tl.constexpr,
    FULL_COLUMNS: tl.constexpr,
    PIXELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    HELD: tl.constexpr,
    CONGRUENT: tl.constexpr,
) -> None:
    """A forward pass has a `result`. Every buffer after `saved` may be null, and so may `weight`."""
    header, index, forward = saved + header_at, index_of(packed, classes, nnz), is_given(result)
    labelling = Labelling(weight, ignores, ignore_index, classes)
    if STAGE == SUM_STRETCHES:
        writes, denominator = False, 1.0
    elif forward:
        writes = batch.save_guess(guess, header)
        denominator = batch.save_denominator(target, labelling, rows, reduction, header, HEIGHT * LANES)
    else:
        writes = batch.check_guess(guess, header, grad_output, grad_logits, True)
        denominator = tl.load(header + DENOMINATOR)
        if NORMALISED:  # noqa: SIM102 (decided when compiling)
            if is_given(evidence):
                votes.count(saved, voters, evidence, index, classes, nnz, HEIGHT * LANES)
    if not (forward | writes | is_given(tallies)):
        return

    block, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    low, size = 0, classes
    if STAGE == SUM_STRETCHES or STAGE == JOIN_STRETCHES:  # noqa: SIM109
        low = split * stretch
        size = tl.minimum(stretch, classes - low)
    terms = maths.leak_terms(tl.load(leak if NORMALISED else header + LEAK), classes)
    thread = tl.arange(0, HEIGHT * LANES)
    unit, losses, leads = sign / denominator, tl.zeros(thread.shape, tl.float32), thread % LANES == 0
    # Labels are read a tile ahead, so that the loads of the logits wait for nothing.
    row, step = block * HEIGHT + thread // LANES, tl.num_programs(0) * HEIGHT
    ahead = _labels(tl.load(target + row, row < rows, 0), row < rows, labelling, index, thread < 0)
    for first_row in range(block * HEIGHT, rows, step):
        row = first_row + (thread // LANES).to(tl.int64)
        label, live, begin, end, strays = ahead
        following = tl.load(target + row + step, row + step < rows, 0)
        inside, draw = row < rows, row * per_sample
        has_voter = forward & votes.any_voter(first_row, voter_stride, HEIGHT) if NORMALISED else False
        if PIXELS:
            offset = row + row // pixels * (classes - 1) * pixels
            z, out, stride = logits + offset, grad_logits + offset, pixels
        else:
            z, out, stride = logits + row * logits_stride, grad_logits + row * grad_logits_stride, 1
        span = Span(z + low, stride, tl.where(live, size, 0), size)
        full, full_column = live & (end - begin == classes), theta + begin + low if FULL_COLUMNS else None
        if STAGE == WHOLE_ROWS or STAGE == SUM_STRETCHES:  # noqa: SIM109
            sums = row_sums(span, full_column, full, LANES, DEPTH, VECTOR, EDGES, HELD)
            shift, total = sums.shift, sums.total
            linear = full & (sums.emitted > LINEAR_LIMIT)
        elif STAGE == JOIN_STRETCHES:
            sums = None
            shift, total, top, column_shift, column_total = _join(saved + stretches_at, first_row, LANES)
            linear = full & (column_total * tl.exp(column_shift) > LINEAR_LIMIT)
        else:
            shift, total = tl.load(z + SHIFT, inside, 0.0), tl.load(z + TOTAL, inside, 1.0)
            top = tl.load(z + TOP, inside, 0.0).to(tl.int32, bitcast=True)

        if STAGE == SUM_STRETCHES or STAGE == JOIN_STRETCHES:  # noqa: SIM109
            # Sources ascend, so this stretch's are no further from their places than the column has gaps.
            begin, end = tl.maximum(begin, end - (classes - low)), tl.minimum(end, begin + low + size)
        end = tl.where(live & ~linear if FULL_COLUMNS else live, end, begin)
        transition = theta + 0 * draw if NORMALISED else saved + log_s_at + draw * nnz
        column = Column(begin, low, low + size, z, stride, transition)
        held = _sources(column, end, index, 0, LANES, NORMALISED, STAGE)
        longest = widest_column
        if widest_column > 2 * LANES + 2:  # Otherwise idle steps cost less than finding the longest.
            longest = tl.max(end - begin)
        if STAGE != JOIN_STRETCHES:
            shifts, totals = maths.include(LOWEST, 0.0, (held.z - shift) + held.log_s)
            for at in range(LANES, longest, LANES):
                more = _sources(column, end, index, at, LANES, NORMALISED, STAGE)
                shifts, totals = maths.include(shifts, totals, (more.z - shift) + more.log_s)
            column_shift, column_total = maths.join_lanes(shifts, totals, LANES)
            if FULL_COLUMNS:
                column_shift = tl.where(linear, 0.0, column_shift)
                column_total = tl.where(linear, sums.emitted, column_total)

        ahead = _labels(following, row + step < rows, labelling, index, strays)

        if STAGE == SUM_STRETCHES:
            top = low + top_class(span, sums, LANES, VECTOR)
            fields = shift, total, top.to(tl.float32, bitcast=True), column_shift, column_total
            for i in tl.static_range(PER_STRETCH):
                tl.store(saved + stretches_at + (row * PER_STRETCH + i) * splits + split, fields[i], leads)
        else:
            mass = batch.masses(labelling, label, live)
            log_p, kept, grad_leak = maths.likelihood(total, column_shift, column_total, terms)
            if writes | is_given(tallies):
                scale = tl.where(live, tl.load(grad_output + row * grad_output_stride, live) * unit * mass, 0)
                softmax_scale = tl.where(live, scale * kept / total, 0.0)
                share_scale = scale * kept * maths.inverse_or_zero(column_total)
                if writes:
                    if STAGE == FROM_TABLE:
                        tl.store(out, tl.where(live, scale * kept, 0.0), inside & leads)
                    else:
                        factors = softmax_scale, tl.where(linear, share_scale * tl.exp(-column_shift), 0.0)
                        written = Span(out + low, stride, tl.where(inside, size, 0), size)
                        write_gradient(
                            span, written, sums, shift, factors, full_column, linear,
                            LANES, DEPTH, VECTOR, EDGES, HELD, CONGRUENT,
                        )  # fmt: skip
                # Other threads write the sources again, and a tile's tallies come after the last tile's.
                tl.debug_barrier()
                shared = tallies + block % copies * (nnz + TOTALS)
                own = tallies + tl.where(per_sample != 0, row, block % copies) * (nnz + TOTALS)
                scales, outputs = (
                    (shift, softmax_scale, column_shift, share_scale),
                    (writes, out, tallies, own),
                )
                _write_sources(held, scales, outputs, NORMALISED)
                for at in range(LANES, longest, LANES):
                    more = _sources(column, end, index, at, LANES, NORMALISED, STAGE)
                    _write_sources(more, scales, outputs, NORMALISED)
                if not NORMALISED:  # noqa: SIM102 (decided when compiling)
                    if is_given(tallies) & (split == 0):
                        batch.tally_totals(
                            own + nnz, shared + nnz, (-scale * grad_leak, scale), live & leads, per_sample
                        )

            if forward & (split == 0):
                row_loss = -log_p
                if not NORMALISED:
                    row_loss += batch.structure_cost(
                        saved + costs_at + draw * parts, parts, structure_weight, live, LANES
                    )
                row_loss = sign * maths.weighted(mass, row_loss)
                losses += row_loss
                if reduction == NONE:
                    tl.store(result + row, row_loss, inside & leads)
                if has_voter:
                    if STAGE == WHOLE_ROWS:
                        top = top_class(span, sums, LANES, VECTOR)
                    vote = Votes(label, top, 1.0 / total, 1.0 - kept, live.to(tl.float32))
                    votes.save(
                        saved, row, inside & leads, voter_stride, live & (tl.abs(log_p) < INFINITY), vote
                    )
    if STAGE != SUM_STRETCHES:
        batch.refuse(ahead[4])  # It has a barrier, so it stays out of the loop.
        if forward & (split == 0) & (reduction != NONE):
            batch.reduce(tl.sum(tl.where(leads, losses, 0.0)), denominator, header, saved + totals_at, result)


@triton.jit
def _labels(
    given: tl.tensor, inside: tl.tensor, labelling: Labelling, index: Cells, strays: tl.tensor
) -> tl.tuple:
    """The labels, which rows count, their columns' bounds, and whether any label so far was out of range."""
    label, live, stray = batch.live_labels(given, labelling, inside)
    bounds = index.column_start + label
    return label, live, tl.load(bounds), tl.load(bounds + 1), strays | stray


@triton.jit
def _sources(
    column: Column,
    end: tl.tensor,
    index: Cells,
    at: tl.tensor,
    LANES: tl.constexpr,
    NORMALISED: tl.constexpr,
    STAGE: tl.constexpr,
) -> Sources:
    """A source for each thread, from the place `at` of its row's column."""
    rank = at + tl.arange(0, end.shape[0]) % LANES
    place = column.begin + rank
    present = place < end
    if STAGE == FROM_TABLE:
        offset = SOURCES_AT + rank
    else:
        source = tl.load(index.source + place, present, 0)
        present &= (source >= column.low) & (source < column.high)
        offset = source * column.stride
    if NORMALISED:
        cell, log_s = place, log(tl.load(column.transition + place, present, 1.0))
    else:
        cell = tl.load(index.cell + place, present, 0)
        log_s = tl.load(column.transition + cell, present, 0.0)
    return Sources(present, offset, cell, read(column.z + offset, present, -INFINITY), log_s)


@triton.jit
def _write_sources(sources: Sources, scales: tl.tuple, outputs: tl.tuple, NORMALISED: tl.constexpr) -> None:
    shift, softmax_scale, column_shift, share_scale = scales
    writes, out, tallies, own = outputs
    shifted = sources.z - shift
    share = share_scale * tl.exp(shifted + sources.log_s - column_shift)
    if writes:
        write(out + sources.offset, softmax_scale * tl.exp(shifted) - share, sources.present)
    if not NORMALISED:  # noqa: SIM102 (decided when compiling)
        if is_given(tallies):
            add(own + sources.cell, -share, sources.present)


@triton.jit
def _join(stretches: tl.tensor, row: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """The sums over the block's one row, from those over its stretches."""
    split, splits = tl.arange(0, MOST_SPLITS)[None, :], tl.num_programs(1)
    own, present = stretches + row * PER_STRETCH * splits + split, split < splits
    shifts = tl.load(own + SHIFT * splits, present, LOWEST)
    shift, total = maths.join(shifts, tl.load(own + TOTAL * splits, present, 0.0))
    tops = tl.load(own + TOP * splits, present, 0.0).to(tl.int32, bitcast=True)
    top = tl.min(tl.where(present & (shifts == shift), tops, NO_CLASS))
    column_shifts = (shifts - shift) + tl.load(own + COLUMN_SHIFT * splits, present, LOWEST)
    column_shift, column_total = maths.join(
        tl.maximum(column_shifts, LOWEST), tl.load(own + COLUMN_TOTAL * splits, present, 0.0)
    )
    ones = tl.full((LANES,), 1, tl.int32)
    return (
        ones * tl.sum(shift),
        ones * tl.sum(total),
        ones * top,
        ones * tl.sum(column_shift),
        ones * tl.sum(column_total),
    )
