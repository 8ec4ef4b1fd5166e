"""The jobs of backends/jobs.py as launches of a GPU back end's kernels.

Nothing here waits for the card or keeps memory between calls, so any stream and any CUDA graph will do.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import jobs, replay, rule, value_checks
from masking_fast.backends.gpu import plans, table
from masking_fast.backends.gpu.kernels import Backward, Forward, Kernels, Stage
from masking_fast.backends.jobs import REDUCTIONS, Call, Elbo, Gradients, Product, Sigmoid, Structure
from masking_fast.sparse.layout import Layout

_FLOAT = torch.float32
_TOGETHER, _IN_TURN = [Stage.COUNT | Stage.MIX], [Stage.COUNT, Stage.MIX]
must_repeat = torch.are_deterministic_algorithms_enabled


@cache
def card_of(device: torch.device) -> str:
    """The name by which the table knows a device."""
    if device.type != "cuda":
        return table.ANY_CARD
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


class Passes:
    """A back end, from its name in the table and its kernels."""

    empty_like = staticmethod(replay.empty_like)

    def __init__(self, name: str, kernels: Kernels, tiles: table.Table) -> None:
        self.name, self.kernels, self.tiles = name, kernels, tiles
        self._forward_plan = lru_cache(1024)(self._plan_forward)
        self._backward_plan = lru_cache(1024)(self._plan_backward)
        self._update_plan = lru_cache(1024)(partial(plans.update, grain=kernels.GRAIN))

    def saved_size(self, call: Call) -> int:
        if isinstance(call, Product):
            call = _as_elbo(call)
        return plans.saved(_shape(call)).size if isinstance(call, Elbo) else 0

    def elbo_forward(self, call: Elbo, state: rule.State | None = None) -> tuple[Tensor, Tensor]:
        """With a `state`, the first launch also takes its snapshot, into `call.theta` and `call.leak`."""
        return self._forward(call, () if call.reduction else call.logits.shape[:1], state)

    def product_forward(self, call: Product) -> tuple[Tensor, Tensor]:
        return self._forward(_as_elbo(call), call.logits.shape, None)

    def elbo_backward(
        self,
        call: Elbo,
        saved: Tensor,
        grad_output: Tensor,
        wanted: Sequence[bool],
        room: Tensor | None = None,
    ) -> Gradients:
        call, shape = _in_one_piece(call), _shape(call)
        logits, pitch = call.logits, shape.nnz + rule.TOTALS
        if shape.rows == 0:
            zeros: Gradients = [x.new_zeros(x.shape) if x is not None else x for x in _those(call, wanted)]
            return [*zeros, saved.new_zeros(pitch)] if shape.learns else zeros

        tallied = shape.learns or wanted[2] or wanted[3]
        ordered = tallied and not shape.per_sample and must_repeat()
        plan = self._backward_plan(shape, logits.device, logits.itemsize, ordered)
        jobs.check_saved(saved, plan.saved.size)
        gradients = [
            room if room is not None or not wanted[0] else self.empty_like(logits),
            self.empty_like(call.target) if wanted[1] else None,
            self.empty_like(call.theta) if wanted[2] else None,
        ]
        scratch = tallies = leak = None
        if shape.dense:
            scratch = saved.new_empty(plan.grid.blocks * plan.grid.height * plan.planes * shape.classes)
        if shape.learns and not ordered:
            # Zeroed by the forward pass, which spares a launch. Only the first backward pass learns.
            tallies = saved.data[plans.HEADER : plans.HEADER + plan.copies * pitch]
        elif tallied:
            tallies = saved.new_zeros(plan.copies * pitch)

        grad_output = _rows(grad_output) if grad_output.dim() == 2 else grad_output
        work = Backward(call, plan, saved, scratch, grad_output, gradients[0], gradients[1], tallies)
        with torch.cuda.device_of(logits):
            (self.kernels.dense_backward if shape.dense else self.kernels.hard_backward)(work)
            if tallies is not None:
                if plan.copies > 1 and not shape.per_sample:
                    tallies = tallies.view(-1, pitch).sum(0)
                if gradients[2] is not None:
                    self.kernels.theta_gradient(call, plan.sweep, tallies, gradients[2])
                if shape.learns:
                    return [*gradients, None, None, tallies]
                leak = tallies[shape.nnz :: pitch].sum() if wanted[3] else None
        return [*gradients, leak, None]

    def product_backward(
        self, call: Product, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        as_elbo = wanted[0], False, wanted[1], wanted[2], False
        logits, _, theta, leak, _ = self.elbo_backward(_as_elbo(call), saved, grad_output, as_elbo)
        return [logits, theta, leak]

    def structure_forward(self, call: Structure) -> tuple[Tensor, Tensor]:
        return self._structure(call, None), call.theta.new_empty(0, dtype=_FLOAT)

    def structure_backward(
        self, call: Structure, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        return [self._structure(call, _rows(grad_output))]

    def sigmoid_forward(self, call: Sigmoid) -> tuple[Tensor, Tensor]:
        return self._sigmoid(call, None), call.s.new_empty(0, dtype=_FLOAT)

    def sigmoid_backward(
        self, call: Sigmoid, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        return [self._sigmoid(call, _rows(grad_output.reshape(-1)))]

    def update(self, state: rule.State, layout: Layout, evidence: Tensor) -> None:
        sweep = self._update_plan(layout.classes, layout.nnz, layout.widest_row)
        scratch = evidence.new_empty(layout.classes + 3 * sweep.parts)
        with torch.cuda.device_of(evidence):
            for stages in _TOGETHER if sweep.parts == 1 else _IN_TURN:
                self.kernels.update(state, layout, evidence, sweep, scratch, stages)

    def transpose(self, batch: Tensor, out: Tensor) -> None:
        with torch.cuda.device_of(out):
            self.kernels.transpose(batch, out)

    def _forward(self, call: Elbo, size: Sequence[int], state: rule.State | None) -> tuple[Tensor, Tensor]:
        call, shape = _in_one_piece(call), _shape(call)
        logits, leak, fixed_leak = call.logits, call.leak if state is None else state.leak, 0.0
        if shape.rows == 0:
            nothing = math.nan if call.reduction == REDUCTIONS["mean"] else 0.0
            saved = logits.new_zeros(plans.saved(shape).size, dtype=_FLOAT)
            return saved.new_full(size, nothing), saved
        if logits.is_cpu:  # an emulator, where a bad value can be refused as on the CPU
            value_checks.checked(call._replace(leak=leak))
        if state is None and leak is not None and leak.is_cpu and not leak.requires_grad:
            fixed_leak, leak = leak.item(), None

        plan = self._forward_plan(shape, logits.device, logits.itemsize)
        saved = logits.new_empty(plan.saved.size, dtype=_FLOAT)
        scratch, result = saved.new_empty(plan.scratch.size), saved.new_empty(size)
        odds = None if state is None else state.odds
        work = Forward(call, plan, saved, scratch, result, leak, fixed_leak, odds)
        with torch.cuda.device_of(logits):
            (self.kernels.dense_forward if shape.dense else self.kernels.hard_forward)(work)
        return result, saved

    def _structure(self, call: Structure, grad_output: Tensor | None) -> Tensor:
        theta, layout = _rows(call.theta), call.layout
        out = theta.new_empty(theta.shape)
        if out.numel():
            draws = len(theta) if theta.dim() == 2 else None
            sweep = plans.sweep(layout.classes, layout.nnz, layout.widest_row, draws, self.kernels.GRAIN)
            with torch.cuda.device_of(theta):
                self.kernels.structure(call._replace(theta=theta), sweep, grad_output, out)
        return out

    def _sigmoid(self, call: Sigmoid, grad_output: Tensor | None) -> Tensor:
        out = call.s.new_empty(call.s.shape)
        if out.numel():
            with torch.cuda.device_of(out):
                self.kernels.sigmoid(call._replace(s=_rows(call.s.reshape(-1))), grad_output, out.view(-1))
        return out

    def _entry(self, shape: plans.Shape, device: torch.device, itemsize: int) -> table.Entry:
        return table.find(self.tiles, card_of(device), itemsize, shape.classes, self.name)

    def _plan_forward(self, shape: plans.Shape, device: torch.device, itemsize: int) -> plans.ForwardPlan:
        return plans.forward(shape, self._entry(shape, device, itemsize).forward, self.kernels.GRAIN)

    def _plan_backward(
        self, shape: plans.Shape, device: torch.device, itemsize: int, ordered: bool
    ) -> plans.BackwardPlan:
        return plans.backward(
            shape, self._entry(shape, device, itemsize).backward, self.kernels.GRAIN, ordered
        )


def _as_elbo(call: Product) -> Elbo:
    logits, theta, leak, layout = call
    target: Any = None
    return Elbo(logits, target, theta, leak, None, layout, None, 0.0, 1.0, 0.0, None, 0.0, 0, 1.0, None)


def _shape(call: Elbo) -> plans.Shape:
    layout, target = call.layout, call.target
    dense = target is None or target.dim() == 2 or call.smoothing != 0
    sizes = call.logits.shape[0], layout.classes, layout.nnz, layout.widest_row
    return plans.Shape(*sizes, call.theta.dim() == 2, dense, call.learner is not None)


def _those(call: Any, wanted: Sequence[bool]) -> Gradients:
    return [x if want else None for x, want in zip(call, wanted, strict=False)]


def _rows(tensor: Any) -> Any:
    """One row or many, or None. Rows may lie any distance apart, but each must be in one piece."""
    if tensor is None or (tensor.stride(-1) == 1 and not tensor.is_neg()):
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def _in_one_piece(call: Elbo) -> Elbo:
    logits, target, theta, leak, weight = call[:5]
    return Elbo(_rows(logits), _rows(target), _rows(theta), leak, _rows(weight), *call[5:])
