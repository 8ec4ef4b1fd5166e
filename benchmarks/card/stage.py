"""Runs one job in a process of its own: `python -m benchmarks.card.stage JOB FOLDER DEVICE`."""

import sys
from pathlib import Path

import torch

from benchmarks.card import record, report, speed, tuning
from benchmarks.card.device import describe

JOBS = {
    "describe": lambda folder, device: record.append(folder, "machine", **describe(device)),
    "compile-peers": speed.warm,
    "compile-tiles": tuning.warm,
    "tune": tuning.run,
    "time": speed.run,
    "report": lambda folder, device: report.write(folder),
}

if __name__ == "__main__":
    job, folder, device = sys.argv[1:]
    sys.exit(JOBS[job](Path(folder), torch.device(device)))
