"""A loss module's soft or smoothed targets: one kernel for the forward and the backward pass.

The leak is above 0, so nothing needs log space. With p the softmax and c the weights of a row's labels:

    A[j] = sum_y s[y, j] p[y],   P = (1 - leak) A + leak / C,   loss = -sum c ln P
    d loss / d z[y] = (1 - leak) p[y] (sum_j r[j] A[j] - sum_j s[y, j] r[j]),   r = c / P

There are three stages: the sums over each row, then r by label, then the gradient by class. They hand on
their results in the scratch. Where rows are split over blocks, each stage is a launch of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from masking_fast.backends.jobs import Votes
from masking_fast.backends.triton import batch, maths, votes
from masking_fast.backends.triton.batch import DENOMINATOR, NONE, Labelling
from masking_fast.backends.triton.language import index_of, is_given, kernel, log, read, write
from masking_fast.backends.triton.maths import INFINITY, LOWEST
from masking_fast.backends.triton.rows import NO_CLASS, Span, row_sums, top_class
from masking_fast.sparse.layout import Cells

BY_ROW, BY_LABEL, BY_CLASS = map(tl.constexpr, (1, 2, 4))  # the bits of `stages`
PARTIALS = tl.constexpr(9)  # floats for each stretch of a row
SHIFT, TOTAL, TOP, HEAVIEST, LABEL, POSITIVE, LOSS, EMITTED, LIKELIHOOD = map(tl.constexpr, range(9))


class Operand(NamedTuple):
    """What s multiplies: by label the rows' exp(z - shift), and by class their r."""

    first: tl.tensor  # [rows, 1] pointers
    live: tl.tensor
    shift: tl.tensor


@kernel
def loss(
    logits: tl.tensor,
    target: tl.tensor,
    saved: tl.tensor,
    scratch: tl.tensor,
    result: tl.tensor,
    grad_output: tl.tensor,
    grad_logits: tl.tensor,
    guess: tl.tensor,
    evidence: tl.tensor,
    theta: tl.tensor,
    leak: tl.tensor,
    weight: tl.tensor,
    packed: tl.tensor,
    logits_stride: tl.int64,
    target_stride: tl.int64,
    grad_output_stride: tl.int64,
    rows: tl.int64,
    classes: tl.int32,
    nnz: tl.int32,
    widest_row: tl.int32,
    widest_column: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    reduction: tl.int32,
    sign: tl.float32,
    voters: tl.int32,
    voter_stride: tl.int32,
    header_at: tl.int64,
    totals_at: tl.int64,
    stretch: tl.int32,
    stages: tl.int32,
    SPLITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Buffers may be null, as in `hard.loss`. SPLITS is a power of two, and at least the number of splits."""
    SOFT: tl.constexpr = target.dtype.element_ty != tl.int64
    header, index, forward = saved + header_at, index_of(packed, classes, nnz), is_given(result)
    labelling, finishes = Labelling(weight, ignores, ignore_index, classes), stages & BY_CLASS != 0
    if forward:
        writes = batch.save_guess(guess, header)
        denominator = batch.save_denominator(target, labelling, rows, reduction, header, HEIGHT * LANES)
    else:
        writes = batch.check_guess(guess, header, grad_output, grad_logits, finishes)
        denominator = tl.load(header + DENOMINATOR)
        if is_given(evidence) & finishes:
            votes.count(saved, voters, evidence, index, classes, nnz, HEIGHT * LANES)
    if not (forward | writes):
        return

    block, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    low, terms = split * stretch, maths.leak_terms(tl.load(leak), classes)
    high, long = tl.minimum(low + stretch, classes), 4 * (nnz // classes) + 8
    losses, all_partials = tl.zeros((HEIGHT,), tl.float32), scratch + rows * classes
    for first_row in range(block * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = first_row + tl.arange(0, HEIGHT).to(tl.int64)
        inside, z = row < rows, logits + row * logits_stride
        has_voter = forward & votes.any_voter(first_row, voter_stride, HEIGHT)
        label, live, _mass, stray = batch.read_labels(target, labelling, row, inside)
        # A block that has whole rows uses the same scratch for each tile, which then stays in the cache.
        to_slot = 0 if SPLITS > 1 else block * HEIGHT - first_row
        ratios, partials = (
            scratch + (row + to_slot) * classes,
            all_partials + (row + to_slot) * splits * PARTIALS,
        )
        own = partials + split * PARTIALS

        if stages & BY_ROW:
            thread = tl.arange(0, HEIGHT * LANES)
            own_row = first_row + (thread // LANES).to(tl.int64)
            span = Span(
                logits + own_row * logits_stride + low, 1, tl.where(own_row < rows, high - low, 0), high - low
            )
            sums = row_sums(span, None, own_row < rows, LANES, DEPTH, VECTOR, True, False)
            fields = all_partials + ((own_row + to_slot) * splits + split) * PARTIALS
            leads = (own_row < rows) & (thread % LANES == 0)
            tl.store(fields + SHIFT, sums.shift, leads)
            tl.store(fields + TOTAL, sums.total, leads)
            if has_voter:
                top = low + top_class(span, sums, LANES, VECTOR)
                tl.store(fields + TOP, top.to(tl.float32, bitcast=True), leads)
                if SOFT:
                    _save_heaviest(target + row * target_stride, inside, low, high, own, WIDTH)
            tl.debug_barrier()

        if stages & (BY_LABEL | BY_CLASS):
            shifts = _partials(partials, SHIFT, inside, LOWEST, SPLITS)
            shift, total = maths.join(shifts, _partials(partials, TOTAL, inside, 0.0, SPLITS))
            inverse, voted, share = 1.0 / total[:, None], label, live.to(tl.float32)
            if SOFT:  # noqa: SIM102 (decided when compiling)
                if has_voter:
                    heaviest = _partials(partials, HEAVIEST, inside, 0.0, SPLITS)
                    voted = _first_with_largest(heaviest, partials, LABEL, inside, SPLITS)
                    share = tl.max(heaviest, 1) / tl.sum(
                        _partials(partials, POSITIVE, inside, 0.0, SPLITS), 1
                    )

            if stages & BY_LABEL:
                exponentials = Operand(z[:, None], live[:, None], shift[:, None])
                log_sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
                emitted_sums, of_voted = log_sums, log_sums
                for first in range(low, high, WIDTH):
                    column = first + tl.arange(0, WIDTH)
                    valid = live[:, None] & (column < high)[None, :]
                    given = batch.targets(target, row * target_stride, label, column, valid)
                    smoothed = (1.0 - smoothing) * given + smoothing * terms.uniform
                    c = tl.where(valid, batch.class_weights(labelling, column) * smoothed, 0.0)
                    is_voted, wanted = valid & (column[None, :] == voted[:, None]), column < high
                    if SOFT:  # After mixup, few labels have any weight.
                        wanted = tl.max(((c != 0) | is_voted).to(tl.int32), 0) != 0
                    emitted = inverse * _product(
                        exponentials, theta, index, first, wanted, widest_column, long, True
                    )
                    likelihood = terms.keep * emitted + terms.floor
                    ratio = c / likelihood
                    tl.store(ratios[:, None] + column[None, :], ratio, valid)
                    of_voted = tl.where(is_voted, likelihood, of_voted)
                    log_sums += c * log(likelihood)
                    emitted_sums += ratio * emitted
                tl.store(own + LOSS, tl.sum(log_sums, 1), inside)
                tl.store(own + EMITTED, tl.sum(emitted_sums, 1), inside)
                if has_voter:
                    tl.store(own + LIKELIHOOD, tl.sum(of_voted, 1), inside)
                tl.debug_barrier()

            if finishes & writes:
                factor = tl.load(grad_output + row * grad_output_stride, live) * (sign / denominator)
                scale = (factor * terms.keep)[:, None] * inverse
                emitted_sum = tl.sum(_partials(partials, EMITTED, inside, 0.0, SPLITS), 1)[:, None]
                operand = Operand(ratios[:, None], live[:, None], shift[:, None])
                for first in range(low, high, WIDTH):
                    column = first + tl.arange(0, WIDTH)
                    within = column < high
                    logit = read(z[:, None] + column[None, :], live[:, None] & within[None, :], -INFINITY)
                    through = _product(operand, theta, index, first, within, widest_row, long, False)
                    gradient = scale * maths.exp(logit - shift[:, None]) * (emitted_sum - through)
                    out = grad_logits + row[:, None] * classes + column[None, :]
                    write(out, tl.where(live[:, None], gradient, 0.0), inside[:, None] & within[None, :])

            if finishes & forward & (split == 0):
                batch.refuse(stray)
                row_loss = -sign * tl.where(
                    live, tl.sum(_partials(partials, LOSS, inside, 0.0, SPLITS), 1), 0.0
                )
                losses += row_loss
                if reduction == NONE:
                    tl.store(result + row, row_loss, inside)
                if has_voter:
                    top = _first_with_largest(shifts, partials, TOP, inside, SPLITS)
                    leaked = terms.floor / tl.sum(_partials(partials, LIKELIHOOD, inside, 0.0, SPLITS), 1)
                    vote = Votes(voted, top, 1.0 / total, leaked, share)
                    votes.save(saved, row, inside, voter_stride, (share > 0) & (leaked > 0), vote)
            tl.debug_barrier()
    if finishes & forward & (split == 0) & (reduction != NONE):
        batch.reduce(tl.sum(losses), denominator, header, saved + totals_at, result)


@triton.jit
def _gather(first: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """[rows, lanes] pointers. The hint makes Triton spread its threads over the lanes, and not the rows.

    It cannot widen a load, since no alignment is known.
    """
    return tl.max_contiguous(first + offset[None, :], [1, 2])


@triton.jit
def _partials(
    partials: tl.tensor, FIELD: tl.constexpr, inside: tl.tensor, other: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    """[rows, SPLITS]: one field for each stretch."""
    split = tl.arange(0, SPLITS)[None, :]
    present = inside[:, None] & (split < tl.num_programs(1))
    return tl.load(partials[:, None] + split * PARTIALS + FIELD, present, other)


@triton.jit
def _first_with_largest(
    values: tl.tensor, partials: tl.tensor, FIELD: tl.constexpr, inside: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    """The class in FIELD, of the first stretch with the row's largest value."""
    found = _partials(partials, FIELD, inside, INFINITY, SPLITS).to(tl.int32, bitcast=True)
    return tl.min(tl.where(values == tl.max(values, 1)[:, None], found, NO_CLASS), 1)


@triton.jit
def _save_heaviest(
    target: tl.tensor, inside: tl.tensor, low: tl.tensor, high: tl.tensor, own: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Of a stretch of soft targets: the heaviest weight, its label, and the sum of the positive weights."""
    heaviest, positive = (
        tl.zeros((own.shape[0], WIDTH), tl.float32),
        tl.zeros((own.shape[0], WIDTH), tl.float32),
    )
    label = tl.full(heaviest.shape, NO_CLASS, tl.int32)
    for first in range(low, high, WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        given = read(target[:, None] + column, inside[:, None] & (column < high), 0.0)
        label, heaviest = tl.where(given > heaviest, column, label), tl.maximum(heaviest, given)
        positive += tl.where(given < 0, 0.0, given)
    largest = tl.max(heaviest, 1)
    first_label = tl.min(tl.where(heaviest == largest[:, None], label, NO_CLASS), 1)
    tl.store(own + HEAVIEST, largest, inside)
    tl.store(own + LABEL, first_label.to(tl.float32, bitcast=True), inside)
    tl.store(own + POSITIVE, tl.sum(positive, 1), inside)


@triton.jit
def _product(
    operand: Operand,
    theta: tl.tensor,
    index: Cells,
    first: tl.tensor,
    wanted: tl.tensor,
    widest: tl.tensor,
    long: tl.tensor,
    BY_LABELS: tl.constexpr,
) -> tl.tensor:
    """[rows, lanes]: the operand times each `wanted` column of s from `first`, or each such row of s.

    A lane loops over its own cells. If it has more than `long`, all lanes share them afterwards.
    """
    WIDTH: tl.constexpr = wanted.shape[0]
    starts, lane = (index.column_start if BY_LABELS else index.row_start) + first, tl.arange(0, WIDTH)
    begin, end = tl.load(starts + lane, wanted, 0), tl.load(starts + lane + 1, wanted, 0)
    pending = (end - begin > long).to(tl.int32)
    end, longest, shared = tl.where(pending != 0, begin, end), widest, 0
    if BY_LABELS | (widest > long):
        longest = tl.max(end - begin)
    if widest > long:
        shared = tl.sum(pending)
    sums = _lane_sums(operand, theta, index, begin, end, longest, 1, BY_LABELS)
    for _ in range(shared):
        pick = tl.argmax(pending, 0)
        low, high = tl.load(starts + pick), tl.load(starts + pick + 1)
        parts = _lane_sums(operand, theta, index, low + lane, high, high - low, WIDTH, BY_LABELS)
        sums = tl.where(lane[None, :] == pick, tl.sum(parts, 1)[:, None], sums)
        pending = tl.where(lane == pick, 0, pending)
    return sums


@triton.jit
def _lane_sums(
    operand: Operand,
    theta: tl.tensor,
    index: Cells,
    begin: tl.tensor,
    end: tl.tensor,
    longest: tl.tensor,
    STEP: tl.constexpr,
    BY_LABELS: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((operand.first.shape[0], begin.shape[0]), tl.float32)
    for at in range(0, longest, STEP):
        here, present = begin + at, begin + at < end
        wanted = operand.live & present[None, :]
        if BY_LABELS:
            source, s = tl.load(index.source + here, present, 0), tl.load(theta + here, present, 0.0)
            x = maths.exp(read(_gather(operand.first, source), wanted, -INFINITY) - operand.shift)
        else:
            label, place = tl.load(index.label_of + here, present, 0), tl.load(index.place + here, present, 0)
            s, x = tl.load(theta + place, present, 0.0), tl.load(_gather(operand.first, label), wanted, 0.0)
        sums += s[None, :] * x
    return sums
