"""Times every contestant of a case, in turns, so that a slow spell of the machine falls on them all."""

import math
import statistics
import time
from timeit import timeit

import torch

from benchmarks import cases, contestants
from benchmarks.inputs import Inputs
from benchmarks.results import Row

TURNS, SECONDS_PER_TURN = 5, 0.06
SECONDS_PER_CONTESTANT = 1.5  # One whose turns would take longer has fewer.


def seconds(steps, timer):
    """A peer's time is its median turn. A loss module's is the mean of all, so that its refreshes count."""
    once = {name: timeit(step, timer=timer, number=1) for name, step in steps.items()}
    turns = {name: [] for name in steps}
    for turn in range(TURNS):
        for name, step in steps.items():
            if turn and (turn + 1) * once[name] > SECONDS_PER_CONTESTANT:
                continue
            rounds = math.ceil(SECONDS_PER_TURN / once[name])
            if (
                once[name] < SECONDS_PER_CONTESTANT / TURNS
            ):  # The one before has left the cache and heap its way.
                timeit(step, number=math.ceil(rounds / 4))
            turns[name].append(timeit(step, timer=timer, number=rounds) / rounds)
    learning = cases.MODULE, cases.MODULE_COMPILED
    return {
        name: (statistics.mean if name in learning else statistics.median)(times)
        for name, times in turns.items()
    }


def measure(case, cpu_time=False):
    """In CPU time a small case has one thread, as waking another would cost the peers more than the work."""
    torch.set_num_threads(
        1 if cpu_time and case.logits < cases.COMPILED_FROM and not case.width else cases.THREADS
    )
    inputs, timer = Inputs.of(case), time.process_time if cpu_time else time.perf_counter
    return Row(case, seconds(contestants.checked_steps(case, inputs), timer), **inputs.sizes())
