"""What a back end is asked to do: the arguments of each job, already checked and in their plainest form.

A kernel back end is a module, or on a GPU the `Passes` of gpu/passes.py. For each job it has
`NAME_forward(call) -> (result, saved)` and `NAME_backward(call, saved, grad_output, wanted) -> gradients`. It
also has `saved_size(call)`, `update` as in rule.py, and a `transpose` for planes.py.
A job's inputs come first in its tuple; `wanted` and `gradients` have one entry for each of them.
head.py builds the job `Head` on any of them. For that each has `empty_like`, and its `elbo_backward` takes a
fifth argument: room that it may use for the gradient in the logits.
"""

from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from masking_fast.sparse.layout import Layout

REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}
CHANGED_BY_HOOKS = "a tensor saved for backward has changed its dtype or shape; check saved-tensor hooks"


class Elbo(NamedTuple):
    """`sign` times the loss. With a `learner`, backward also yields the batch's evidence, as a last item."""

    logits: Tensor  # [B, C]
    target: Tensor  # [B] int64, or [B, C]
    theta: Tensor  # [nnz] or [B, nnz]
    leak: Tensor | None  # []; a constant stays on the CPU, wherever the logits are
    weight: Tensor | None  # [C]
    layout: Layout
    allowed: Tensor | None  # [nnz] bool: the mask, within a wider support
    alpha: float
    beta: float
    structure_weight: float
    ignore_index: int | None
    smoothing: float
    reduction: int
    sign: float
    learner: Tensor | None  # a handle from masking_fast.ops.learners


class Head(NamedTuple):
    """An `Elbo` whose logits are `F.linear` of its first three fields, which share a dtype."""

    features: Tensor  # [B, D]
    head_weight: Tensor  # [C, D]
    head_bias: Tensor | None  # [C]
    target: Tensor
    theta: Tensor
    leak: Tensor | None
    weight: Tensor | None
    layout: Layout
    allowed: Tensor | None
    alpha: float
    beta: float
    structure_weight: float
    ignore_index: int | None
    smoothing: float
    reduction: int
    sign: float
    learner: Tensor | None
    foresight: int  # a bit for each input, set if a backward pass may ask for its gradient

    @classmethod
    def of(cls, operands: tuple[Tensor, Tensor, Tensor | None], loss: Elbo) -> "Head":
        inputs = *operands, *loss[1:5]
        takes = [x is not None and x.requires_grad and torch.is_grad_enabled() for x in inputs]
        fields: Any = *operands, *loss[1:], sum(int(want) << bit for bit, want in enumerate(takes))
        return cls(*fields)

    def foreseen(self) -> list[bool]:
        return [bool(self.foresight >> bit & 1) for bit in range(7)]

    def rows(self, logits: Tensor, rows: slice) -> Elbo:
        """The loss of some rows, given their logits."""
        theta = self.theta[rows] if self.theta.dim() == 2 else self.theta
        return Elbo(logits, self.target[rows], theta, *self[5:-1])

    def unfused(self) -> Elbo:
        return Elbo(torch.nn.functional.linear(*self[:3]), *self[3:-1])


class Product(NamedTuple):
    logits: Tensor
    theta: Tensor
    leak: Tensor | None
    layout: Layout


class Structure(NamedTuple):
    theta: Tensor
    layout: Layout
    alpha: float
    beta: float


class Sigmoid(NamedTuple):
    s: Tensor
    alpha: float
    beta: float


Call = Elbo | Head | Product | Structure | Sigmoid
LOSSES = (Elbo, Head)
Gradients = list[Tensor | None]

# Each job's name, and how many of its first fields are inputs.
JOBS: dict[type, tuple[str, int]] = {
    Elbo: ("elbo", 5),
    Head: ("head", 7),
    Product: ("product", 3),
    Structure: ("structure", 1),
    Sigmoid: ("sigmoid", 1),
}


def learns(call: Call) -> TypeGuard[Elbo | Head]:
    return isinstance(call, LOSSES) and call.learner is not None


def check_saved(saved: Tensor, size: int, dtype: torch.dtype = torch.float32) -> None:
    if saved.dtype != dtype or saved.numel() != size or not saved.is_contiguous():
        raise RuntimeError(CHANGED_BY_HOOKS)
