"""Tries tiles on the GPU, and writes the fastest into the table, the faster back end first."""

from functools import partial
from itertools import product

import torch

import masking_fast as mf
from benchmarks.card import record
from benchmarks.card.device import available_backends, compile_ahead, seconds, workers
from masking_fast.backends import GPU_NAMES, KERNELS
from masking_fast.backends.gpu import table
from masking_fast.backends.gpu.passes import Passes, architecture
from masking_fast.backends.gpu.table import Entry, Tile
from masking_fast.backends.jobs import MEAN, Elbo, LossOptions
from masking_fast.mask import MAX_CELLS

DTYPES = {2: torch.bfloat16, 4: torch.float32}
LOGITS, MOST_ROWS = 2**28, 2**23  # enough to outgrow any cache, and to hide the host's work
# The longest row of each entry, and the length that it is tuned on. The benchmarks use none of these.
LENGTHS = {16: 12, 32: 27, 64: 56, 128: 90, 256: 232, 512: 450, 1024: 904, 2048: 1800, 4096: 3600}
LENGTHS |= {8192: 6001, 16_384: 13_000, MAX_CELLS: 100_003}
DEPTHS = {"cuda": (1, 2, 4, 8, 16), "triton": (2, 4, 8)}
MOST_VECTORS = {"cuda": 2048, "triton": 4096}  # of a block
HANDICAPS = {"triton": 1.05, "cuda": 1.0}  # Triton's launches cost the host more
TIE = 1.012


def candidates(name, longest, itemsize):
    """The tiles that just hold such a row, or if none can, the largest."""
    vectors, most = longest * itemsize // 16, MOST_VECTORS[name]
    for threads, depth in product((128, 256, 512), DEPTHS[name]):
        lanes = min(max(vectors // depth, 1), threads)
        holds = (
            lanes * depth == vectors
            and (depth >= 4 or vectors <= 16)
            and (threads <= 256 or lanes == threads)
        )
        if threads * depth <= most and (holds or (vectors > lanes * depth >= most // 2)):
            yield Tile(lanes, threads // lanes, depth)


def make_job(rows, classes, itemsize, device):
    layout = mf.Mask.tridiagonal(classes).layout(device)
    logits = torch.empty(rows, classes, dtype=DTYPES[itemsize], device=device).normal_(std=2)
    target, columns = torch.randint(classes, (rows,), device=device), torch.rand(layout.nnz, device=device)
    options = LossOptions(layout, ignore_index=-100, reduction=MEAN, normalised=True, votes=True)
    return Elbo(logits, target, columns, columns.new_full((), 0.02), None, options)


def forward_of(name, tile, job):
    """The one pass of a back end that has this one tile."""
    only = Entry(table.ANY_GPU, job.logits.itemsize, MAX_CELLS, name, tile)
    passes = Passes(name, KERNELS[name].kernels, (only,)).elbo(job)
    return partial(passes.forward, job.logits, job.target, job.leak.new_tensor([1.0, 0.0]))


def _compile(item, device):
    itemsize, longest, tile = item
    forward_of("triton", tile, make_job(4096, LENGTHS[longest], itemsize, device))()


def warm(folder, device):
    items = [
        (size, n, tile) for size, n in product(DTYPES, LENGTHS) for tile in candidates("triton", n, size)
    ]
    compile_ahead(partial(_compile, device=device), items, workers(device, 8 * 2**30))


def pick(times):
    """Of the tiles that tie for fastest, the smallest block of the widest rows, which suits small batches."""
    tied = [tile for tile, time in times.items() if time <= TIE * min(times.values())]
    return min(tied, key=lambda tile: (tile.lanes * tile.height, tile.height, -tile.depth))


def best_entries(longest, job, folder, device, names):
    """One for each back end. Every tile must give the results of the first before its time counts."""
    classes, itemsize, expected, found = job.options.layout.classes, job.logits.itemsize, None, []
    for name in names:
        tiles = list(candidates(name, longest, itemsize))[: None if device.type == "cuda" else 2]
        steps = {tile: forward_of(name, tile, job) for tile in tiles}
        for step in steps.values():
            loss, _, grad_logits = step()
            results = loss, grad_logits[-1000:] * job.rows
            expected = expected or results
            torch.testing.assert_close(results, expected, rtol=2e-2, atol=1e-5)
        times = seconds(steps, device, replay=False, turns=2)
        for tile, time in times.items():
            record.append(
                folder, "tile", backend=name, bytes=itemsize, classes=classes, tile=str(tile), seconds=time
            )
        if times:
            best = pick(times)
            found.append(
                (HANDICAPS[name] * times[best], Entry(architecture(device), itemsize, longest, name, best))
            )
    return [entry for _, entry in sorted(found)]


def run(folder, device):
    """The package's table changes only after a sweep of both back ends on a GPU, if no test failed."""
    on_gpu, tuned, names = device.type == "cuda", [], available_backends()
    others = [entry for entry in table.read() if entry.gpu != architecture(device)]
    for itemsize, (longest, classes) in product(DTYPES, list(LENGTHS.items())[: None if on_gpu else 1]):
        rows = min(LOGITS // classes, MOST_ROWS) if on_gpu else 5
        tuned += best_entries(longest, make_job(rows, classes, itemsize, device), folder, device, names)
        table.write(others + tuned, folder / table.PATH.name)
    failed = any(
        stage["outcome"] == "FAILED" for stage in record.read(folder, "stage") if stage["name"] == "test"
    )
    if on_gpu and not failed and names == list(GPU_NAMES):
        table.write(others + tuned, table.PATH)
