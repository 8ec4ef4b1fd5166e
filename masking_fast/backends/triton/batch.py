"""What the hard and the dense kernels share: labels, and the way from rows' losses to the result."""

import triton
import triton.language as tl

from masking_fast.backends import rule
from masking_fast.backends.jobs import REDUCTIONS
from masking_fast.backends.triton.language import is_last
from masking_fast.backends.triton.maths import weighted

NONE, MEAN = tl.constexpr(REDUCTIONS["none"]), tl.constexpr(REDUCTIONS["mean"])
TOTALS = tl.constexpr(rule.TOTALS)
WIDE = tl.constexpr(1024)  # what a block takes at a time from a flat run of numbers


@triton.jit
def read_labels(
    labels: tl.tensor,
    weight: tl.tensor,
    ignored: tl.tuple,
    row: tl.tensor,
    inside: tl.tensor,
    classes: tl.tensor,
) -> tl.tuple:
    """Each row's label, whether the row counts, and what it adds to the denominator of the mean.

    The assert is compiled into forward passes only. A stray label counts as ignored, and is no index.
    """
    if labels is None:
        label, live, mass = tl.zeros(row.shape, tl.int32), inside, inside.to(tl.float32)
    else:
        ignores, ignore_index = ignored
        given = tl.load(labels + row, inside, 0)
        counts = inside & ((given != ignore_index) | (ignores == 0))
        live = counts & (given >= 0) & (given < classes)
        tl.device_assert(live == counts, "target is out of range")
        label = tl.where(live, given, 0).to(tl.int32)
        mass = live.to(tl.float32) if weight is None else tl.load(weight + label, live, 0.0)
    return label, live, mass


@triton.jit
def row_losses(
    log_p: tl.tensor,
    mass: tl.tensor,
    structure: tl.tuple,
    draw: tl.tensor,
    live: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """From each row's weighted log-likelihood, and the parts of its draw's K."""
    costs, parts, structure_weight = structure
    loss = -log_p
    if structure_weight != 0:
        cost = tl.zeros((draw.shape[0], LANES), tl.float32)
        for at in range(0, parts, LANES):
            part = at + tl.arange(0, LANES)[None, :]
            cost += tl.load(costs + draw[:, None] * parts + part, live[:, None] & (part < parts), 0.0)
        loss += weighted(mass, structure_weight * tl.sum(cost, 1))
    return tl.where(live, loss, 0.0)


@triton.jit
def reduce(
    loss: tl.tensor,
    mass: tl.tensor,
    reduction: tl.tensor,
    ticket: tl.tensor,
    totals: tl.tensor,
    result: tl.tensor,
    denominator: tl.tensor,
) -> None:
    """Each block leaves its totals, and the last adds them up, in an order that timing cannot change."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    if reduction == NONE:
        tl.store(denominator, 1.0, block == 0)
    else:
        tl.store(totals + block, tl.sum(loss))
        tl.store(totals + blocks + block, tl.sum(mass))
        if is_last(ticket, blocks):
            losses, masses = tl.zeros((WIDE,), tl.float32), tl.zeros((WIDE,), tl.float32)
            for at in range(0, blocks, WIDE):
                other = at + tl.arange(0, WIDE)
                losses += tl.load(totals + other, other < blocks, 0.0, volatile=True)
                masses += tl.load(totals + blocks + other, other < blocks, 0.0, volatile=True)
            divisor = tl.where(reduction == MEAN, tl.sum(masses), 1.0)
            tl.store(denominator, divisor)
            tl.store(result, tl.sum(losses) / divisor)


@triton.jit
def tally_totals(
    own: tl.tensor, shared: tl.tensor, totals: tl.tuple, live: tl.tensor, per_sample: tl.tensor
) -> None:
    """Adds the rows' parts of each total to their own copies of the tallies, or to one that they share."""
    for i in tl.static_range(len(totals)):
        if per_sample != 0:
            tl.store(own + i, totals[i], live)
        else:
            tl.atomic_add(shared + i, tl.sum(tl.where(live, totals[i], 0.0)), sem="relaxed")
