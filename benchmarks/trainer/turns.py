"""Contestants take turns, so that a slow spell of the machine falls on them all."""

import time
from statistics import median


def median_seconds(contestants, turns, warm_up=1):
    """Of one call of each contestant. The order reverses at every turn."""
    times = {name: [] for name in contestants}
    for turn in range(warm_up + turns):
        for name in list(contestants)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            contestants[name]()
            times[name].append(time.perf_counter() - start)
    return {name: median(seconds[warm_up:]) for name, seconds in times.items()}
