"""What a back end is asked to do: the arguments of each job, already checked and in their plainest form.

A kernel back end is a module with `NAME_forward(call) -> (result, saved)` and
`NAME_backward(call, saved, upstream, wanted) -> gradients` for each job, with `saved_size(call)` and, as in
rule.py, `update`.
A job's inputs come first in its tuple; `wanted` and `gradients` have one entry for each of them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from masking_fast.layout import Layout

REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}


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
    learner: Tensor | None  # a handle from masking_fast.learners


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


Call = Elbo | Product | Structure | Sigmoid
Gradients = list[Tensor | None]

# Each job's name, and how many of its first fields are inputs.
JOBS: dict[type, tuple[str, int]] = {
    Elbo: ("elbo", 5),
    Product: ("product", 3),
    Structure: ("structure", 1),
    Sigmoid: ("sigmoid", 1),
}


def check_saved(saved: Tensor, size: int) -> None:
    if saved.dtype != torch.float32 or saved.numel() != size or not saved.is_contiguous():
        raise RuntimeError(
            "a tensor saved for backward has changed its dtype or shape; check saved-tensor hooks"
        )
