"""What a backward pass needs of the loss module that learns from it, and how compiled code finds that module.

A compiled graph can carry a tensor but not a module, so it carries a handle. It is never shown the module's
buffers: it would take their change between a forward and a backward pass for a fault.
"""

from secrets import randbits
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from masking_fast._base import operators


class Learner(Protocol):
    _handle: Tensor

    def _snapshot(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """s in label order and the leak, in tensors whose values learning will leave alone."""

    def _evidence(self, device: torch.device) -> Tensor:
        """The sums to which a backward pass should add its votes."""

    def _learn(self, evidence: Tensor) -> None:
        """Called once they are added."""

    def _weigh_checked(
        self, device: torch.device, labels: Any, log_p: Any, unchecked: Any, ignore_index: int, learns: bool
    ) -> tuple[Any, Any, Any]:
        """Counts a batch's checked rows if it `learns`, and gives the weights of ops/trusted.py."""


_learners: WeakValueDictionary[int, Learner] = WeakValueDictionary()


def register(learner: Learner) -> Tensor:
    number = randbits(63)  # so that a handle from another process finds nothing
    _learners[number] = learner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def find(handle: Tensor | None) -> Learner | None:
    return None if handle is None else _learners.get(handle.item())  # type: ignore[arg-type]


def _snapshot(handle: Tensor, logits: Tensor, nnz: int) -> tuple[Tensor, Tensor]:
    if (learner := find(handle)) is None:
        raise RuntimeError("this graph was traced from a loss that is gone; export it with strict=False")
    columns, leak = learner._snapshot(logits.device)
    return columns.clone(), leak.clone()  # a graph may reuse the memory of what an operator returns


# A learner's snapshot on the device of `logits`, for compiled code.
snapshot = operators.define(
    "snapshot",
    "(Tensor handle, Tensor logits, SymInt nnz) -> (Tensor, Tensor)",
    _snapshot,
    lambda handle, logits, nnz: tuple(logits.new_empty(shape, dtype=torch.float32) for shape in ([nnz], [])),
    stateful=True,
)
