"""Loads a GPU back end when it is first wanted, and finds out whether it can serve on a device.

Each is a module with the methods of `kernels.Kernels`, the `LEAST_CAPABILITY` of a GPU that it runs on, and
`is_emulated()`, which is true where its kernels run on the CPU.
"""

import threading
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from masking_fast._base.torch_private import constant_when_compiled
from masking_fast.backends.gpu import self_check, table
from masking_fast.backends.gpu.passes import Passes, architecture

# What each needs, and how to get it.
NEEDS = {
    "triton": ("triton", "Triton is not installed; it comes with PyTorch's CUDA builds for Linux"),
    "cuda": (
        "masking_fast._cuda",
        "the CUDA kernels were not built; install nvcc and reinstall masking-fast",
    ),
}

_CPU = torch.device("cpu")
_verdicts: dict[tuple[str, torch.device, str], str | None] = {}
_checking = threading.Lock()


def is_built(name: str) -> bool:
    return find_spec(NEEDS[name][0]) is not None


@cache
def load(name: str) -> Passes:
    module: Any = import_module(f"masking_fast.backends.{name}")
    return Passes(name, module, table.read())


@constant_when_compiled
def obstacle(name: str, device: torch.device | None, kernels: str = "loss") -> str | None:
    """Why those kernels of a back end cannot serve on `device`, or by default on the current GPU."""
    if device is None:
        if (reason := obstacle(name, _CPU)) != _elsewhere(_CPU):
            return reason
        if not torch.cuda.is_available():
            return "PyTorch finds no CUDA device"
        device = torch.device("cuda", torch.cuda.current_device())
    if (key := (name, device, kernels)) in _verdicts:
        return _verdicts[key]
    with _checking:
        if key not in _verdicts:
            reason = _declined(name, device)
            if reason is None:
                if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    return None  # the check waits for the GPU, so it is left to the next call
                if reason := self_check.failure(load(name), device, kernels):
                    warnings.warn(
                        f"masking-fast will not use its {name} back end for a {kernels}: {reason}",
                        stacklevel=2,
                    )
            _verdicts[key] = reason
        return _verdicts[key]


@constant_when_compiled
def preferences(device: torch.device, itemsize: int) -> tuple[tuple[int, str], ...]:
    """The longest row that each entry of the table takes, and its back end."""
    return _preferences(architecture(device), itemsize)


@constant_when_compiled
def widest_tiled(device: torch.device, itemsize: int) -> int:
    """The widest head for which four products in tiles beat three in chunks.

    In float32 each takes three passes of the tensor cores, which only some GPUs have the speed for.
    """
    return 256 if itemsize == 2 else 64 if itemsize == 4 and architecture(device) == "sm_90" else 0


@cache
def _preferences(gpu: str, itemsize: int) -> tuple[tuple[int, str], ...]:
    return tuple((entry.classes, entry.backend) for entry in table.entries(table.read(), gpu, itemsize))


def _declined(name: str, device: torch.device) -> str | None:
    if not is_built(name):
        return NEEDS[name][1]
    try:
        module: Any = load(name).kernels
    except ImportError as error:
        return f"its kernels did not load: {error}"
    if device.type != ("cpu" if module.is_emulated() else "cuda"):
        return _elsewhere(device)
    major, minor = least = module.LEAST_CAPABILITY
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < least):
        found = torch.cuda.get_device_name(device)
        return f"it needs an NVIDIA GPU of compute capability {major}.{minor}, not {found}"
    return None


def _elsewhere(device: torch.device) -> str:
    return f"the input is on {device}"
