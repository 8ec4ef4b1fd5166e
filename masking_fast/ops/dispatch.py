"""Chooses how a job runs: on which back end, and by which way through autograd.

The usual eager loss is a `Step`, and any other eager job takes autograd.py. Whatever traces or intercepts
operators, such as torch.compile, gets the operators of traced.py. The reference's formulas need none of
them, unless the loss learns or its head is cut into chunks.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from masking_fast._base import torch_private
from masking_fast.backends import (
    KERNEL_DTYPES,
    KERNELS,
    choice,
    choose,
    full_support,
    reference,
    unfused,
    value_checks,
)
from masking_fast.backends.jobs import LOSSES, NAMES, Elbo, Head, Job, Product, inputs_of, kernels_for
from masking_fast.backends.linear_loss import is_tiled
from masking_fast.ops import autograd, step, traced
from masking_fast.ops.learners import Learner

_PLAIN = (Tensor, torch.nn.Parameter, type(None))


def run(job: Job, learner: Learner | None = None) -> Tensor:
    """The backward pass gives a `learner` the job's votes."""
    if isinstance(job, Elbo | Product) and (result := _by_products(job)) is not None:
        return result
    if isinstance(job, Elbo) and (planned := as_step(job, learner)):
        return step.apply(job.logits, job.target, planned, job.theta, job.leak)
    obstacle, handle = _obstacle(job), None if learner is None else learner._handle
    backend = _backend(job, obstacle)
    if backend == "reference":
        job = value_checks.checked(job)
        if learner is None and (obstacle or not isinstance(job, Head)):
            return getattr(reference, NAMES[type(job)])(job)
    if torch.compiler.is_compiling() or _intercepted(inputs_of(job).values()):
        return traced.run(job, backend, handle)
    return autograd.run(job, backend, handle)


def as_step(job: Elbo, learner: Learner | None) -> step.Step | None:
    """The job as a `Step`, if it can be one.

    Under saved-tensor hooks it cannot: a gradient written in the forward pass would take the very memory that
    activation checkpointing is there to save.
    """
    if torch.compiler.is_compiling() or not torch_private.plain_autograd():
        return None
    # A step outlasts its backward pass, so it must not hold a theta for each sample.
    if (
        job.target.requires_grad
        or job.theta.dim() == 2
        or (job.weight is not None and job.weight.requires_grad)
    ):
        return None
    if _intercepted((job.logits, job.target, job.theta, job.leak, job.weight)):
        return None
    backend = choose(job.logits, kernels_for(job))
    if (backend == "reference" and not unfused.suits(job)) or KERNELS[backend].plain(job) is not job:
        return None
    return step.Step(job, backend, learner)


def eager_backend(tensor: Tensor, kernels: str) -> str | None:
    """The back end whose `kernels` may be handed this tensor's memory here and now, if any."""
    if not is_plain(tensor) or tensor.dtype not in KERNEL_DTYPES:
        return None
    return None if (backend := choose(tensor, kernels)) == "reference" else backend


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory, and nothing is tracing or transforming what is done with it."""
    return _obstacle(None) is None and not _intercepted([tensor]) and torch_private.in_memory(tensor)


def tiles(job: Head) -> bool:
    """Whether a head would run on kernels that keep its logits in registers."""
    return is_tiled(job) and _backend(job, _obstacle(job)) == "triton"


def _backend(job: Job, obstacle: str | None) -> str:
    if isinstance(job, Head):
        return choose(job.head_weight.T, kernels_for(job), obstacle, "triton" if is_tiled(job) else None)
    main, *_ = inputs_of(job).values()
    return choose(main, kernels_for(job), obstacle)  # type: ignore[arg-type]


def _obstacle(job: Job | None) -> str | None:
    """Why only the reference can serve, if that is so."""
    if torch_private.transforms_active():
        return "kernels do not run under torch.func transforms"
    if torch_private.forward_mode_active():
        return "kernels have no forward-mode derivatives"
    if isinstance(job, LOSSES) and job.weight is not None and job.weight.requires_grad:
        return "kernels give no gradient for weight"
    return None


def _by_products(job: Elbo | Product) -> Tensor | None:
    if torch.compiler.is_compiling() or not full_support.suits_autograd(job):
        return None
    eager = choice.forced in (None, "cpu") and is_plain(job.logits) and is_plain(job.theta)
    return full_support.by_autograd(job) if eager else None


def _intercepted(inputs: Iterable[Any]) -> bool:
    return any(type(tensor) not in _PLAIN for tensor in inputs) or torch_private.operators_intercepted()
