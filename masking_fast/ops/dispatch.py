"""Chooses how a job runs: on which back end, and by which way through autograd.

Eager calls take the Function in autograd.py, which costs least. Whatever traces or intercepts operators, such
as torch.compile, gets the same passes as the operators in traced.py. The reference's formulas need neither,
unless the loss learns or its head is cut into chunks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import GPU_NAMES, KERNEL_DTYPES, choose, reference, rule, value_checks
from masking_fast.backends.jobs import JOBS, LOSSES, Call, Head, learns
from masking_fast.backends.linear_loss import is_tiled
from masking_fast.ops import traced
from masking_fast.ops.autograd import apply, in_memory

_PLAIN = (Tensor, torch.nn.Parameter, type(None))


def run(call: Call, state: rule.State | None = None) -> Tensor:
    """A `state` is for a call that `takes_snapshot`."""
    name, count = JOBS[type(call)]
    inputs: tuple[Any, ...] = call[:count]
    obstacle = _obstacle(call.weight if isinstance(call, LOSSES) else None)
    backend = _head_backend(call, obstacle) if isinstance(call, Head) else choose(inputs[0], obstacle)
    if backend == "reference":
        call = value_checks.checked(call)
        if not learns(call) and (obstacle or not isinstance(call, Head)):
            return getattr(reference, name)(call)
    if torch.compiler.is_compiling() or _intercepted(inputs):
        return traced.run(call, backend)
    return apply(*inputs, (call, backend, state))


def takes_snapshot(logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether an eager call's first kernel can fill its theta and leak from a state, sparing two launches."""
    if choose(logits) not in GPU_NAMES or len(logits) == 0:
        return False
    return _obstacle(weight) is None and not _intercepted((logits, target, weight))


def eager_backend(tensor: Tensor) -> str | None:
    """The kernels that may be handed this tensor's memory here and now, if any."""
    if not is_plain(tensor) or tensor.dtype not in KERNEL_DTYPES:
        return None
    return None if (backend := choose(tensor)) == "reference" else backend


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory, and nothing is tracing or transforming what is done with it."""
    return _obstacle(None) is None and not _intercepted([tensor]) and in_memory(tensor)


def tiles(call: Head) -> bool:
    """Whether a head would run on kernels that keep its logits in registers."""
    return is_tiled(call) and _head_backend(call, _obstacle(call.weight)) == "triton"


def _head_backend(call: Head, obstacle: str | None) -> str:
    return choose(call.head_weight.T, obstacle, "triton" if is_tiled(call) else None)


def _obstacle(weight: Tensor | None) -> str | None:
    """Why only the reference can serve, if that is so."""
    if torch._C._are_functorch_transforms_active():
        return "kernels do not run under torch.func transforms"
    if torch.autograd.forward_ad._current_level >= 0:
        return "kernels have no forward-mode derivatives"
    if weight is not None and weight.requires_grad:
        return "kernels give no gradient for weight"
    return None


def _intercepted(inputs: Sequence[Any]) -> bool:
    for tensor in inputs:
        if type(tensor) not in _PLAIN:
            return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
