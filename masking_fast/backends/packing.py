"""Calls as the extensions take them: tuples of addresses and sizes, in the order of csrc/problem.h."""

from typing import Any

import torch
from torch import Tensor

from masking_fast.backends.jobs import Elbo, Product
from masking_fast.sparse.layout import Layout

ABSENT = (0, 0, 0)
_LIKELY_REAL = 2**40  # No offset is as large, and most addresses are, which spares them the check.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Held(list[Tensor]):
    """The copies that were made for a kernel to read. It must outlive the call of that kernel."""

    def room_for(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty(tensor.shape)


def address(vector: Tensor | None, held: Held) -> int:
    if vector is None:
        return 0
    pointer = _pointer(vector)
    if not vector.is_contiguous() or vector.is_neg():
        held.append(vector := vector.resolve_neg().contiguous())
        return vector.data_ptr()
    return pointer


def output(fresh: Tensor | None) -> tuple[int, int, int]:
    return ABSENT if fresh is None else (fresh.data_ptr(), _DTYPES[fresh.dtype], fresh.shape[-1])


def matrix(rows: Tensor | None, held: Held) -> tuple[int, int, int]:
    """One row or many. Rows may lie any distance apart, but each must be in one piece."""
    if rows is None:
        return ABSENT
    pointer, strides = _pointer(rows), rows.stride()
    if strides[-1] != 1 or rows.is_neg():
        held.append(rows := held.room_for(rows).copy_(rows))
        pointer, strides = rows.data_ptr(), rows.stride()
    return pointer, _DTYPES[rows.dtype], strides[0]


def _pointer(tensor: Tensor) -> int:
    """A kernel would take a null pointer for an absent input, or follow it. A view adds its offset to one."""
    pointer = tensor.data_ptr()
    if pointer < _LIKELY_REAL and tensor.numel() and pointer == tensor.storage_offset() * tensor.itemsize:
        raise ValueError(
            f"an input of shape {list(tensor.shape)} has no memory, as a parameter that FSDP has freed"
        )
    return pointer


def matrices(batch: Tensor, out: Tensor) -> tuple[int, ...]:
    return _pointer(batch), out.data_ptr(), batch.itemsize, *batch.shape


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
