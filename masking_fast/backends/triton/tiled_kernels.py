"""A narrow head's matrix products, a tile at a time in registers, so that no logit reaches memory.

The gradient in the logits is a multiple of the softmax, except at the label's sources. So the forward pass
needs only each row's sum of exponentials, its softmax-weighted mean of the head's rows, and its sources'
logits. For the weight's gradient, the backward pass computes the softmax again, tile by tile, and then
corrects the sources.

A `table` has a row for each sample: its largest logit, its sum of exponentials, its top class, and then its
sources' logits, padded to the widest column. `grad_table` has the softmax's multiple first, and the sources'
gradients in the same places.

That is four products for every reduction, in O(B·(D + k) + C·D) memory for labels of k sources. The logits
are never rounded to 16 bits. A source's logit is summed twice, in two orders, so a row's loss and gradient
are good to about 1e-7 of its largest logit.
"""

import triton
import triton.language as tl

from masking_fast.backends.triton.batch import Labelling, live_labels
from masking_fast.backends.triton.hard import SHIFT, SOURCES_AT, TOP, TOTAL
from masking_fast.backends.triton.language import dot, index_of, narrow, read, write
from masking_fast.backends.triton.maths import INFINITY, LOG2_E, LOWEST
from masking_fast.backends.triton.votes import any_voter

PER_PART = tl.constexpr(3)  # floats for each stretch of a row
FEW = tl.constexpr(8)  # sources, or stretches of a row, at a time
SOME = tl.constexpr(16)  # classes at a time, in the search for a row's top class
LARGEST = tl.constexpr(
    2.0**14
)  # the largest gradient is scaled to this, so that float16 loses few small ones


@triton.jit
def _places(row: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Of these rows of a matrix, padded to a width that a product takes."""
    place = tl.arange(0, max(triton.next_power_of_2(WIDTH), 16))[None, :]
    return row.to(tl.int64)[:, None] * WIDTH + place, present[:, None] & (place < WIDTH)


@triton.jit
def _rows(matrix: tl.tensor, row: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    places, inside = _places(row, present, WIDTH)
    return tl.load(matrix + places, inside, 0.0)


@triton.jit
def _bias(bias: tl.tensor, column: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.where(present, 0.0, -INFINITY) if bias is None else read(bias + column, present, -INFINITY)


@triton.jit
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A few of one row's logits, with no tensor cores."""
    return tl.sum(_rows(weight, column, present, WIDTH).to(tl.float32) * x, 1) + _bias(bias, column, present)


@triton.jit(do_not_specialize=["rows", "classes", "stretch"])
def sums(
    features: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    part_means: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    stretch: tl.int32,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For HELD rows and a stretch of classes: the top logit to base 2, a sum, and a sum of the head's rows.

    It also notes the step that holds the top: finding the class itself here would slow every step.
    The shift is the top rounded up. Being whole, it does not change how a term is rounded to 16 bits.
    """
    row, split = tl.program_id(0) * HELD + tl.arange(0, HELD), tl.program_id(1)
    x = _rows(features, row, row < rows, WIDTH)
    top, total = tl.full((HELD,), LOWEST, tl.float32), tl.zeros((HELD,), tl.float32)
    mean, top_step = tl.zeros(x.shape, tl.float32), tl.zeros((HELD,), tl.int32)
    for first in range(split * stretch, tl.minimum((split + 1) * stretch, classes), STEP):
        column = first + tl.arange(0, STEP)
        w = _rows(weight, column, column < classes, WIDTH)
        z = dot(x, tl.trans(w), None) * LOG2_E + (_bias(bias, column, column < classes) * LOG2_E)[None, :]
        largest = tl.max(z, 1)
        shift, top, top_step = (
            tl.ceil(top),
            tl.maximum(top, largest),
            tl.where(largest > top, first, top_step),
        )
        raised = tl.ceil(top)
        terms, scale = tl.exp2(z - raised[:, None]), tl.exp2(shift - raised)
        total = total * scale + tl.sum(terms, 1)
        if part_means is not None:
            mean = dot(narrow(terms, w.dtype), w, mean * scale[:, None])
    part = row.to(tl.int64) * tl.num_programs(1) + split
    tl.store(parts + PER_PART * part, top, row < rows)
    tl.store(parts + PER_PART * part + 1, total, row < rows)
    tl.store(parts + PER_PART * part + 2, top_step.to(tl.float32, bitcast=True), row < rows)
    if part_means is not None:
        places, inside = _places(part, row < rows, WIDTH)
        tl.store(part_means + places, mean, inside)


@triton.jit
def _sources(
    labels: tl.tensor, ignored: tl.tuple, packed: tl.tensor, classes: tl.tensor, nnz: tl.tensor
) -> tl.tuple:
    """Of this block's row: where they are listed, and how many there are."""
    index, row = index_of(packed, classes, nnz), tl.program_id(0) + tl.arange(0, 1)
    label, live, _ = live_labels(
        tl.load(labels + row), Labelling(labels, ignored[0], ignored[1], classes), row >= 0
    )
    begin, end = tl.load(index.column_start + label), tl.load(index.column_start + label + 1)
    return index.source + tl.sum(begin), tl.sum(tl.where(live, end - begin, 0))


@triton.jit(
    do_not_specialize=["splits", "voter_stride", "pitch", "classes", "nnz", "ignores", "ignore_index"]
)
def tabulate(
    features: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    part_means: tl.tensor,
    table: tl.tensor,
    means: tl.tensor,
    splits: tl.int32,
    voter_stride: tl.int32,
    labels: tl.tensor,
    packed: tl.tensor,
    pitch: tl.int32,
    classes: tl.int32,
    nnz: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Joins one row's stretches, and computes its sources' logits and, if it votes, its top class."""
    row = tl.program_id(0).to(tl.int64)
    own, inside = _places(row + tl.arange(0, 1), tl.full((1,), True, tl.int1), WIDTH)
    x = read(features + own, inside, 0.0)
    top, total, mean = tl.full((), LOWEST, tl.float32), 0.0, tl.zeros(x.shape, tl.float32)
    top_part = row * splits
    for first in range(0, splits, FEW):
        present, part = first + tl.arange(0, FEW) < splits, row * splits + first + tl.arange(0, FEW)
        tops = tl.load(parts + PER_PART * part, present, LOWEST)
        top_part = tl.where(tl.max(tops) > top, row * splits + first + tl.argmax(tops, 0), top_part)
        shift, top = tl.ceil(top), tl.maximum(top, tl.max(tops))
        scales, scale = tl.exp2(tl.ceil(tops) - tl.ceil(top)), tl.exp2(shift - tl.ceil(top))
        total = total * scale + tl.sum(scales * tl.load(parts + PER_PART * part + 1, present, 0.0))
        if means is not None:
            mean = (
                mean * scale + tl.sum(scales[:, None] * _rows(part_means, part, present, WIDTH), 0)[None, :]
            )
    table += row * pitch
    tl.store(table + SHIFT, top / LOG2_E)
    tl.store(table + TOTAL, total * tl.exp2(tl.ceil(top) - top))
    if means is not None:
        tl.store(means + own, mean / total, inside)
    top_class = tl.full((), 0, tl.int32)
    if any_voter(row, voter_stride, 1):
        step = tl.load(parts + PER_PART * top_part + 2).to(tl.int32, bitcast=True) + tl.arange(0, SOME)
        best, best_class = tl.full((SOME,), -INFINITY, tl.float32), step
        for at in range(0, STEP, SOME):
            logits = _logits(x, weight, bias, step + at, step + at < classes, WIDTH)
            best, best_class = tl.maximum(best, logits), tl.where(logits > best, step + at, best_class)
        top_class = tl.min(tl.where(best == tl.max(best), best_class, classes - 1))
    tl.store(table + TOP, top_class.to(tl.float32, bitcast=True))

    listed, count = _sources(labels, (ignores, ignore_index), packed, classes, nnz)
    for first in range(0, pitch - SOURCES_AT, FEW):
        place = first + tl.arange(0, FEW)
        source = tl.load(listed + place, place < count, 0)
        z = _logits(x, weight, bias, source, place < count, WIDTH)
        z = tl.minimum(z, top / LOG2_E)  # `sums` rounded it differently
        tl.store(table + SOURCES_AT + place, z, place < pitch - SOURCES_AT)


@triton.jit(do_not_specialize=["pitch", "classes", "nnz", "ignores", "ignore_index"])
def features_gradient(
    features: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    grad_table: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
    live_features: tl.tensor,
    factors: tl.tensor,
    keys: tl.tensor,
    labels: tl.tensor,
    packed: tl.tensor,
    pitch: tl.int32,
    classes: tl.int32,
    nnz: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    WIDTH: tl.constexpr,
) -> None:
    """For one row. It also prepares `weight_gradient`'s inputs: the multiple and the log-sum to base 2, the
    sources as keys to sort, and the features, with zeros for an ignored row's, which may be NaN.
    """
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    table, grad_table = table + row * pitch, grad_table + row * pitch
    listed, count = _sources(labels, (ignores, ignore_index), packed, classes, nnz)
    multiple, top, total = tl.load(grad_table), tl.load(table + SHIFT) * LOG2_E, tl.load(table + TOTAL)
    shift, log_sum = tl.ceil(top), top + tl.log2(total)
    total *= tl.exp2(top - shift)
    tl.store(factors + row, multiple)
    tl.store(factors + rows + row, tl.where(count > 0, log_sum, INFINITY))
    own, inside = _places(row + tl.arange(0, 1), tl.full((1,), True, tl.int1), WIDTH)
    live = inside & (count + tl.zeros(own.shape, tl.int32) > 0)
    tl.store(live_features + own, tl.load(features + own, live, 0.0), inside)
    if out is not None:
        gradient = multiple * tl.load(means + own, live, 0.0)
    for first in range(0, pitch - SOURCES_AT, FEW):
        place = first + tl.arange(0, FEW)
        present = place < count
        source = tl.load(listed + place, present, classes)
        tl.store(keys + row * (pitch - SOURCES_AT) + place, source, place < pitch - SOURCES_AT)
        if out is not None:
            term = tl.exp2(tl.load(table + SOURCES_AT + place, present, 0.0) * LOG2_E - shift)
            softmax = narrow(term, weight.dtype.element_ty).to(tl.float32) / total  # as the mean has it
            rest = tl.where(
                present, tl.load(grad_table + SOURCES_AT + place, present, 0.0) - multiple * softmax, 0.0
            )
            gradient += tl.sum(rest[:, None] * _rows(weight, source, present, WIDTH).to(tl.float32), 0)[
                None, :
            ]
    if out is not None:
        write(out + own, gradient, inside)


@triton.jit(do_not_specialize=["rows", "classes", "pitch", "stretch"])
def weight_gradient(
    features: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    grad_table: tl.tensor,
    factors: tl.tensor,
    largest: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    weight_out: tl.tensor,
    bias_out: tl.tensor,
    rows: tl.int32,
    classes: tl.int32,
    pitch: tl.int32,
    stretch: tl.int32,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For HELD classes and a stretch of rows. `starts` says which of the sorted keys are these classes."""
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    column = tile * HELD + tl.arange(0, HELD)
    w = _rows(weight, column, column < classes, WIDTH)
    offset = _bias(bias, column, column < classes) * LOG2_E
    unit = tl.maximum(tl.load(largest) / LARGEST, 2.0**-120)
    boost = 1.0 / unit
    in_weight, in_bias = tl.zeros(w.shape, tl.float32), tl.zeros((HELD,), tl.float32)
    for first in range(split * stretch, tl.minimum((split + 1) * stretch, rows), STEP):
        row = first + tl.arange(0, STEP)
        x = _rows(features, row, row < rows, WIDTH)
        multiple = tl.load(factors + row, row < rows, 0.0) * boost
        log_sum = tl.load(factors + rows + row, row < rows, INFINITY)
        z = dot(w, tl.trans(x), None) * LOG2_E + offset[:, None]
        grad_logits = multiple[None, :] * tl.exp2(z - log_sum[None, :])
        if weight_out is not None:
            in_weight = dot(narrow(grad_logits, x.dtype), x, in_weight)
        if bias_out is not None:
            in_bias += tl.sum(grad_logits, 1)

    # Subtract each source's softmax term exactly as it was rounded above: its gradient may be far smaller.
    end = tl.load(starts + tile + 1)
    for at in tl.range(tl.load(starts + tile) + split * STEP, end, splits * STEP, num_stages=1):
        pair = at + tl.arange(0, STEP)
        present = pair < end
        origin = tl.load(order + pair, present, 0)
        owner = origin // (pitch - SOURCES_AT)
        place = origin + (owner + 1) * SOURCES_AT
        exponent = tl.load(table + place, present, 0.0) * LOG2_E - tl.load(
            factors + rows + owner, present, 0.0
        )
        given = (tl.load(factors + owner, present, 0.0) * boost) * tl.exp2(exponent)
        due = tl.load(grad_table + place, present, 0.0) * boost
        hit = column[:, None] == tl.load(keys + pair, present, -1)[None, :]
        if weight_out is not None:
            theirs = _rows(features, owner, present, WIDTH)
            in_weight = dot(narrow(tl.where(hit, -given[None, :], 0.0), w.dtype), theirs, in_weight)
            in_weight = dot(narrow(tl.where(hit, due[None, :], 0.0), w.dtype), theirs, in_weight)
        if bias_out is not None:
            in_bias += tl.sum(tl.where(hit, (due - given)[None, :], 0.0), 1)

    own = split.to(tl.int64) * classes + column
    if weight_out is not None:
        places, inside = _places(own, column < classes, WIDTH)
        write(weight_out + places, in_weight * unit, inside)
    if bias_out is not None:
        write(bias_out + own, in_bias * unit, column < classes)
