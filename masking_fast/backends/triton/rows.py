"""The two passes over rows of logits: their sums of exponentials, and a multiple of their softmax.

A row is a body of aligned 16-byte vectors, with a few logits before and after it, so that loads are wide
whatever the class count. The body's tile is [rows, lanes, vector]. Each lane keeps a sum of its own, and
has DEPTH loads in flight before it uses any.
"""

import triton
import triton.language as tl

from masking_fast.backends.triton.language import read, write
from masking_fast.backends.triton.maths import INFINITY, exp, join, no_sums


@triton.jit
def _cut(first: tl.tensor, size: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """For each row: the logits before its body, the vectors in it, and the places of those outside it."""
    head = tl.minimum((-first.to(tl.int64) & 15).to(tl.int32) // (16 // VECTOR), size)
    vectors = (size - head) // VECTOR
    place = tl.arange(0, 2 * VECTOR)[None, :]
    return head, vectors, tl.where(place < head[:, None], place, place + VECTOR * vectors[:, None])


@triton.jit
def _tile(
    body: tl.tensor, vectors: tl.tensor, at: tl.tensor, LANES: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    vector = (at + tl.arange(0, LANES))[None, :, None]
    pointers = body[:, None, None] + (vector * VECTOR + tl.arange(0, VECTOR)[None, None, :])
    return pointers, vector < vectors[:, None, None]


@triton.jit
def _read_step(
    body: tl.tensor,
    vectors: tl.tensor,
    at: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    tiles = ()  # Triton can add tuples, but not unpack them
    for i in tl.static_range(DEPTH):
        pointers, inside = _tile(body, vectors, at + i * LANES, LANES, VECTOR)
        tiles = tiles + (read(pointers, inside, -INFINITY),)  # type: ignore[assignment]  # noqa: RUF005
    return tiles


@triton.jit
def row_sums(
    first: tl.tensor, size: tl.tensor, longest: tl.tensor, LANES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tuple:
    """The shift and the total of exp(z), over the `size` logits from each of `first`."""
    VECTOR: tl.constexpr = 128 // first.dtype.element_ty.primitive_bitwidth
    head, vectors, edge = _cut(first, size, VECTOR)
    edges = read(first[:, None] + edge, edge < size[:, None], -INFINITY)
    body = tl.multiple_of(first + head, 16)
    shift, total = no_sums(first.shape[0], LANES)
    for at in range(0, longest // VECTOR, LANES * DEPTH):
        tiles = _read_step(body, vectors, at, LANES, DEPTH, VECTOR)
        top = tiles[0]
        for i in tl.static_range(1, DEPTH):
            top = tl.maximum(top, tiles[i])
        raised = tl.maximum(tl.max(top, 2), shift)
        terms = exp(tiles[0] - raised[:, :, None])
        for i in tl.static_range(1, DEPTH):
            terms += exp(tiles[i] - raised[:, :, None])
        total = total * exp(shift - raised) + tl.sum(terms, 2)
        shift = raised
    body_shift, body_total = join(shift, total)
    row_shift = tl.maximum(tl.max(edges, 1), body_shift)
    edge_total = tl.sum(exp(edges - row_shift[:, None]), 1)
    return row_shift, body_total * exp(body_shift - row_shift) + edge_total


@triton.jit
def write_softmax(
    first: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    longest: tl.tensor,
    live: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    CONGRUENT: tl.constexpr,
) -> None:
    """`scale * exp(z - shift)`. Only live rows are read. CONGRUENT: `out` is aligned as `first` is."""
    VECTOR: tl.constexpr = 128 // first.dtype.element_ty.primitive_bitwidth
    head, vectors, edge = _cut(first, size, VECTOR)
    is_edge = edge < size[:, None]
    edges = read(first[:, None] + edge, is_edge & live[:, None], -INFINITY)
    body, out_body = tl.multiple_of(first + head, 16), out + head
    if CONGRUENT:
        out_body = tl.multiple_of(out_body, 16)
    live_vectors = tl.where(live, vectors, 0)
    for at in range(0, longest // VECTOR, LANES * DEPTH):
        tiles = _read_step(body, live_vectors, at, LANES, DEPTH, VECTOR)
        for i in tl.static_range(DEPTH):
            pointers, inside = _tile(out_body, vectors, at + i * LANES, LANES, VECTOR)
            write(pointers, scale[:, None, None] * exp(tiles[i] - shift[:, None, None]), inside)
    write(out[:, None] + edge, scale[:, None] * exp(edges - shift[:, None]), is_edge)
