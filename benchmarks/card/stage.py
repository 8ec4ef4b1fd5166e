"""Runs one job in a process of its own: `python -m benchmarks.card.stage JOB FOLDER DEVICE`."""

import sys
from importlib import import_module
from pathlib import Path

import torch

# Each one's module and function. Only that module is loaded, since the first job runs before the build.
JOBS = {
    "describe": ("device", "describe"),
    "compile-peers": ("speed", "warm"),
    "compile-tiles": ("tuning", "warm"),
    "tune": ("tuning", "run"),
    "time": ("speed", "run"),
    "trainer": (".trainer.throughput", "run"),
    "accuracy": (".accuracy", "run"),
    "report": ("report", "write"),
}

if __name__ == "__main__":
    job, folder, device = sys.argv[1:]
    module, function = JOBS[job]
    # Training hands over to autograd's thread once a step, whatever the loss. That is no contestant's cost.
    torch.autograd.set_multithreading_enabled(False)
    sys.exit(
        getattr(import_module(f".{module}", "benchmarks.card"), function)(Path(folder), torch.device(device))
    )
