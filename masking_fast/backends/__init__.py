"""Which back end serves a call."""

import threading
import warnings
from contextlib import ContextDecorator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import replay

NAMES = ("reference", "cpu", "triton", "cuda")

# Each back end that loaded, as backends/jobs.py describes it, and why each of the others did not.
KERNELS: dict[str, ModuleType] = {"reference": replay}
_MISSING = {name: f"this release has no {name} kernels" for name in ("triton", "cuda")}
_BUILT = {"reference"}

if find_spec("masking_fast._kernels") is None:
    _MISSING["cpu"] = "the CPU kernels were not built; install a C++ compiler and reinstall masking-fast"
else:
    _BUILT.add("cpu")
    try:
        KERNELS["cpu"] = import_module("masking_fast.backends.cpu")
    except ImportError as error:
        _MISSING["cpu"] = f"the CPU kernels did not load: {error}"
if "cpu" in _MISSING:
    warnings.warn(f"masking-fast runs on its slower reference back end: {_MISSING['cpu']}", stacklevel=2)

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None
        self.outer: list[str | None] = []


_choice = _Choice()


class backend(ContextDecorator):
    """Forces a back end in this thread: `"reference"`, `"cpu"`, `"triton"` or `"cuda"`.

    One that cannot serve raises a RuntimeError that says why. A backward pass uses its forward's back end.
    """

    def __init__(self, name: str) -> None:
        if name not in NAMES:
            raise ValueError(f"backend must be one of {', '.join(NAMES)}, got {name!r}")
        self.name = name

    def __enter__(self) -> None:
        if self.name in _MISSING:
            raise RuntimeError(f"the {self.name} back end cannot serve: {_MISSING[self.name]}")
        _choice.outer.append(_choice.forced)
        _choice.forced = self.name

    def __exit__(self, *error: object) -> None:
        _choice.forced = _choice.outer.pop()


def choose(tensor: Tensor, obstacle: str | None = None) -> str:
    """The back end for a call whose main input is `tensor`. An `obstacle` rules out every kernel."""
    forced = _choice.forced
    if forced == "reference":
        return forced
    if not tensor.is_cpu:
        obstacle = f"the input is on {tensor.device}"
    elif tensor.dtype not in _KERNEL_DTYPES:
        obstacle = f"the input is {tensor.dtype}, and kernels take float32, bfloat16 and float16"
    if obstacle is None and "cpu" not in _MISSING:
        return "cpu"
    if forced is None:
        return "reference"
    raise RuntimeError(f"the {forced} back end cannot serve: {obstacle}")


def status() -> dict[str, dict[str, Any]]:
    """For each back end: whether it is built and available, and if not, why."""
    report: dict[str, dict[str, Any]] = {
        name: {"built": name in _BUILT, "available": name in KERNELS, "reason": _MISSING.get(name)}
        for name in NAMES
    }
    if "cpu" in KERNELS:
        report["cpu"] |= {
            "instruction_set": KERNELS["cpu"].instruction_sets()[0],
            "threads": torch.get_num_threads(),
        }
    return report
