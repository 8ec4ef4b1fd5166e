"""The record of a run: the machine, and a row of figures for each case."""

import os
import platform
import statistics
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks import cases


@dataclass
class Row:
    """`figures` holds each contestant's median seconds, or its bytes. `gathered` is B·k."""

    case: cases.Case
    figures: dict[str, float]
    nnz: int
    gathered: int

    def ratio(self, *peers):
        """The best of those peers' figures over ours, or None if none of them took part."""
        figures = [self.figures[peer] for peer in peers if peer in self.figures]
        return min(figures) / self.figures[cases.OURS] if figures else None


@dataclass
class Results:
    machine: dict
    speed: list[Row]
    memory: list[Row]


def speed_rows(benchmarks):
    """Pools the turns of each contestant, from the entries that pytest-benchmark saved."""
    samples, sizes = defaultdict(lambda: defaultdict(list)), {}
    for entry in benchmarks:
        info = entry["extra_info"]
        case = cases.Case(**info["case"])
        samples[case][info["contestant"]] += entry["stats"]["data"]
        sizes[case] = info["nnz"], info["gathered"]
    return [
        Row(case, {name: statistics.median(times) for name, times in by_name.items()}, *sizes[case])
        for case, by_name in samples.items()
    ]


def cache_bytes():
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((1024 * int(size.read_text().strip().removesuffix("K")) for size in sizes), default=32 * 2**20)


def describe_machine(saved):
    """`saved` is pytest-benchmark's own record of the run."""
    from masking_fast.backends import cpu

    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return {
        "cpu": saved["machine_info"]["cpu"].get("brand_raw", platform.machine()),
        "cores": os.cpu_count(),
        "threads": cases.THREADS,
        "kernels": next(iter(cpu.instruction_sets()), "none"),
        "cache_bytes": cache_bytes(),
        "huge_pages": huge_pages.read_text().split("[")[1].split("]")[0] if huge_pages.exists() else "none",
        "omp_wait_policy": os.environ.get("OMP_WAIT_POLICY", "default"),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": version("torch"),
        "commit": saved["commit_info"].get("id", "")[:10] + "+" * bool(saved["commit_info"].get("dirty")),
        "date": saved["datetime"][:10],
    }
