"""Which back end serves a call."""

import threading
import warnings
from contextlib import ContextDecorator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import replay
from masking_fast.backends.gpu import readiness

NAMES = ("reference", "cpu", "triton", "cuda")
GPU_NAMES = ("triton", "cuda")


class _Loaded(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, readiness.load(name))


# Each back end, as backends/jobs.py describes it. Those for a GPU load when they are first used.
KERNELS = _Loaded(reference=replay)
_CPU_BUILT = find_spec("masking_fast._kernels") is not None
_cpu_obstacle = None
if not _CPU_BUILT:
    _cpu_obstacle = "the CPU kernels were not built; install a C++ compiler and reinstall masking-fast"
else:
    try:
        KERNELS["cpu"] = import_module("masking_fast.backends.cpu")
    except ImportError as error:
        _cpu_obstacle = f"the CPU kernels did not load: {error}"
if _cpu_obstacle:
    warnings.warn(
        f"masking-fast runs on its slower reference back end on the CPU: {_cpu_obstacle}", stacklevel=2
    )

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None
        self.outer: list[str | None] = []


choice = _Choice()


class backend(ContextDecorator):
    """`with backend(name):` forces `"reference"`, `"cpu"`, `"triton"` or `"cuda"` in this thread.

    If that back end cannot run the call, a `RuntimeError` says why. A backward pass uses its forward's back
    end. Under activation checkpointing, force it inside the checkpointed function.
    """

    def __init__(self, name: str) -> None:
        if name not in NAMES:
            raise ValueError(f"backend must be one of {', '.join(NAMES)}, got {name!r}")
        self.name = name

    def __enter__(self) -> None:
        if reason := _why_unavailable(self.name):
            raise RuntimeError(f"the {self.name} back end cannot serve: {reason}")
        choice.outer.append(choice.forced)
        choice.forced = self.name

    def __exit__(self, *error: object) -> None:
        choice.forced = choice.outer.pop()


def choose(
    tensor: Tensor, kernels: str = "loss", obstacle: str | None = None, best: str | None = None
) -> str:
    """The back end for a job whose main input is `tensor`, and which needs the `kernels` of that name.

    An `obstacle` rules out every kernel. On a GPU, the `best` goes before the table's if it can serve.
    """
    forced = choice.forced
    if forced == "reference":
        return forced
    if tensor.dtype not in KERNEL_DTYPES:
        obstacle = f"the input is {tensor.dtype}, and kernels take float32, bfloat16 and float16"
    if obstacle is None:
        if forced is None and tensor.is_cuda:
            if best is not None and readiness.obstacle(best, tensor.device, kernels) is None:
                return best
            classes = tensor.shape[min(1, tensor.dim() - 1)] if tensor.dim() else 1
            return from_table(tensor.device, tensor.element_size(), classes, kernels)
        if forced in GPU_NAMES:
            obstacle = readiness.obstacle(forced, tensor.device, kernels)
        else:
            obstacle = _cpu_obstacle if tensor.is_cpu else f"the input is on {tensor.device}"
        if obstacle is None:
            return forced or "cpu"
    if forced is None:
        return "reference"
    raise RuntimeError(f"the {forced} back end cannot serve: {obstacle}")


def from_table(device: torch.device, itemsize: int, classes: int, kernels: str = "loss") -> str:
    """The first back end that the table lists for such rows, of those that can serve on `device`."""
    for longest, name in readiness.preferences(device, itemsize):
        if classes <= longest and readiness.obstacle(name, device, kernels) is None:
            return name
    return "reference"


def status() -> dict[str, dict[str, Any]]:
    """For each back end: whether it is built and available, and if not, why."""
    built = {"reference": True, "cpu": _CPU_BUILT} | {name: readiness.is_built(name) for name in GPU_NAMES}
    report: dict[str, dict[str, Any]] = {}
    for name in NAMES:
        reason = _why_unavailable(name)
        report[name] = {"built": built[name], "available": reason is None, "reason": reason}
        if name in GPU_NAMES and reason is None:
            emulated = KERNELS[name].kernels.is_emulated()
            report[name]["device"] = "the CPU, emulating a GPU" if emulated else torch.cuda.get_device_name()
    if "cpu" in KERNELS:
        report["cpu"] |= {
            "instruction_set": KERNELS["cpu"].instruction_sets()[0],
            "threads": torch.get_num_threads(),
        }
    return report


def _why_unavailable(name: str) -> str | None:
    if name in GPU_NAMES:
        return readiness.obstacle(name, None)
    return _cpu_obstacle if name == "cpu" else None
