"""The two sweeps over rows of logits: one for their sums of exponentials, and one that writes the gradient.

Every tensor has an item for each thread along its first axis, and LANES threads in turn share a row. Triton
then has just one layout to choose; given an axis for the rows, it moves data between several.

In a tile each thread loads one aligned vector. A part of a row is DEPTH tiles, all loaded before any is
used. If rows have EDGES, their first and last few logits lie outside the aligned vectors, and belong to
part 0. Each thread keeps sums of its own until the row ends.

The first sweep takes the parts from last to first, and leaves part 0 in registers. The second goes from
first to last, so it reads next what the cache got last. A row that is HELD has just the one part.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from masking_fast.backends.triton.language import narrow, read, row_max, row_sum
from masking_fast.backends.triton.maths import INFINITY, LOWEST, exp

NO_CLASS = tl.constexpr(2**30)
LAST_USE = tl.constexpr("evict_first")  # leaves the cache to the parts that are still to be read again


class Span(NamedTuple):
    """Some rows, or the same stretch of each."""

    first: tl.tensor  # pointers
    stride: tl.tensor  # between classes; above 1 only where VECTOR is 1
    size: tl.tensor  # `longest`, or 0 for a row that is not read
    longest: tl.tensor


class Sums(NamedTuple):
    shift: tl.tensor  # the largest logit
    total: tl.tensor  # of exp(z - shift)
    emitted: tl.tensor  # of s exp(z - shift), where the row has a `column`
    lane_shift: tl.tensor  # the thread's largest logit
    lane_top: tl.tensor  # the start of the lane's first vector that holds its largest logit
    terms: tl.tuple  # exp(z - lane_shift), for each tile of part 0


@triton.jit
def _tiles(
    span: Span,
    part: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    IS_FIRST: tl.constexpr,
) -> tl.tuple:
    """For each tile: each vector's first class, each logit's class, and which vectors are in the row."""
    lane, size, head = tl.arange(0, span.size.shape[0])[:, None] % LANES, span.size[:, None], 0
    if EDGES:
        head = tl.minimum((-span.first.to(tl.int64) & 15).to(tl.int32)[:, None] // (16 // VECTOR), size)
    tiles = ()  # Triton can add tuples, but not unpack them
    for i in tl.static_range(DEPTH):
        start = head + ((part * DEPTH + i) * LANES + lane) * VECTOR
        place = start + tl.arange(0, VECTOR)[None, :]
        tiles += ((start, place, start <= size - VECTOR),)  # type: ignore[assignment]
    if EDGES and IS_FIRST:
        for i in tl.static_range((2 * VECTOR + LANES - 1) // LANES):
            edge = i * LANES + lane
            place = tl.where(edge < head, edge, edge + (size - head) // VECTOR * VECTOR)
            tiles += ((place, place, place < size),)  # type: ignore[assignment]
    return tiles


@triton.jit
def _pointers(first: tl.tensor, stride: tl.tensor, place: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointers = first[:, None] + place * stride
    if ALIGNED and place.shape[1] > 1:
        BYTES: tl.constexpr = place.shape[1] * first.dtype.element_ty.primitive_bitwidth // 8
        pointers = tl.multiple_of(pointers, [1, BYTES])
    return pointers


@triton.jit
def _logits(span: Span, tiles: tl.tuple, EVICTION: tl.constexpr) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(tiles)):
        _start, place, inside = tiles[i]
        pointers = _pointers(span.first, span.stride, place, True)
        z = tl.load(pointers, inside, -INFINITY, eviction_policy=EVICTION)
        found += (z.to(tl.float32),)  # type: ignore[assignment]
    return found


@triton.jit
def _terms(logits: tl.tuple, shift: tl.tensor) -> tl.tuple:
    terms = ()
    for i in tl.static_range(len(logits)):
        terms += (exp(logits[i] - shift[:, None]),)  # type: ignore[assignment]
    return terms


@triton.jit
def _column(column: tl.tensor, has_column: tl.tensor, place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(column[:, None] + place, inside & has_column[:, None], 0.0)


@triton.jit
def _include(
    lanes: tl.tuple,
    span: Span,
    tiles: tl.tuple,
    column: tl.tensor,
    has_column: tl.tensor,
    EVICTION: tl.constexpr,
) -> tl.tuple:
    """Each lane's sums with one more part, and that part's terms."""
    before, total, emitted, top = lanes
    logits, shift = _logits(span, tiles, EVICTION), before
    for i in tl.static_range(len(tiles)):
        start, _place, _inside = tiles[i]
        largest, first = tl.max(logits[i], 1), tl.max(start, 1)
        top = tl.where((largest > shift) | ((largest == shift) & (first < top)), first, top)
        shift = tl.maximum(shift, largest)
    terms, scale = _terms(logits, shift), exp(before - shift)
    total, emitted = total * scale, emitted * scale
    for i in tl.static_range(len(tiles)):
        total += tl.sum(terms[i], 1)
        if column is not None:
            _start, place, inside = tiles[i]
            emitted += tl.sum(terms[i] * _column(column, has_column, place, inside), 1)
    return (shift, total, emitted, top), terms


@triton.jit
def row_sums(
    span: Span,
    column: tl.tensor,
    has_column: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    HELD: tl.constexpr,
) -> Sums:
    """`column` is None, or for each row that `has_column` points to an s for every class."""
    shift, total = tl.full(span.size.shape, LOWEST, tl.float32), tl.zeros(span.size.shape, tl.float32)
    lanes = shift, total, total, tl.full(shift.shape, NO_CLASS, tl.int32)
    if not HELD:
        for part in range((span.longest - 1) // (LANES * DEPTH * VECTOR), 0, -1):
            later = _tiles(span, part, LANES, DEPTH, VECTOR, EDGES, False)
            lanes = _include(lanes, span, later, column, has_column, "")[0]
    tiles = _tiles(span, 0, LANES, DEPTH, VECTOR, EDGES, True)
    lanes, terms = _include(lanes, span, tiles, column, has_column, "" if HELD else LAST_USE)
    lane_shift, total, emitted, lane_top = lanes
    shift = row_max(lane_shift, LANES)
    scale = exp(lane_shift - shift)
    if column is not None:
        emitted = row_sum(emitted * scale, LANES)
    return Sums(shift, row_sum(total * scale, LANES), emitted, lane_shift, lane_top, terms)


@triton.jit
def top_class(span: Span, sums: Sums, LANES: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """The first class with the row's largest logit. A thread that saw it reads that one vector again."""
    saw = sums.lane_shift == sums.shift
    top = tl.where(saw, sums.lane_top, NO_CLASS)
    if VECTOR > 1:
        for i in tl.static_range(VECTOR - 1, -1, -1):
            place = sums.lane_top + i
            z = read(span.first + place, saw & (place < span.size), -INFINITY)
            top = tl.where(z == sums.shift, place, top)
    return -row_max(-top, LANES)


@triton.jit
def _write(
    out: Span,
    tiles: tl.tuple,
    terms: tl.tuple,
    factors: tl.tuple,
    column: tl.tensor,
    has_column: tl.tensor,
    ALIGNED: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    softmax_scale, column_scale = factors
    for i in tl.static_range(len(tiles)):
        _start, place, inside = tiles[i]
        factor = softmax_scale
        if column is not None:
            factor = softmax_scale - column_scale * _column(column, has_column, place, inside)
        gradient = narrow(factor * terms[i], out.first.dtype.element_ty)
        pointers = _pointers(out.first, out.stride, place, ALIGNED)
        tl.store(pointers, gradient, inside, eviction_policy=EVICTION)


@triton.jit
def write_gradient(
    span: Span,
    out: Span,
    sums: Sums,
    shift: tl.tensor,
    factors: tl.tuple,
    column: tl.tensor,
    has_column: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    HELD: tl.constexpr,
    CONGRUENT: tl.constexpr,
) -> None:
    """`exp(z - shift) * (softmax_scale - column_scale * s)`. A row that is not read has terms of 0.

    `sums` is None if another launch took them. CONGRUENT says that `out` is aligned as the logits are.
    """
    softmax_scale, column_scale = factors
    written = Span(span.first, span.stride, out.size, out.longest)
    if sums is None:
        lane_shift = shift
        terms = _terms(
            _logits(span, _tiles(span, 0, LANES, DEPTH, VECTOR, EDGES, True), LAST_USE), lane_shift
        )
    else:
        lane_shift, terms = sums.lane_shift, sums.terms
    scale = exp(lane_shift - shift)
    by_lane = (softmax_scale * scale)[:, None], (column_scale * scale)[:, None]
    tiles = _tiles(written, 0, LANES, DEPTH, VECTOR, EDGES, True)
    _write(out, tiles, terms, by_lane, column, has_column, CONGRUENT, "" if HELD else LAST_USE)
    if not HELD:
        for part in range(1, tl.cdiv(span.longest, LANES * DEPTH * VECTOR)):
            logits = _logits(span, _tiles(span, part, LANES, DEPTH, VECTOR, EDGES, False), LAST_USE)
            later = _tiles(written, part, LANES, DEPTH, VECTOR, EDGES, False)
            _write(out, later, _terms(logits, lane_shift), by_lane, column, has_column, CONGRUENT, LAST_USE)
