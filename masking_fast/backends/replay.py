"""The reference in the shape of a kernel back end: its backward pass runs the formulas again.

It serves the backward passes that kernels cannot, such as `create_graph=True`, and a loss that learns where
no kernel can. For hard targets, such a loss takes the shorter way of unfused.py.
"""

from typing import Any

import torch
from torch import Tensor

from masking_fast._base.torch_private import autograd_in_operator
from masking_fast.backends import reference, rule, unfused
from masking_fast.backends.jobs import NAMES, VOTE_SIZE, Elbo, ElboPasses, Gradients, Job, Votes, Wanted


def plain(job: Any) -> Any:
    return job


def saved_size(job: Elbo) -> int:
    return 1 + VOTE_SIZE * job.most_voters


def empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


class _Passes:
    def __init__(self, job: Elbo) -> None:
        self.job = job

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        job = self.job._replace(logits=logits, target=target)
        saved = logits.new_zeros(saved_size(job), dtype=torch.float32)
        if job.options.votes:
            saved[: VOTE_SIZE * job.voters] = reference.votes(job).packed()
        return reference.elbo(job), saved, buffer

    def backward(
        self,
        logits: Tensor,
        target: Tensor,
        saved: Tensor,
        grad_output: Tensor,
        wanted: Wanted,
        grad_logits: Tensor | None = None,
        guess: Tensor | None = None,
        evidence: Tensor | None = None,
    ) -> Gradients:
        job = self.job._replace(logits=logits, target=target)
        if evidence is not None:
            rule.count(Votes.read(saved, job.voters), job.options.layout, evidence)
        return backward(job, grad_output, wanted) if wanted else {}


def elbo(job: Elbo) -> ElboPasses:
    return unfused.Passes(job, saved_size(job)) if unfused.suits(job) else _Passes(job)


def backward(job: Job, grad_output: Tensor, wanted: Wanted) -> Gradients:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), autograd_in_operator():
        # Aliases, so that a target computed from the logits is not followed back to them.
        inputs: dict[str, Any] = {name: getattr(job, name) for name in wanted}
        inputs = {k: x.view_as(x) if create_graph else x.detach().requires_grad_() for k, x in inputs.items()}
        result = getattr(reference, NAMES[type(job)])(job._replace(**inputs))
        gradients = torch.autograd.grad(
            result, list(inputs.values()), grad_output, create_graph=create_graph, materialize_grads=True
        )
    return dict(zip(inputs, gradients, strict=True))
