"""Tries tiles on the card, and writes the fastest into the table, the faster back end first."""

from functools import partial
from itertools import product

import torch

from benchmarks.card import record
from benchmarks.card.device import compile_ahead, seconds, workers
from benchmarks.card.speed import available_backends
from benchmarks.cases import Case
from benchmarks.inputs import ALPHA, BETA, LEAK, Inputs
from masking_fast.backends import GPU_NAMES, KERNELS
from masking_fast.backends.gpu import table
from masking_fast.backends.gpu.passes import Passes, card_of
from masking_fast.backends.gpu.table import Entry, Tile
from masking_fast.backends.jobs import REDUCTIONS, Elbo
from masking_fast.mask import MAX_CELLS

DTYPES = {2: "bfloat16", 4: "float32"}
LOGITS, MOST_ROWS = 2**29, 2**23  # enough to outgrow any cache, and to hide the host's work
# The longest row of each entry, and the length that it is tuned on. The benchmarks use none of these.
LENGTHS = {16: 12, 128: 90, 256: 230, 512: 450, 1024: 900, 2048: 1800, 8192: 6001, 32_768: 24_000}
LENGTHS |= {MAX_CELLS: 100_003}
HANDICAPS = {"triton": 1.05, "cuda": 1.0}  # Triton's launches cost the host twice as much
TIE = 1.012
WANTED = True, False, True, False, False


def candidates(classes, itemsize):
    """Tiles that waste at most half their lanes on such a row, and take it in few steps if they can."""
    vectors = -(-classes * itemsize // 16)
    for threads, lanes, depth in product((128, 256, 512), (2**n for n in range(10)), (1, 2, 4)):
        fits = min(vectors // 8, 512) <= lanes * depth < 2 * vectors and (depth == 4 or vectors <= 64)
        if fits and (threads == lanes or lanes < threads <= 256):
            yield Tile(lanes, threads // lanes, depth)


def make_call(rows, classes, itemsize, device):
    inputs = Inputs.of(Case(rows, classes, DTYPES[itemsize]), device)
    tensors = inputs.logits.detach(), inputs.target, inputs.theta.detach(), torch.tensor(LEAK), None
    settings = ALPHA, BETA, 0.0, -100, 0.0, REDUCTIONS["mean"], 1.0, None
    return Elbo(*tensors, inputs.mask.layout(inputs.logits.device), None, *settings)


def steps_of(name, tile, call):
    """The forward and the backward pass of a back end that has this one tile."""
    only = Entry(table.ANY_CARD, call.logits.itemsize, MAX_CELLS, name, tile, tile)
    passes = Passes(name, KERNELS[name].kernels, (only,))
    loss, saved = passes.elbo_forward(call)
    return {
        "forward": partial(passes.elbo_forward, call),
        "backward": partial(passes.elbo_backward, call, saved, torch.ones_like(loss), WANTED),
    }


def _compile(job, device):
    itemsize, tile = job
    steps_of("triton", tile, make_call(4, 64, itemsize, device))["backward"]()


def warm(folder, device):
    jobs = {
        (size, tile)
        for size, length in product(DTYPES, LENGTHS.values())
        for tile in candidates(length, size)
    }
    compile_ahead(partial(_compile, device=device), jobs, workers(device, 8 * 2**30))


def pick(times):
    """Of the tiles that tie for fastest, the smallest block of the widest rows, which suits small batches."""
    tied = [tile for tile, time in times.items() if time <= TIE * min(times.values())]
    return min(tied, key=lambda tile: (tile.lanes * tile.height, tile.height, -tile.depth))


def best_entries(longest, call, folder, device):
    """One for each back end. Every tile must give the results of the first before its time counts."""
    classes, itemsize, expected, found = call.layout.classes, call.logits.itemsize, None, []
    tiles = list(candidates(classes, itemsize))[: None if device.type == "cuda" else 2]
    for name in available_backends():
        times = {}
        for tile in tiles:
            steps = steps_of(name, tile, call)
            results = steps["forward"]()[0], steps["backward"]()[0][-1000:] * len(call.logits)
            expected = expected or results
            torch.testing.assert_close(results, expected, rtol=2e-2, atol=1e-5)
            times[tile] = seconds(steps, device, replay=False, turns=1)
            record.append(
                folder, "tile", backend=name, bytes=itemsize, classes=classes, tile=str(tile), **times[tile]
            )
        best = {
            way: pick({tile: time[way] for tile, time in times.items()}) for way in ("forward", "backward")
        }
        entry = Entry(card_of(device), itemsize, longest, name, *best.values())
        found.append((HANDICAPS[name] * sum(times[tile][way] for way, tile in best.items()), entry))
    return [entry for _, entry in sorted(found)]


def run(folder, device):
    """The package's table changes only after a sweep of both back ends on a card, if no test failed."""
    on_card, tuned = device.type == "cuda", []
    others = [entry for entry in table.read() if entry.card != card_of(device)]
    for itemsize, (longest, classes) in product(DTYPES, list(LENGTHS.items())[: None if on_card else 1]):
        rows = min(LOGITS // classes, MOST_ROWS) if on_card else 5
        tuned += best_entries(longest, make_call(rows, classes, itemsize, device), folder, device)
        table.write(others + tuned, folder / table.PATH.name)
    failed = any(
        stage["outcome"] == "FAILED" for stage in record.read(folder, "stage") if stage["name"] == "test"
    )
    if on_card and not failed and available_backends() == list(GPU_NAMES):
        table.write(others + tuned, table.PATH)
