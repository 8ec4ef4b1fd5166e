"""The GPU, or in a rehearsal the CPU that stands in for it: what it is, and how long steps take on it."""

import math
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from importlib.metadata import packages_distributions, version

import torch

from benchmarks.card import record

TURNS, SECONDS_PER_TURN, UNEVEN_TURN = 5, 0.008, 6


def describe(folder, device):
    installed = packages_distributions()
    packages = [
        name
        for name in ("torch", "triton", "liger_kernel", "quack", "cut_cross_entropy")
        if name in installed
    ]
    facts = {"card": "none: a rehearsal on the CPU, whose times mean nothing"}
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no CUDA device; --rehearse runs the command without one")
        card = torch.cuda.get_device_properties(device)
        driver = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
        facts = {
            "card": card.name,
            "capability": f"{card.major}.{card.minor}",
            "memory": f"{card.total_memory >> 30} GiB",
            "driver": subprocess.run(driver, capture_output=True, text=True).stdout.strip(),
            "cuda": torch.version.cuda,
        }
    versions = {name: version(installed[name][0]) for name in packages}
    today = date.today().isoformat()
    record.append(folder, "machine", **facts, python=platform.python_version(), **versions, date=today)


def available_backends():
    from masking_fast import backends  # Not sooner: `describe` runs before the kernels are built.

    return [name for name in backends.GPU_NAMES if backends.status()[name]["available"]]


def replayed(step, device, repeats=10):
    """`step` as a CUDA graph, which leaves the host's work out, and how many steps one replay makes."""
    if device.type != "cuda":
        return step, 1
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            step()
    return graph.replay, repeats


def seconds(steps, device, *, replay, turns=TURNS, uneven=()):
    """The median time of each step. They take turns, so that a change of clock speed falls on them all.

    The `uneven` ones now and then refresh a transition, so they take longer turns, and give their mean.
    """
    runs = {name: replayed(step, device) if replay else (step, 1) for name, step in steps.items()}
    rounds = {
        name: math.ceil(SECONDS_PER_TURN * (UNEVEN_TURN if name in uneven else 1) / _time(run, 1, device))
        for name, (run, _) in runs.items()
    }
    samples = {name: [] for name in steps}
    for _ in range(turns if device.type == "cuda" else 1):
        for name, (run, repeats) in runs.items():
            samples[name].append(_time(run, rounds[name], device) / repeats)
    return {
        name: (statistics.mean if name in uneven else statistics.median)(times)
        for name, times in samples.items()
    }


def _time(run, rounds, device):
    if device.type == "cpu":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()  # While this one runs the host gets ahead, as it is in training.
    start.record()
    for _ in range(rounds):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / rounds


def peak_bytes(step, device):
    """What a step allocates at most, its results included. A rehearsal cannot tell."""
    if device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def workers(device, bytes_each):
    """How many processes can share the GPU."""
    if device.type != "cuda":
        return 1
    room = torch.cuda.get_device_properties(device).total_memory // bytes_each
    return max(1, min(room, len(os.sched_getaffinity(0))))


def compile_ahead(function, items, count):
    """Runs `function` on each item in `count` processes, for the sake of the compilers' caches on disk."""
    if count > 1:
        with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
            for item in items:
                pool.submit(function, item)  # A failure will show again in the run that counts.
