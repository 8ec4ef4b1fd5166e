"""The timings, as pytest-benchmark tests: one for each turn of each contestant on each case."""

import math
import timeit
from dataclasses import asdict
from functools import lru_cache

import torch

from benchmarks import cases, contestants
from benchmarks.inputs import Inputs

SECONDS_PER_TURN = 0.06


@lru_cache(maxsize=1)
def prepare(case):
    """Builds, compiles, checks and warms every contestant before any of them is timed."""
    torch.set_num_threads(cases.THREADS)
    inputs = Inputs.of(case)
    steps = contestants.checked_steps(case, inputs)
    rounds = {name: SECONDS_PER_TURN / timeit.timeit(step, number=1) for name, step in steps.items()}
    return steps, rounds, inputs.sizes()


def test_step(benchmark, case, contestant):
    steps, rounds, sizes = prepare(case)
    benchmark.group = case.name
    benchmark.extra_info.update(case=asdict(case), contestant=contestant, **sizes)

    def step():
        steps[contestant]()  # Freeing the gradients is part of the step.

    count = rounds[contestant]
    benchmark.pedantic(
        step, rounds=math.ceil(count), warmup_rounds=math.ceil(count / 4) if count > 0.5 else 0
    )
