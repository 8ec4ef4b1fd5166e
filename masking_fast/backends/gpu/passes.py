"""The jobs of backends/jobs.py as launches of a GPU back end's kernels.

Nothing here waits for the GPU or keeps memory between calls, so any stream and any CUDA graph will do.

These are the launches of `MaskingLoss` on the CUDA kernels:

- survey, for a mean of over 2,048 rows, split rows or soft targets. It finds the mean's denominator, and
  whether each soft row mixes two labels at most.
- loss, which reads each logit once, and writes the loss, the votes and the gradient. Short rows share a warp,
  a middling row has a block, and a long row is split over blocks.
- by label and by class, for smoothing or soft targets, through a scratch of 4 bytes a logit. For mixup's two
  labels they return at once. A full support of 128 classes or more takes two of torch's products instead.
- backward, which counts the votes, and writes the gradient again only if `grad_output` has changed.

Contiguous `[B, C, ...]` logits are read as they lie, but are transposed first for smoothing or soft targets.
The ops add a launch that normalises θ, and read the logits again in backward if θ takes a gradient.
"""

import math
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from masking_fast._base.torch_private import lasting
from masking_fast.backends import jobs, packing, replay, rule, value_checks
from masking_fast.backends.gpu import plans, table
from masking_fast.backends.gpu.kernels import Kernels
from masking_fast.backends.jobs import (
    MEAN,
    Elbo,
    ElboPasses,
    Gradients,
    Job,
    LossOptions,
    Product,
    Sigmoid,
    Structure,
    Votes,
    Wanted,
)

must_repeat = torch.are_deterministic_algorithms_enabled
_empty_like = torch.empty_like


@cache
def architecture(device: torch.device) -> str:
    """The name by which the table knows a device."""
    if device.type != "cuda":
        return table.ANY_GPU
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 128


class Passes:
    """A back end, from its name in the table and its kernels."""

    empty_like = staticmethod(replay.empty_like)

    def __init__(self, name: str, kernels: Kernels, tiles: table.Table) -> None:
        self.name, self.kernels, self.tiles = name, kernels, tiles
        self.plan = lru_cache(1024)(self._plan)

    def plain(self, job: Any) -> Any:
        return packing.plain(job, self.empty_like)

    def saved_size(self, job: Job) -> int:
        job = _as_elbo(job) if isinstance(job, Product) else job
        return plans.saved(_shape(job)).size if isinstance(job, Elbo) else 0

    def elbo(self, job: Elbo) -> ElboPasses:
        return _Elbo(self, job) if job.rows else _NoRows(self, job)

    def product_forward(self, job: Product) -> tuple[Tensor, Tensor]:
        loss = _as_elbo(job)
        result, saved, _ = self.elbo(loss).forward(loss.logits, loss.target)
        return result, saved

    def product_backward(self, job: Product, saved: Tensor, grad_output: Tensor, wanted: Wanted) -> Gradients:
        loss = _as_elbo(job)
        return self.elbo(loss).backward(loss.logits, loss.target, saved, grad_output, wanted)

    def structure_forward(self, job: Structure) -> tuple[Tensor, Tensor]:
        return self._structure(job, None), job.theta.new_empty(0, dtype=torch.float32)

    def structure_backward(
        self, job: Structure, saved: Tensor, grad_output: Tensor, wanted: Wanted
    ) -> Gradients:
        return {"theta": self._structure(job, _plain_rows(grad_output))}

    def sigmoid_forward(self, job: Sigmoid) -> tuple[Tensor, Tensor]:
        return self._sigmoid(job, None), job.s.new_empty(0, dtype=torch.float32)

    def sigmoid_backward(self, job: Sigmoid, saved: Tensor, grad_output: Tensor, wanted: Wanted) -> Gradients:
        return {"s": self._sigmoid(job, _plain_rows(grad_output.reshape(-1)))}

    def transpose(self, batch: Tensor, out: Tensor) -> None:
        with torch.cuda.device_of(out):
            self.kernels.transpose(batch, out)

    def _structure(self, job: Structure, grad_output: Tensor | None) -> Tensor:
        theta, layout = job.theta, job.layout
        out = theta.new_empty(theta.shape)
        if out.numel():
            draws = len(theta) if theta.dim() == 2 else None
            sweep = plans.sweep(layout.classes, layout.nnz, layout.widest_row, draws, self.kernels.GRAIN)
            with torch.cuda.device_of(theta):
                self.kernels.structure(job, sweep, grad_output, out)
        return out

    def _sigmoid(self, job: Sigmoid, grad_output: Tensor | None) -> Tensor:
        out = job.s.new_empty(job.s.shape)
        if out.numel():
            with torch.cuda.device_of(out):
                self.kernels.sigmoid(
                    job._replace(s=_plain_rows(job.s.reshape(-1))), grad_output, out.view(-1)
                )
        return out

    def _plan(self, shape: plans.Shape, device: torch.device, ordered: bool) -> plans.Plan:
        entry = table.find(self.tiles, architecture(device), shape.itemsize, shape.classes, self.name)
        return plans.plan(shape, entry.tile, self.kernels.GRAIN, _multiprocessors(device), ordered)


class _Elbo:
    """`jobs.ElboPasses` for at least one row."""

    def __init__(self, backend: Passes, job: Elbo) -> None:
        shape, logits = _shape(job), job.logits
        self.kernels, self.voters, self.emulated = backend.kernels, job.voters, logits.is_cpu
        self.plan = backend.plan(shape, logits.device, must_repeat() and not job.options.normalised)
        self.launches = self.kernels.elbo(job, self.plan)
        self.job = job._replace(logits=None, target=None)  # type: ignore[arg-type]
        self.contiguous = logits.is_contiguous()
        # `empty_like` is the quickest way to a fresh tensor, and these take no memory.
        self.like_result, self.like_saved, self.like_forward_scratch, self.like_backward_scratch = (
            None if size == (0,) else _one(logits.device).expand(size)
            for size in (
                _result_shape(job),
                (self.plan.saved.size,),
                (self.plan.forward_scratch,),
                (self.plan.backward_scratch,),
            )
        )

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.emulated:  # There a bad value can be refused as on the CPU.
            value_checks.checked(self.job._replace(target=target))
        result, saved = _empty_like(self.like_result), _empty_like(self.like_saved)  # type: ignore[arg-type]
        scratch = None if self.like_forward_scratch is None else _empty_like(self.like_forward_scratch)
        if guess is not None and buffer is None:
            buffer = _empty_like(logits) if self.contiguous else replay.empty_like(logits)
        self.launches.forward(
            logits, target, result, saved, scratch, None if guess is None else buffer, guess
        )
        return result, saved, buffer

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
        if evidence is not None and must_repeat():  # The kernels' sums are atomic, so their order varies.
            rule.count(Votes.read(saved, self.voters), self.job.options.layout, evidence)
            evidence = None
        scratch = None if self.like_backward_scratch is None else _empty_like(self.like_backward_scratch)
        if guess is not None:
            self.launches.backward(
                logits, target, saved, scratch, grad_output, grad_logits, None, None, guess, evidence
            )
            return {"logits": grad_logits}  # type: ignore[dict-item]

        job, plan = self.job._replace(logits=logits, target=target), self.plan
        jobs.check_saved(saved, plan.saved.size)
        found = {} if grad_logits is None or "logits" not in wanted else {"logits": grad_logits}
        found |= {name: replay.empty_like(getattr(job, name)) for name in {*wanted} - {"leak", *found}}
        nnz = job.options.layout.nnz
        tallies = saved.new_zeros(plan.copies, nnz + plans.TOTALS) if {"theta", "leak"} & {*wanted} else None
        if grad_output.dim() > 1:
            grad_output = _plain_rows(grad_output if target is None else grad_output.reshape(-1))
        outputs = found.get("logits"), found.get("target"), tallies
        self.launches.backward(logits, target, saved, scratch, grad_output, *outputs, None, evidence)
        if tallies is not None:
            if plan.copies > 1 and job.theta.dim() == 1:
                tallies = tallies.sum(0, keepdim=True)
            if "theta" in wanted:
                with torch.cuda.device_of(logits):
                    self.kernels.theta_gradient(job, plan.sweep, tallies, found["theta"])
            if "leak" in wanted:
                found["leak"] = tallies[:, nnz].sum()
        return found


class _NoRows:
    def __init__(self, backend: Passes, job: Elbo) -> None:
        self.job, self.saved_size = job, backend.saved_size(job)

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        saved = logits.new_zeros(self.saved_size, dtype=torch.float32)
        loss = math.nan if self.job.options.reduction == MEAN else 0.0
        return saved.new_full(_result_shape(self.job), loss), saved, buffer

    def backward(
        self,
        logits: Tensor,
        target: Tensor,
        saved: Tensor,
        grad_output: Tensor,
        wanted: Wanted,
        *_: Any,
        **__: Any,
    ) -> Gradients:
        return {name: replay.empty_like(getattr(self.job, name)).zero_() for name in wanted}


@cache
def _one(device: torch.device) -> Tensor:
    with lasting():
        return torch.empty((), dtype=torch.float32, device=device)


def _as_elbo(job: Product) -> Elbo:
    target: Any = None
    return Elbo(job.logits, target, job.theta, job.leak, None, LossOptions(job.layout))


def _result_shape(job: Elbo) -> tuple[int, ...]:
    if job.target is None:
        return job.logits.shape
    return () if job.options.reduction else (len(job.logits), *job.logits.shape[2:])


def _shape(job: Elbo) -> plans.Shape:
    layout = job.options.layout
    return plans.Shape(
        rows=job.rows,
        classes=layout.classes,
        nnz=layout.nnz,
        widest_row=layout.widest_row,
        itemsize=job.logits.element_size(),
        voters=job.most_voters,
        pixels=job.logits.dim() > 2,
        per_sample=job.theta.dim() == 2,
        dense=jobs.is_dense(job),
        normalised=job.options.normalised,
    )


def _plain_rows(tensor: Tensor) -> Tensor:
    return packing.plain_rows(tensor, replay.empty_like)
