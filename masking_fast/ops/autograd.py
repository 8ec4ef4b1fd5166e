"""Any job's two passes under autograd, and what the first keeps for the second.

The usual eager loss takes the shorter way of step.py. Traced code reaches these passes through traced.py.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from masking_fast._base.lineage import only_probes
from masking_fast._base.torch_private import graph_is_retained, in_memory
from masking_fast.backends import KERNELS, full_support, linear_loss, replay, rule
from masking_fast.backends.jobs import (
    CHANGED_BY_HOOKS,
    INPUTS,
    LOSSES,
    NAMES,
    Elbo,
    Gradients,
    Head,
    Job,
    Votes,
    Wanted,
    inputs_of,
)
from masking_fast.ops import learners


def saved_size(job: Job, backend: str) -> int:
    if isinstance(job, Elbo):
        return full_support.saved_size(KERNELS[backend], job)
    return _passes(job, backend).saved_size(job)


def run_forward(job: Job, backend: str, guess: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The result, what to save, and with a `guess`, perhaps the gradient in the logits."""
    job = KERNELS[backend].plain(job)
    if isinstance(job, Elbo):
        return full_support.passes(KERNELS[backend], job).forward(job.logits, job.target, guess)
    result, saved = getattr(_passes(job, backend), f"{NAMES[type(job)]}_forward")(job)
    return result, saved, None


def run_backward(
    job: Job,
    backend: str,
    saved: Tensor,
    grad_output: Tensor,
    wanted: Wanted,
    learner: learners.Learner | None,
    grad_logits: Tensor | None = None,
    guess: Tensor | None = None,
) -> Gradients:
    """A `learner` is given the saved votes. `grad_logits` and `guess` are those of `run_forward`."""
    kernels, uncounted = KERNELS[backend], None if learner is None else learner._evidence(saved.device)
    evidence = uncounted
    if torch.is_grad_enabled() or not in_memory(grad_output):  # the first is create_graph=True
        gradients = replay.backward(job, grad_output, wanted)
    elif not isinstance(job, Elbo):
        backward = getattr(_passes(job, backend), f"{NAMES[type(job)]}_backward")
        gradients = backward(kernels.plain(job), saved, grad_output, wanted)
    elif job.options.normalised and "target" in wanted:
        gradients = linear_loss.through_theta(kernels, kernels.plain(job), grad_output, wanted)
    else:
        job, uncounted = kernels.plain(job), None
        gradients = full_support.passes(kernels, job).backward(
            job.logits, job.target, saved, grad_output, wanted, grad_logits, guess, evidence
        )
    if uncounted is not None and isinstance(job, LOSSES):
        rule.count(Votes.read(saved, job.voters), job.options.layout, uncounted)
    if learner is not None and evidence is not None:
        learner._learn(evidence)
    return gradients


def _passes(job: Job, backend: str) -> Any:
    if not isinstance(job, Head):
        return KERNELS[backend]
    if backend == "triton" and linear_loss.is_tiled(job):
        return import_module("masking_fast.backends.triton.tiled")
    return linear_loss.Chunked(KERNELS[backend])


class Memory:
    """What a forward pass keeps on its `ctx`, beside the tensors that it gives to `save_for_backward`.

    Activation checkpointing makes those tensors again. By then a loss module may have learned, and another
    back end may serve, which lays `saved` out its own way. So the transition and `saved` are kept here.
    """

    def __init__(self, ctx: Any, job: Job, backend: str, saved: Tensor, handle: Tensor | None) -> None:
        remade = inputs_of(job)
        if isinstance(job, LOSSES) and job.options.normalised:
            del remade["theta"], remade["leak"]
        ctx.save_for_backward(*remade.values())
        self.forms = {name: _form(tensor) for name, tensor in remade.items()}
        self.backend, self.handle = backend, handle
        self.kept: Any = job._replace(**dict.fromkeys(remade)), saved  # type: ignore[arg-type]

    def recall(self, ctx: Any) -> tuple[Job, Tensor, list[str]]:
        """The job, `saved`, and the names of the inputs that want a gradient."""
        remade = dict(zip(self.forms, ctx.saved_tensors, strict=True))
        if {name: _form(tensor) for name, tensor in remade.items()} != self.forms:
            raise RuntimeError(CHANGED_BY_HOOKS)
        job, saved = self.kept
        if not graph_is_retained():
            self.kept = None
        wanted = [
            name for name, needed in zip(INPUTS[type(job)], ctx.needs_input_grad, strict=False) if needed
        ]
        return job._replace(**remade), saved, wanted


def _form(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.dtype, tensor.shape)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *_inputs, (job, backend, handle) = arguments
        result, saved, _ = run_forward(job, backend)
        ctx.memory = Memory(ctx, job, backend, saved, handle)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        memory = ctx.memory
        job, saved, wanted = memory.recall(ctx)
        learner = None
        if memory.handle is not None and not only_probes():
            learner, memory.handle = learners.find(memory.handle), None  # Only one backward pass learns.
        gradients = run_backward(job, memory.backend, saved, grad_output, wanted, learner)
        return *map(gradients.get, INPUTS[type(job)]), None


def run(job: Job, backend: str, handle: Tensor | None) -> Tensor:
    return _apply(*inputs_of(job).values(), (job, backend, handle))


# Function.apply only adds support for torch.func, which never comes this way.
_apply = super(torch.autograd.Function, _Function).apply  # type: ignore[misc]
