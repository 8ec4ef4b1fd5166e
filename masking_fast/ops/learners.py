"""Handles by which a backward pass finds the module that learns from it.

A compiled graph can carry a tensor but not a module. It would also take a change of the module's buffers
between a forward pass and its backward pass for a fault, so it is never shown them.
"""

from secrets import randbits
from typing import Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from masking_fast._base import operators


class Learner(Protocol):
    def _snapshot(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Theta and the leak for a forward pass, in tensors that learning will leave alone."""

    def _learn(self, evidence: Tensor, backend: str) -> None:
        """Takes in the evidence of one batch."""


_learners: WeakValueDictionary[int, Learner] = WeakValueDictionary()


def register(learner: Learner) -> Tensor:
    number = randbits(63)  # so that a handle from another process finds nothing
    _learners[number] = learner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def learn(handle: Tensor, evidence: Tensor, backend: str) -> None:
    """Passes evidence on, unless the module is gone."""
    learner = _learners.get(handle.item())  # type: ignore[arg-type]
    if learner is not None:
        learner._learn(evidence, backend)


def _snapshot(handle: Tensor, logits: Tensor, nnz: int) -> tuple[Tensor, Tensor]:
    learner = _learners.get(int(handle))
    if learner is None:
        raise RuntimeError("this graph was traced from a loss that is gone; export it with strict=False")
    theta, leak = learner._snapshot(logits.device)
    return theta.clone(), leak.clone()  # a graph may reuse the memory of what an operator returns


# A learner's snapshot on the device of `logits`, for compiled code.
snapshot = operators.define(
    "snapshot",
    "(Tensor handle, Tensor logits, SymInt nnz) -> (Tensor, Tensor)",
    _snapshot,
    lambda handle, logits, nnz: tuple(logits.new_empty(shape, dtype=torch.float32) for shape in ([nnz], [])),
    stateful=True,
)
