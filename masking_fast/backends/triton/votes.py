"""A forward pass saves some rows' `Votes`, and its backward pass adds them to the evidence."""

import triton
import triton.language as tl

from masking_fast.backends import jobs, rule
from masking_fast.backends.triton.language import add
from masking_fast.sparse.layout import Cells

VOTE_SIZE, SHARPNESS = tl.constexpr(jobs.VOTE_SIZE), tl.constexpr(rule.SHARPNESS)
HASH_FACTOR = tl.constexpr(rule.HASH_FACTOR)
LABEL, TOP, PROBABILITY, LEAKED, WEIGHT = map(tl.constexpr, range(jobs.VOTE_SIZE))


@triton.jit
def any_voter(first_row: tl.tensor, voter_stride: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """Whether one of HEIGHT rows votes. With a stride of 0, none does."""
    found = voter_stride == 1
    if voter_stride > 1:
        found = (first_row + HEIGHT - 1) % voter_stride < HEIGHT
    return found


@triton.jit
def save(
    saved: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    voter_stride: tl.tensor,
    counts: tl.tensor,
    fields: tl.tuple,
) -> None:
    """`fields` are those of `Votes`. A voter that `counts` for nothing gets zeros."""
    voter = row // voter_stride
    for i in tl.static_range(VOTE_SIZE):
        word = tl.where(counts, fields[i].to(tl.float32, bitcast=True), 0.0)
        tl.store(saved + voter * VOTE_SIZE + i, word, inside & (voter * voter_stride == row))


@triton.jit
def count(
    saved: tl.tensor,
    voters: tl.tensor,
    evidence: tl.tensor,
    index: Cells,
    classes: tl.tensor,
    nnz: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """As `rule.count`, with a thread for each vote. All blocks of the launch share the work."""
    block = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for first in range(block * THREADS, voters, tl.num_programs(0) * tl.num_programs(1) * THREADS):
        voter = first + tl.arange(0, THREADS)
        vote, present = saved + voter.to(tl.int64) * VOTE_SIZE, voter < voters
        label = tl.load(vote + LABEL, present, 0.0).to(tl.int32, bitcast=True)
        top = tl.load(vote + TOP, present, 0.0).to(tl.int32, bitcast=True)
        probability, leaked = tl.load(vote + PROBABILITY, present, 0.0), tl.load(vote + LEAKED, present, 0.0)
        weight = tl.load(vote + WEIGHT, present, 0.0)

        # A binary search for `top` among the label's sources, which ascend. A full column needs no step.
        begin, end = tl.load(index.column_start + label), tl.load(index.column_start + label + 1)
        low, high = tl.maximum(begin, end - (classes - top)), tl.minimum(end - 1, begin + top)
        while tl.max(high - low) > 0:
            middle = (low + high) >> 1
            above = (tl.load(index.source + middle) < top) & (low < high)
            low, high = tl.where(above, middle + 1, low), tl.where(above, high, middle)
        off_support = nnz + 2 * top + ((label * (2 * top + 1) * HASH_FACTOR) >> 31 & 1)
        cell = tl.where(tl.load(index.source + low) == top, tl.load(index.cell + low), off_support)

        strength, sureness = weight, weight * probability * probability
        for _ in tl.static_range(SHARPNESS):
            strength *= probability
        squares = evidence + nnz + 2 * classes
        add(evidence + cell, strength, weight != 0)
        add(squares + top, strength * strength, weight != 0)
        totals = squares + classes
        add(totals, tl.sum(sureness * leaked), None)
        add(totals + 1, tl.sum(sureness), None)
        add(totals + 2, tl.sum(weight), None)
