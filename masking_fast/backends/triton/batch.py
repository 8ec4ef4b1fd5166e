"""What every loss kernel does with a batch: its labels, the mean's denominator, the sum, and the guess."""

from typing import NamedTuple

import triton
import triton.language as tl

from masking_fast.backends import jobs
from masking_fast.backends.gpu import plans
from masking_fast.backends.triton.language import add, is_first_block, is_given, kernel, read, row_sum

NONE, MEAN, TOTALS = tl.constexpr(jobs.NONE), tl.constexpr(jobs.MEAN), tl.constexpr(plans.TOTALS)
DENOMINATOR, ASSUMED, LEAK = map(tl.constexpr, (2, 3, 4))  # in the header of `saved`, after a 64-bit counter
FEW_ROWS = tl.constexpr(2048)  # up to here each block adds up the denominator itself, which saves a launch
SUM_WIDTH = tl.constexpr(512)
COUNT_BITS, COUNTING = tl.constexpr(16), tl.constexpr(0x7FA5_C3E1_FF9B)


class Labelling(NamedTuple):
    weight: tl.tensor  # may be null
    ignores: tl.tensor
    ignore_index: tl.tensor
    classes: tl.tensor


@triton.jit
def live_labels(given: tl.tensor, labelling: Labelling, inside: tl.tensor) -> tl.tuple:
    """Each row's label, whether the row counts, and whether its label is out of range.

    A row of the last kind does not count. The label of a row that does not count is 0, a valid index.
    """
    counts = inside & (tl.where(given == labelling.ignore_index, labelling.ignores, 0) == 0)
    live = counts & (given >= 0) & (given < labelling.classes)
    return tl.where(live, given, 0).to(tl.int32), live, live != counts


@triton.jit
def masses(labelling: Labelling, label: tl.tensor, live: tl.tensor) -> tl.tensor:
    """What each row adds to the denominator of the mean."""
    mass = live.to(tl.float32)
    if is_given(labelling.weight):
        mass = tl.load(labelling.weight + label, live, 0.0)
    return mass


@triton.jit
def read_labels(target: tl.tensor, labelling: Labelling, row: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """`live_labels` for any target, with the rows' masses in third place."""
    label, live, mass, stray = tl.zeros(row.shape, tl.int32), inside, inside.to(tl.float32), row < 0
    if target is not None and target.dtype.element_ty == tl.int64:
        label, live, stray = live_labels(tl.load(target + row, inside, 0), labelling, inside)
        mass = masses(labelling, label, live)
    return label, live, mass, stray


@triton.jit
def refuse(stray: tl.tensor) -> None:
    tl.device_assert(~stray, "target is out of range")


@triton.jit
def targets(
    target: tl.tensor, offset: tl.tensor, label: tl.tensor, column: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """[rows, columns] of the target before smoothing. `offset` is that of each row of a soft one."""
    if target.dtype.element_ty == tl.int64:
        given = ((label[:, None] == column[None, :]) & valid).to(tl.float32)
    else:
        given = read(target + offset[:, None] + column[None, :], valid, 0.0)
    return given


@triton.jit
def class_weights(labelling: Labelling, column: tl.tensor) -> tl.tensor:
    inside = column[None, :] < labelling.classes
    weights = inside.to(tl.float32)
    if is_given(labelling.weight):
        weights = tl.load(labelling.weight + column[None, :], inside, 0.0)
    return weights


@triton.jit
def structure_cost(
    costs: tl.tensor,
    parts: tl.tensor,
    structure_weight: tl.tensor,
    live: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """`structure_weight * K` from the parts of each row's K. Each thread has an item, as in rows.py."""
    cost, lane = tl.zeros(live.shape, tl.float32), tl.arange(0, live.shape[0]) % LANES
    for at in range(0, tl.where(structure_weight != 0, parts, 0), LANES):
        cost += tl.load(costs + at + lane, live & (at + lane < parts), 0.0)
    return structure_weight * row_sum(cost, LANES)


@triton.jit
def _is_last(counter: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Whether all other blocks have been here. If so, volatile loads see what they stored before.

    The counter is fresh memory, since zeroing it would take a launch. The first block to find it without
    the 48-bit mark COUNTING starts it at that mark, and the last block erases the mark.
    """
    found = tl.load(counter, volatile=True)
    start = tl.where(found >> COUNT_BITS == COUNTING, found, COUNTING << COUNT_BITS)
    tl.atomic_cas(counter, found, start, sem="relaxed")
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") - (COUNTING << COUNT_BITS) == blocks - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def reduce(x: tl.tensor, divisor: tl.tensor, header: tl.tensor, totals: tl.tensor, out: tl.tensor) -> None:
    """Stores the sum of the blocks' `x`, over `divisor`. The last block adds them up, in a fixed order."""
    blocks = tl.num_programs(0)
    if blocks == 1:
        tl.store(out, x / divisor)
    else:
        tl.store(totals + tl.program_id(0), x)
        if _is_last(header.to(tl.pointer_type(tl.int64)), blocks):
            sums = tl.zeros((SUM_WIDTH,), tl.float32)
            for at in range(0, blocks, SUM_WIDTH):
                block = at + tl.arange(0, SUM_WIDTH)
                sums += tl.load(totals + block, block < blocks, 0.0, volatile=True)
            tl.store(out, tl.sum(sums) / divisor)


@triton.jit
def _mass(
    target: tl.tensor, labelling: Labelling, begin: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((WIDTH,), tl.float32)
    for at in range(begin, end, WIDTH):
        row = at + tl.arange(0, WIDTH)
        _label, _live, mass, _stray = read_labels(target, labelling, row, row < end)
        sums += mass
    return tl.sum(sums)


@kernel
def sum_masses(
    target: tl.tensor,
    saved: tl.tensor,
    weight: tl.tensor,
    rows: tl.int64,
    classes: tl.int32,
    ignores: tl.int32,
    ignore_index: tl.int64,
    header_at: tl.int64,
    totals_at: tl.int64,
) -> None:
    """The denominator of a mean of more than FEW_ROWS labels."""
    share, header = tl.cdiv(rows, tl.num_programs(0)), saved + header_at
    begin, labelling = tl.program_id(0) * share, Labelling(weight, ignores, ignore_index, classes)
    mass = _mass(target, labelling, begin, tl.minimum(begin + share, rows), FEW_ROWS)
    reduce(mass, 1.0, header, saved + totals_at, header + DENOMINATOR)


@triton.jit
def save_denominator(
    target: tl.tensor,
    labelling: Labelling,
    rows: tl.tensor,
    reduction: tl.tensor,
    header: tl.tensor,
    THREADS: tl.constexpr,
) -> tl.tensor:
    """In a forward pass: what the sum of the rows' losses is divided by."""
    denominator = tl.where(reduction == MEAN, rows.to(tl.float32), 1.0)
    if target is not None and target.dtype.element_ty == tl.int64:  # noqa: SIM102 (decided when compiling)
        if reduction == MEAN:
            if rows <= FEW_ROWS:
                denominator = _mass(target, labelling, 0, rows, 4 * THREADS)
            else:
                denominator = tl.load(header + DENOMINATOR)
    tl.store(header + DENOMINATOR, denominator, is_first_block())
    return denominator


# These two follow csrc/maths/guess.h. In a forward pass, `grad_output` points to the guess.


@triton.jit
def save_guess(guess: tl.tensor, header: tl.tensor) -> tl.tensor:
    """Whether a forward pass writes the gradient."""
    writes = is_given(guess)
    if writes:
        assumed = tl.where(tl.load(guess + 1) < 2, tl.load(guess), float("nan"))
        tl.store(header + ASSUMED, assumed, is_first_block())
        writes = assumed == assumed
    return writes


@triton.jit
def check_guess(
    guess: tl.tensor, header: tl.tensor, grad_output: tl.tensor, grad_logits: tl.tensor, updates: tl.tensor
) -> tl.tensor:
    """Whether a backward pass writes the gradient. Just one launch of the pass `updates` the guess."""
    writes = is_given(grad_logits)
    if is_given(guess):
        seen = tl.load(grad_output)
        writes = seen != tl.load(header + ASSUMED)
        if is_first_block() & updates:
            misses = tl.where(seen == tl.load(guess), 0.0, tl.minimum(tl.load(guess + 1) + 1, 2.0))
            tl.store(guess, seen)
            tl.store(guess + 1, misses)
    return writes


@triton.jit
def tally_totals(
    own: tl.tensor, shared: tl.tensor, totals: tl.tuple, live: tl.tensor, per_sample: tl.tensor
) -> None:
    """Adds the rows' parts of each total to their own copies of the tallies, or to one that they share."""
    for i in tl.static_range(len(totals)):
        if per_sample != 0:
            tl.store(own + i, totals[i], live)
        else:
            add(shared + i, tl.sum(tl.where(live, totals[i], 0.0)), None)
