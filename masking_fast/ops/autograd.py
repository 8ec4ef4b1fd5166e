"""A job's two passes under autograd: what one keeps for the other, and the Function that eager calls take."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import KERNELS, replay
from masking_fast.backends.jobs import CHANGED_BY_HOOKS, JOBS, Call, Gradients, Head, learns
from masking_fast.backends.linear_loss import Chunked, is_tiled
from masking_fast.ops import learners


def passes_of(call: Call, backend: str) -> Any:
    """Where this job's `NAME_forward` and `NAME_backward` are, as backends/jobs.py describes them."""
    if not isinstance(call, Head):
        return KERNELS[backend]
    if backend == "triton" and is_tiled(call):
        return import_module("masking_fast.backends.triton.tiled")
    return Chunked(KERNELS[backend])


def in_memory(tensor: Tensor) -> bool:
    """Autograd also sends zeros that have no memory, negations not yet made, and batches of gradients."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor() and not tensor.is_neg()


def run_backward(
    call: Call, backend: str, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool], learn: bool
) -> Gradients:
    """The gradient in each input. If told to `learn`, it also hands the batch's evidence to the learner."""
    name, count = JOBS[type(call)]
    if torch.is_grad_enabled() or not in_memory(grad_output):  # the first is create_graph=True
        gradients = replay.backward(call, saved, grad_output, wanted)
    else:
        gradients = getattr(passes_of(call, backend), f"{name}_backward")(call, saved, grad_output, wanted)
    if len(gradients) > count:
        evidence: Any = gradients.pop()
        if learn:
            learners.learn(call.learner, evidence, backend)  # type: ignore[union-attr, arg-type]
    return gradients


def remember(ctx: Any, call: Call, backend: str, saved: Tensor) -> None:
    count = JOBS[type(call)][1]
    tensors = *call[:count], saved
    # Activation checkpointing makes saved tensors again. By then another back end may serve, which lays
    # `saved` out its own way, and a learner may have moved on from theta and the leak. So it gets neither.
    remade = count - 3 if learns(call) else count
    ctx.save_for_backward(*tensors[:remade])
    ctx.job = [type(call), call[count:], backend, _forms(tensors[:remade]), tensors[remade:], True]


def _forms(tensors: Sequence[Any]) -> list[Any]:
    return [(x.dtype, x.shape) for x in tensors if x is not None]


def recall(ctx: Any) -> tuple[Call, str, Tensor, bool]:
    """What `remember` was given, and whether this is the first backward pass to ask."""
    kind, settings, backend, forms, kept, first = job = ctx.job
    if _forms(remade := ctx.saved_tensors) != forms:
        raise RuntimeError(CHANGED_BY_HOOKS)
    *inputs, saved = remade + kept
    job[4:] = kept if torch._C._autograd._get_current_graph_task_keep_graph() else (), False
    return kind(*inputs, *settings), backend, saved, first


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        call, backend, state = arguments[-1]
        forward = getattr(passes_of(call, backend), f"{JOBS[type(call)][0]}_forward")
        result, saved = forward(call) if state is None else forward(call, state)
        remember(ctx, call, backend, saved)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, backend, saved, first = recall(ctx)
        return *run_backward(call, backend, saved, grad_output, ctx.needs_input_grad[:-1], first), None


# Function.apply only adds support for torch.func, which never comes this way.
apply = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc]
