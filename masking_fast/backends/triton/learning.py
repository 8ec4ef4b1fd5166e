"""One step of the rule in backends/rule.py, in two stages, since each row leans on sums over all rows."""

import triton
import triton.language as tl

from masking_fast.backends import rule
from masking_fast.backends.gpu import plans
from masking_fast.backends.triton import maths
from masking_fast.backends.triton.language import index_of, kernel
from masking_fast.backends.triton.support import cells_of

FADE_OFFSET, FAINT, TINY = map(tl.constexpr, (rule.FADE_OFFSET, rule.FAINT, rule.TINY))
PSEUDO_COUNTS, TILT_PSEUDO_COUNTS = map(tl.constexpr, (rule.PSEUDO_COUNTS, rule.TILT_PSEUDO_COUNTS))
LEAK_PSEUDO_COUNTS = tl.constexpr(rule.LEAK_PSEUDO_COUNTS)
LEAST_LEAK, MOST_LEAK = map(tl.constexpr, (rule.LEAST_LEAK, rule.MOST_LEAK))
MOST_PARTS = tl.constexpr(plans.MOST_PARTS)


@kernel
def update(
    counts: tl.tensor,
    prior: tl.tensor,
    least_tilt: tl.tensor,
    prior_leak: tl.tensor,
    odds: tl.tensor,
    leak: tl.tensor,
    evidence: tl.tensor,
    packed: tl.tensor,
    scratch: tl.tensor,
    classes: tl.int32,
    nnz: tl.int32,
    COUNT: tl.constexpr,
    MIX: tl.constexpr,
    LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    row_start, _, diagonal_at, _, _, _ = index_of(packed, classes, nnz)
    part, parts, pooled = tl.program_id(0), tl.num_programs(0), scratch + classes
    if COUNT:
        keep = _fade(counts + nnz, evidence + nnz)
        votes = tl.zeros((HEIGHT, LANES), tl.float32)
        stayed, flipped = votes, votes
        for top in range(part * HEIGHT, classes, parts * HEIGHT):
            row = top + tl.arange(0, HEIGHT)[:, None]
            first, end, widest = cells_of(row_start, row, row < classes, LANES)
            diagonal = tl.load(diagonal_at + row, row < classes, 0)
            stay, in_row = tl.load(prior + diagonal), tl.zeros((HEIGHT, LANES), tl.float32)
            for at in range(0, widest, LANES):
                cell = first + at
                count = keep * tl.load(counts + cell, cell < end, 0.0) + tl.load(
                    evidence + cell, cell < end, 0.0
                )
                tl.store(counts + cell, count, cell < end)
                in_row += count
                stayed += tl.where(cell == diagonal, count * (1.0 - stay), 0.0)
                flipped += tl.where(cell == diagonal, 0.0, count * stay)
            tl.store(scratch + row, tl.sum(in_row, 1)[:, None], row < classes)
            votes += in_row
        tl.store(pooled + part, tl.sum(votes))
        tl.store(pooled + parts + part, tl.sum(stayed))
        tl.store(pooled + 2 * parts + part, tl.sum(flipped))
        tl.debug_barrier()

    if MIX:
        if part == 0:
            _update_totals(counts + nnz, evidence + nnz, prior_leak, leak)
        mean_votes = _total(pooled, parts) / classes
        pooled_tilt = _total(pooled + parts, parts) + TILT_PSEUDO_COUNTS
        pooled_tilt /= _total(pooled + 2 * parts, parts) + TILT_PSEUDO_COUNTS
        for top in range(part * HEIGHT, classes, parts * HEIGHT):
            row = top + tl.arange(0, HEIGHT)[:, None]
            first, end, widest = cells_of(row_start, row, row < classes, LANES)
            diagonal = tl.load(diagonal_at + row, row < classes, 0)
            stay, own_votes = tl.load(prior + diagonal), tl.load(counts + diagonal)
            known = own_votes / (own_votes + FAINT)
            tilt = (
                1.0 - known + known * tl.maximum(pooled_tilt, tl.load(least_tilt + row, row < classes, 1.0))
            )
            of_prior = PSEUDO_COUNTS / (1.0 - stay + tilt * stay)
            of_votes = known * tl.sqrt(mean_votes / (tl.load(scratch + row, row < classes, 1.0) + TINY))
            for at in range(0, widest, LANES):
                cell = first + at
                start = tl.load(prior + cell, cell < end, 0.0) * tl.where(cell == diagonal, tilt, 1.0)
                count = tl.load(counts + cell, cell < end, 0.0)
                tl.store(odds + cell, of_prior * start + of_votes * count, cell < end)


@triton.jit
def _fade(totals: tl.tensor, news: tl.tensor) -> tl.tensor:
    seen = tl.load(totals + 2) + FADE_OFFSET
    return maths.eighth_power(tl.div_rn(seen, seen + tl.load(news + 2)))


@triton.jit
def _total(partial: tl.tensor, parts: tl.tensor) -> tl.tensor:
    part = tl.arange(0, MOST_PARTS)
    return tl.sum(tl.load(partial + part, part < parts, 0.0))


@triton.jit
def _update_totals(totals: tl.tensor, news: tl.tensor, prior_leak: tl.tensor, leak: tl.tensor) -> None:
    keep = _fade(totals, news)
    votes = keep * tl.load(totals) + tl.load(news)
    weight = keep * tl.load(totals + 1) + tl.load(news + 1)
    samples = tl.load(totals + 2) + tl.load(news + 2)
    tl.debug_barrier()  # every thread reads a scalar, and one writes it
    tl.store(totals, votes)
    tl.store(totals + 1, weight)
    tl.store(totals + 2, samples)
    estimate = (votes + LEAK_PSEUDO_COUNTS * tl.load(prior_leak)) / (weight + LEAK_PSEUDO_COUNTS)
    tl.store(leak, tl.minimum(tl.maximum(estimate, LEAST_LEAK), MOST_LEAK))
