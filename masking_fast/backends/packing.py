"""Calls as the extensions take them: tuples of addresses and sizes, in the order of csrc/problem.h."""

from typing import Any

import torch
from torch import Tensor

from masking_fast.backends.jobs import Elbo, Product
from masking_fast.layout import Layout

ABSENT = (0, 0, 0)
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Held(list[Tensor]):
    """The copies that were made for a kernel to read. It must outlive the call of that kernel."""

    def room_for(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty(tensor.shape)


def address(vector: Tensor | None, held: Held) -> int:
    if vector is None:
        return 0
    if not vector.is_contiguous():
        held.append(vector := vector.contiguous())
    return vector.data_ptr()


def output(fresh: Tensor | None) -> tuple[int, int, int]:
    return ABSENT if fresh is None else (fresh.data_ptr(), _DTYPES[fresh.dtype], fresh.shape[-1])


def matrix(rows: Tensor | None, held: Held) -> tuple[int, int, int]:
    """One row or many. Rows may lie any distance apart, but each must be in one piece."""
    if rows is None:
        return ABSENT
    strides = rows.stride()
    if strides[-1] != 1 or rows.is_neg():
        held.append(rows := held.room_for(rows).copy_(rows))
        strides = rows.stride()
    return rows.data_ptr(), _DTYPES[rows.dtype], strides[0]


def support(layout: Layout) -> tuple[int, ...]:
    return layout.packed.data_ptr(), *layout[1:]


def transition(theta: Tensor, layout: Layout, held: Held) -> tuple[Any, ...]:
    return support(layout), matrix(theta, held), theta.dim() == 2


def model(call: Elbo | Product, held: Held) -> tuple[Any, ...]:
    logits, drawn = call.logits, transition(call.theta, call.layout, held)
    return logits.shape[0], matrix(logits, held), drawn, address(call.leak, held)


def elbo(call: Elbo, held: Held) -> tuple[Any, ...]:
    target, ignore_index = call.target, call.ignore_index
    hard = target is not None and target.dim() == 1
    return (
        model(call, held),
        address(target, held) if hard else 0,
        ABSENT if hard else matrix(target, held),
        address(call.weight, held),
        ignore_index is not None,
        ignore_index or 0,
        call.smoothing,
        address(call.allowed, held),
        call.alpha,
        call.beta,
        call.structure_weight,
        call.reduction,
        call.sign,
        call.learner is not None,
    )
