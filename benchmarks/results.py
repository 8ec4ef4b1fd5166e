"""The record of a run: the machine, and a row of figures for each case."""

import os
import platform
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import cases


@dataclass
class Row:
    """`figures` holds each contestant's seconds, or its bytes. `gathered` is B·k."""

    case: cases.Case
    figures: dict[str, float]
    nnz: int
    gathered: int

    @property
    def ours(self):
        """The figure of `MaskingLoss`, or where that took no part, of our function."""
        return self.figures[cases.MODULE if cases.MODULE in self.figures else cases.OURS]

    def ratio(self, *peers):
        """The best of those peers' figures over ours, or None if none of them took part."""
        figures = [self.figures[peer] for peer in peers if peer in self.figures]
        return min(figures) / self.ours if figures else None


@dataclass
class Results:
    machine: dict
    speed: list[Row]
    memory: list[Row]


def cache_bytes():
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((1024 * int(size.read_text().strip().removesuffix("K")) for size in sizes), default=32 * 2**20)


def describe_machine():
    from masking_fast import backends  # Not sooner: the GPU's command reads records before it has built them.

    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return {
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "cores": os.cpu_count(),
        "threads": cases.THREADS,
        "kernels": backends.status()["cpu"].get("instruction_set", "none"),
        "cache_bytes": cache_bytes(),
        "huge_pages": huge_pages.read_text().split("[")[1].split("]")[0] if huge_pages.exists() else "none",
        "omp_wait_policy": os.environ.get("OMP_WAIT_POLICY", "default"),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": version("torch"),
        "date": date.today().isoformat(),
    }
