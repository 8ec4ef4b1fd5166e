"""The peak memory of one step, beyond the logits' gradient. For a head, all of it counts.

It is the growth of resident memory, which also sees what the kernels allocate outside PyTorch. Each step
runs in a fresh process, where no allocator holds freed memory that could hide it.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import cases, contestants, ours
from benchmarks.inputs import Inputs

CONTESTANTS = (cases.MODULE, cases.OURS, cases.CROSS_ENTROPY)
PROCESS = Path("/proc/self")


def is_measurable():
    return (PROCESS / "clear_refs").exists()


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (PROCESS / "status").read_text())[1])


def first_step(name, case):
    torch.set_num_threads(cases.THREADS)
    ours.AGE = 1  # Age changes no allocation.
    small = replace(case, batch=256, classes=20_000 if case.width else 500)
    contestants.build(name, small, Inputs.of(small))()  # Loads the code and starts the threads.
    inputs = Inputs.of(case)
    step = contestants.build(name, case, inputs)
    (PROCESS / "clear_refs").write_text("5")  # The peak starts again from what is resident now.
    before = peak_bytes()
    step()
    return max(0, peak_bytes() - before - (0 if case.width else case.logit_bytes)), inputs.sizes()


def measure(case):
    """The bytes of each contestant, and the case's sizes."""
    extra, context = {}, multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for name in CONTESTANTS[: 2 if case.width else 3]:
        with ProcessPoolExecutor(1, context) as pool:
            extra[name], sizes = pool.submit(first_step, name, case).result()
    return extra, sizes
