"""Work that a captured CUDA graph does only now and then. A graph cannot replay the host's decisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from masking_fast._base.torch_private import current_stream, lasting
from masking_fast.backends.gpu import readiness


def make(due: list[int], device: torch.device) -> Tensor:
    """A count of replays, and the passes at which work is due. The last gap repeats for ever."""
    with lasting():
        return torch.tensor([0, *due], device=device)


@contextmanager
def when_due(table: Tensor, passes: int) -> Iterator[None]:
    """During a capture, puts the block's work in a conditional node, which a table from `make` opens.

    `passes` were made before the first replay. Without the CUDA kernels, or where a CUDA before 12.4 built
    them, the work runs at every replay.
    """
    device, body = table.get_device(), 0
    with torch.cuda.device(device):
        if readiness.obstacle("cuda", table.device) is None:
            extension: Any = import_module("masking_fast._cuda")
            schedule = table.data_ptr(), len(table) - 1, passes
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
    """Torch does not know that the node's body is part of its capture, and would lend that memory out."""
    return torch.cuda.MemPool()
