"""Soft or smoothed targets where every cell is stored: matrix products, by torch.

With T the transition and its leak, p the softmax, and c the weights of a row's labels:

    P = p T,   loss = -sum c ln P,   d loss / d z = p (sum c - (c / P) Tᵀ)

For a loss module, the back end's kernel for hard targets checks the labels, and takes the votes. Where theta
takes a gradient, autograd differentiates the first line.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from masking_fast._base import scalars
from masking_fast.backends import reference, value_checks
from masking_fast.backends.jobs import (
    MEAN,
    Elbo,
    ElboPasses,
    Gradients,
    Product,
    Votes,
    Wanted,
    check_saved,
    is_dense,
)

# With fewer, the kernels are as quick. On the CPU they also find the rows of a mixup, which need no product.
LEAST_CLASSES_ON_CPU, LEAST_CLASSES_ON_GPU = 8192, 128
LEAST_CLASSES_WITH_THETA, LEAST_CELL = 48, 1e-15


def passes(kernels: Any, job: Elbo) -> ElboPasses:
    """These where they suit the job, and otherwise the back end's own."""
    return _Products(kernels, job) if _suits(job) else kernels.elbo(job)


def suits_autograd(job: Elbo | Product) -> bool:
    theta, layout = job.theta, job.options.layout if isinstance(job, Elbo) else job.layout
    if layout.classes < LEAST_CLASSES_WITH_THETA or layout.nnz < layout.classes**2 or not theta.requires_grad:
        return False
    return theta.dim() == 1 and theta.is_cpu and (isinstance(job, Product) or is_dense(job))


def by_autograd(job: Elbo | Product) -> Tensor | None:
    """None if a likelihood could underflow. It reads values, so nothing may be tracing it."""
    logits, classes = reference.widen(job.logits), job.logits.shape[1]
    leak = 0.0 if job.leak is None else scalars.fraction("leak", job.leak.item())
    s = job.theta.to(logits.dtype).view(classes, classes).softmax(1)
    # Each P is a mean of its label's cells.
    if not (leak / classes > LEAST_CELL or s.detach().min() > LEAST_CELL):
        return None

    def log_likelihoods(rows: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
            emitted = rows.softmax(1) @ s
        if job.leak is not None:
            share = job.leak.to(s.dtype) if job.leak.requires_grad else leak
            emitted.lerp_(s.new_full((), 1 / classes), share)
        return emitted.log()

    if isinstance(job, Product):
        return log_likelihoods(logits)
    options, target = job.options, job.target
    if target.is_floating_point() and options.reduction and not options.structure_weight:  # All rows count.
        weights = reference.label_weights(target, None, options.smoothing, job.weight, logits)
        total = (weights * log_likelihoods(logits)).sum()
        return total / (-options.sign * (len(target) if options.reduction == MEAN else 1))
    if not target.is_floating_point():
        target = value_checks.labels(target, classes, options.ignore_index)
    live, label = reference.live_labels(target, options.ignore_index)
    mass = reference.masses(live, label, job.weight).to(logits.dtype)
    weights = reference.label_weights(target, label, options.smoothing, job.weight, logits)
    losses = -(weights * log_likelihoods(logits if live.all() else logits.where(live[:, None], 0))).sum(1)
    if options.structure_weight:
        losses = losses + mass * options.structure_weight * reference.structure_term(s.flatten(), options)
    return reference.reduced(losses, live, mass, options)


def saved_size(kernels: Any, job: Elbo) -> int:
    if not _suits(job):
        return kernels.saved_size(job)
    return kernels.saved_size(_hard(job)) + job.logits.numel() + 1


def _suits(job: Elbo) -> bool:
    layout, least = job.options.layout, LEAST_CLASSES_ON_CPU if job.logits.is_cpu else LEAST_CLASSES_ON_GPU
    if not (job.options.normalised and is_dense(job)) or job.logits.dtype == torch.float64:
        return False
    return layout.classes >= least and layout.nnz == layout.classes**2


def _hard(job: Elbo) -> Elbo:
    labels = job.target.new_empty(job.rows, dtype=torch.int64)
    ignored = None if job.target.is_floating_point() else job.options.ignore_index
    return job._replace(target=labels, options=job.options._replace(smoothing=0.0, ignore_index=ignored))


class _Products:
    """`saved` holds the hard kernel's, then c / P, then the denominator."""

    def __init__(self, kernels: Any, job: Elbo) -> None:
        self.hard, self.empty_like = kernels.elbo(_hard(job)), kernels.empty_like
        self.sizes = [kernels.saved_size(_hard(job)), job.logits.numel(), 1]
        self.voters, self.voter_stride = job.voters, job.voter_stride
        self.options, self.weight = job.options, job.weight
        self.leak: Any = job.leak  # A normalised job has one.
        self.columns = job.theta  # [label, true class], laid flat

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        options, classes, soft = self.options, logits.shape[1], target.is_floating_point()
        labels, share = reference.heaviest_labels(target) if soft else (target, None)
        _, of_hard, _ = self.hard.forward(logits, labels)
        if share is not None:
            weight = Votes.read(of_hard, self.voters).weight
            weight *= share[:: self.voter_stride][: self.voters]

        saved = of_hard.new_empty(sum(self.sizes))
        own, ratios, denominator = saved.split(self.sizes)
        own.copy_(of_hard)
        live, label = reference.live_labels(target, options.ignore_index)
        weights = reference.label_weights(
            target, label, options.smoothing, self.weight, ratios.view_as(logits)
        )
        with torch.autocast(logits.device.type, enabled=False):
            emitted = logits.softmax(1, torch.float32) @ self.columns.view(classes, classes).T
        likelihood = emitted.lerp_(emitted.new_full((), 1 / classes), self.leak)
        torch.div(weights, likelihood, out=ratios.view_as(logits))
        mass = reference.masses(live, label, self.weight)
        denominator[:] = mass.sum() if options.reduction == MEAN else 1
        return reference.reduced(-likelihood.log_().mul_(weights).sum(1), live, mass, options), saved, buffer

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
        check_saved(saved, sum(self.sizes))
        of_hard, ratios, denominator = saved.split(self.sizes)
        if evidence is not None:  # With no gradient wanted, it reads no label.
            self.hard.backward(logits, target, of_hard, grad_output, (), evidence=evidence)
        classes, live = logits.shape[1], reference.live_labels(target, self.options.ignore_index)[0]
        with torch.autocast(logits.device.type, enabled=False):
            softmax = logits.softmax(1, torch.float32)
            # The leak adds the same to each class's sum, which the softmax's derivative takes out again.
            pulled = (ratios.view_as(logits) @ self.columns.view(classes, classes)).mul_(softmax)
        gradient = softmax.mul_(pulled.sum(1, keepdim=True)).sub_(pulled)
        scale = grad_output * self.options.sign * (1 - self.leak) / denominator
        out = self.empty_like(logits) if grad_logits is None else grad_logits
        return {"logits": torch.mul(gradient, scale[:, None], out=out).masked_fill_(~live[:, None], 0)}
