"""Trains the heads of all folds side by side, and picks their penalty."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from masking_fast._base.errors import InputError
from masking_fast.io.answers import UNCHECKED
from masking_fast.loss import MaskingLoss
from masking_fast.mask import Classes, Mask

FEWEST_STEPS, MOST_STEPS, EPOCHS = 150, 600, 30
BATCH, FEWEST_EPOCHS = 256, 3  # Batches grow, so that a large set has these epochs in its steps.
TRAVEL = 60.0  # Adam's first rate times the steps
FIRST_PENALTY, PENALTY_FACTOR, MOST_MOVES = 0.1, 3.0, 4
CHUNK = 4096  # rows


class Head(NamedTuple):
    weight: Tensor  # [D, outputs]
    bias: Tensor  # [outputs]


class Rows:
    """Features as if centred, and scaled to a mean squared length of 1. Sparse ones stay sparse."""

    def __init__(self, table: Any) -> None:
        self.table, (self.count, self.width) = table, table.shape
        blocks = [slice(top, top + CHUNK) for top in range(0, self.count, CHUNK)]
        self.centre = (
            sum(np.asarray(table[rows].astype(float).sum(0)).ravel() for rows in blocks) / self.count
        )
        if sparse.issparse(table):
            squares = table.astype(float).power(2).sum() - self.count * self.centre @ self.centre
        else:
            squares = sum(np.square(table[rows] - self.centre).sum() for rows in blocks)
        self.length = math.sqrt(max(squares, 0) / self.count) or 1.0
        if not math.isfinite(self.length):
            raise InputError("X has values whose squares overflow: scale it down")
        # A dense table is centred before it is rounded. A sparse one is centred through the bias.
        self.shift = torch.from_numpy(self.centre / self.length * sparse.issparse(table)).float()
        if sparse.issparse(table):
            self.table = (table / self.length).astype(np.float32).tocsr()
        else:
            self.table = torch.empty(table.shape, dtype=torch.float32)
            for rows in blocks:
                self.table[rows] = torch.from_numpy((table[rows] - self.centre) / self.length)

    def take(self, rows: Tensor) -> Any:
        return self.table[rows] if isinstance(self.table, Tensor) else self.table[rows.numpy()]

    def logits(self, batch: Any, head: Head) -> Tensor:
        return _product(batch, head.weight).add_(head.bias - self.shift @ head.weight)

    def gradient(self, batch: Any, grad_logits: Tensor) -> Head:
        grad_bias = grad_logits.sum(0)
        return Head(_product(batch.T, grad_logits).addr_(self.shift, grad_bias, alpha=-1), grad_bias)

    def chunks(self, head: Head) -> Iterator[tuple[Tensor, Tensor]]:
        """All rows' numbers and logits, a few at a time."""
        return ((rows, self.logits(self.take(rows), head)) for rows in torch.arange(self.count).split(CHUNK))

    def unscaled(self, head: Head) -> tuple[np.ndarray, np.ndarray]:
        """The `[C, D]` weight and the bias that give the head's logits from the features as they came."""
        weight = head.weight.T.double().numpy() / self.length
        return weight, head.bias.double().numpy() - weight @ self.centre


def _product(table: Any, dense: Tensor) -> Tensor:
    return table @ dense if isinstance(table, Tensor) else torch.from_numpy(table @ dense.numpy())


class Problem(NamedTuple):
    rows: Rows
    given: Tensor
    checked: Tensor | None
    mask: Mask | Classes
    fold: Tensor  # of each row
    folds: int
    steps: int
    seed: int

    @classmethod
    def of(
        cls,
        rows: Rows,
        given: Tensor,
        checked: Tensor | None,
        mask: Mask | Classes,
        folds: int,
        steps: int | None,
        seed: int,
    ) -> "Problem":
        """Each fold gets its share of each label, and of the checked rows."""
        order = torch.randperm(rows.count, generator=torch.Generator().manual_seed(seed))
        kind = given if checked is None else given.where(checked == UNCHECKED, -1 - checked)
        order = order[kind[order].argsort(stable=True)]
        steps = steps or min(max(EPOCHS * rows.count // BATCH, FEWEST_STEPS), MOST_STEPS)
        return cls(rows, given, checked, mask, order.argsort() % folds, folds, steps, seed)


class Fit(NamedTuple):
    penalty: float
    head: Head  # trained on all rows
    held_out: Tensor  # [N, C]: each row's logits from the head that did not train on it
    criterion: MaskingLoss
    loss: float  # of those logits


def train(
    problem: Problem, outputs: int, penalty: float, loss_of: Callable[[Tensor, Tensor], Tensor]
) -> Head:
    """Adam, at a rate that falls to zero. `loss_of` takes a batch's logits and row numbers."""
    rows, steps, generator = problem.rows, problem.steps, torch.Generator().manual_seed(problem.seed)
    head = Head(*(torch.zeros(shape, dtype=torch.float32) for shape in [(rows.width, outputs), (outputs,)]))
    groups: Any = [
        {"params": [head.weight], "weight_decay": 2 * penalty / rows.count},
        {"params": [head.bias]},
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    size = min(max(BATCH, FEWEST_EPOCHS * rows.count // MOST_STEPS), rows.count)
    epochs = [torch.randperm(rows.count, generator=generator) for _ in range(0, steps * size, rows.count)]
    for step, numbers in enumerate(torch.cat(epochs)[: steps * size].split(size)):
        for group in optimizer.param_groups:
            group["lr"] = TRAVEL / max(steps, FEWEST_STEPS) * (1 - step / steps)
        batch = rows.take(numbers)
        logits = rows.logits(batch, head).requires_grad_()
        loss_of(logits, numbers).backward()
        head.weight.grad, head.bias.grad = rows.gradient(batch, logits.grad)  # type: ignore[arg-type]
        optimizer.step()
    optimizer.zero_grad()
    return head


def cross_validate(problem: Problem, penalty: float) -> Fit:
    """One head leaves out each fold, and a last one leaves out nothing. They share a transition."""
    criterion, heads = MaskingLoss(problem.mask, sync=False), problem.folds + 1
    classes = criterion.mask.num_classes

    def loss_of(logits: Tensor, rows: Tensor) -> Tensor:
        left_out = problem.fold[rows, None] == torch.arange(heads)
        labels = (
            x[rows, None].masked_fill(left_out, UNCHECKED).flatten()
            for x in (problem.given, problem.checked)
            if x is not None
        )
        return criterion(logits.view(-1, classes), *labels)

    both = train(problem, heads * classes, penalty / heads, loss_of)
    held_out = torch.cat(
        [
            logits.view(len(rows), heads, classes)[torch.arange(len(rows)), problem.fold[rows]]
            for rows, logits in problem.rows.chunks(both)
        ]
    )
    # Not `criterion`: it may blur its transition, and then favours the most confident head.
    judge = MaskingLoss(criterion.support, transition=criterion.transition(), learn=False, sync=False)
    loss = judge.eval()(held_out, problem.given, problem.checked).item()
    return Fit(penalty, Head(both.weight[:, -classes:], both.bias[-classes:]), held_out, criterion, loss)


def search_penalty(problem: Problem) -> Fit:
    """Raises the penalty, or else lowers it, for as long as the held-out loss falls."""
    best = first = cross_validate(problem, FIRST_PENALTY)
    for factor in (PENALTY_FACTOR, 1 / PENALTY_FACTOR):
        for _ in range(MOST_MOVES):
            if not (fit := cross_validate(problem, best.penalty * factor)).loss < best.loss:
                break
            best = fit
        if best is not first:
            break
    return best
