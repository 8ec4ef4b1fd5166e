"""Work that a captured CUDA graph should do only now and then. It cannot replay the host's schedule."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from masking_fast._base.torch_private import current_stream
from masking_fast.backends.gpu import readiness


@contextmanager
def now_and_then(counts: Tensor, passes: int, least_interval: int, growth: float) -> Iterator[None]:
    """During a capture, puts the block's work in a conditional node.

    It runs at the first replay, and again whenever the count of passes has grown by the share `growth` and by
    `least_interval`. The count starts from `passes`. `counts` is int64 `[2]`, zeroed before the capture.
    Without the CUDA kernels, or built by a CUDA before 12.4, the work runs at every replay.
    """
    device, body = counts.get_device(), 0
    with torch.cuda.device(device):
        if readiness.obstacle("cuda", counts.device) is None:
            extension: Any = import_module("masking_fast._cuda")
            schedule = counts.data_ptr(), passes, least_interval, growth
            body = extension.begin_scheduled(device, current_stream(device), *schedule)
        if not body:
            yield
            return
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(body)), torch.cuda.use_mem_pool(_pool(device)):
                yield
        finally:
            extension.end_scheduled(body)


@cache
def _pool(device: int) -> "torch.cuda.MemPool":
    """Torch does not know the node's body for a part of its capture, and would lend its memory to others."""
    return torch.cuda.MemPool()
