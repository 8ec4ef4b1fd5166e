"""The usual eager loss: one call of the kernels each way, planned once for both.

A `Step` holds all that was checked and planned, so a loss module keeps it for the next batch of that shape.
With a sum or a mean in which only the logits take a gradient, the forward pass also writes that gradient, for
the `grad_output` of the step before.
"""

from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from masking_fast._base.lineage import only_probes
from masking_fast._base.torch_private import in_memory, lasting
from masking_fast.backends import KERNELS, choice, full_support, unfused
from masking_fast.backends.jobs import Elbo, ElboPasses
from masking_fast.ops.autograd import run_backward
from masking_fast.ops.learners import Learner

_INPUTS = ("logits", "theta", "leak")
_guesses: WeakIdKeyDictionary = WeakIdKeyDictionary()


def guess_for(job: Elbo) -> Tensor | None:
    """One for each mask and device, since a factor such as a loss scaler's outlasts a batch's shape."""
    if not job.options.reduction:
        return None
    index = job.options.layout.packed
    if (guess := _guesses.get(index)) is None:
        with lasting():
            guess = _guesses[index] = torch.arange(1, -1, -1, dtype=torch.float32, device=index.device)
    return guess


def _passes(job: Elbo, backend: str) -> ElboPasses:
    """Where the CPU kernels lack only the logits' dtype, they still take the votes."""
    if backend == "reference" and job.logits.is_cpu and choice.forced is None and "cpu" in KERNELS:
        return unfused.Passes(job, KERNELS[backend].saved_size(job), KERNELS["cpu"])
    return full_support.passes(KERNELS[backend], job)


class Step:
    """`apply(logits, target, step)` runs it on any batch with the shapes, dtypes and strides of its job's.

    If the job's theta or its leak takes a gradient, both must follow as further arguments.
    """

    __slots__ = (
        "addresses",
        "backend",
        "guess",
        "job",
        "learner",
        "passes",
        "theta_address",
        "wanted",
        "watched",
    )

    def __init__(self, job: Elbo, backend: str, learner: Learner | None) -> None:
        self.passes, self.backend = _passes(job, backend), backend
        self.job = job._replace(logits=None, target=None)  # type: ignore[arg-type]
        self.wanted = tuple(name for name in _INPUTS if getattr(getattr(job, name), "requires_grad", False))
        self.guess = guess_for(job) if self.wanted == ("logits",) and torch.is_grad_enabled() else None
        self.learner = None if learner is None else ref(learner)
        self.theta_address = job.theta.data_ptr()
        # Saved only so that autograd notices if they are changed before the backward pass.
        watched = [job.weight] if job.options.normalised else [job.weight, job.theta, job.leak]
        self.watched = [tensor for tensor in watched if tensor is not None]
        self.addresses = [tensor.data_ptr() for tensor in self.watched]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, step: Step, *trained: Tensor | None) -> Tensor:
        loss, saved, grad_logits = step.passes.forward(logits, target, step.guess)
        ctx.save_for_backward(logits, target, saved, *step.watched)
        ctx.kept = step, logits.data_ptr(), grad_logits, step.learner
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, saved, *_ = ctx.saved_tensors
        step, address, grad_logits, learner = ctx.kept
        # With no other reference to the gradient, autograd takes it over and does not copy it. A second
        # backward pass makes its own, and teaches only if the first has not.
        probes = learner is not None and only_probes()
        ctx.kept = step, address, None, learner if probes else None
        guess = None if grad_logits is None else step.guess
        learner = None if learner is None or probes else learner()
        # A module that has learned since has moved this step's transition to a copy.
        moved = logits.data_ptr() != address or step.job.theta.data_ptr() != step.theta_address
        if step.watched:  # FSDP moves a parameter with no change of its version.
            moved = moved or step.addresses != [tensor.data_ptr() for tensor in step.watched]
        if moved or torch.is_grad_enabled() or not in_memory(grad_output):
            job = step.job._replace(logits=logits, target=target)
            found = run_backward(
                job, step.backend, saved, grad_output, step.wanted, learner, grad_logits, guess
            )
        else:
            evidence = None if learner is None else learner._evidence(saved.device)
            found = step.passes.backward(
                logits, target, saved, grad_output, step.wanted, grad_logits, guess, evidence
            )
            if learner is not None:
                learner._learn(evidence)
        # Autograd drops the last two where they are None and no such arguments were given.
        return found.get("logits"), None, None, found.get("theta"), found.get("leak")


apply = super(torch.autograd.Function, _Function).apply  # type: ignore[misc]
