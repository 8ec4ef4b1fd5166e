"""Jobs as the extensions take them: tuples of addresses and sizes, in the order of csrc/fields.h."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from masking_fast.backends.jobs import Elbo, Job, Product, inputs_of
from masking_fast.sparse.layout import Layout

ABSENT = (0, 0, 0)
_LIKELY_REAL = 2**40  # No offset is as large, and most addresses are, which spares them the check.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

AnyJob = TypeVar("AnyJob", bound=Job)


def plain(job: AnyJob, empty_like: Callable[[Tensor], Tensor]) -> AnyJob:
    """The job itself, or a copy of it in which `plain_rows` holds of every input."""
    inputs = inputs_of(job).items()
    copies: Any = {name: own for name, x in inputs if (own := plain_rows(x, empty_like)) is not x}
    return job._replace(**copies) if copies else job  # type: ignore[return-value]


def plain_rows(tensor: Any, empty_like: Callable[[Tensor], Tensor]) -> Any:
    """The tensor itself, or a copy, such that each row is in one piece. Rows may lie any distance apart."""
    if tensor is None:
        return None
    _require_memory(tensor)
    rows_apart = tensor.dim() == 2 and tensor.is_floating_point()
    whole = tensor.is_contiguous() or (rows_apart and tensor.stride(1) == 1)
    return tensor if whole and not tensor.is_neg() else empty_like(tensor).copy_(tensor.detach())


def _require_memory(tensor: Tensor) -> None:
    """A kernel would take a null pointer for an absent input, or follow it. A view adds its offset to one."""
    pointer = tensor.data_ptr()
    if pointer < _LIKELY_REAL and tensor.numel() and pointer == tensor.storage_offset() * tensor.itemsize:
        raise ValueError(
            f"an input of shape {list(tensor.shape)} has no memory, as a parameter that FSDP has freed"
        )


# All below take plain tensors, which must outlive the kernel's use of their addresses.


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def matrix(rows: Tensor | None) -> tuple[int, int, int]:
    return ABSENT if rows is None else (rows.data_ptr(), _DTYPES[rows.dtype], rows.stride(0))


def matrices(batch: Tensor, out: Tensor) -> tuple[int, ...]:
    _require_memory(batch)
    return batch.data_ptr(), out.data_ptr(), batch.itemsize, *batch.shape


def support(layout: Layout) -> tuple[int, ...]:
    return layout.packed.data_ptr(), layout.classes, layout.nnz, layout.widest_row, layout.widest_column


def transition(theta: Tensor, layout: Layout, normalised: bool = False) -> tuple[Any, ...]:
    return support(layout), matrix(theta), theta.dim() == 2, normalised


def product(job: Product) -> tuple[Any, ...]:
    return len(job.logits), 1, matrix(job.logits), transition(job.theta, job.layout), address(job.leak)


def elbo(job: Elbo) -> tuple[Any, ...]:
    target, options = job.target, job.options
    hard = target is not None and not target.is_floating_point()
    drawn = transition(job.theta, options.layout, options.normalised)
    return (
        (job.rows, job.pixels, matrix(job.logits), drawn, address(job.leak)),
        address(target) if hard else 0,
        ABSENT if hard else matrix(target),
        address(job.weight),
        options.ignore_index is not None,
        options.ignore_index or 0,
        options.smoothing,
        address(options.allowed),
        options.alpha,
        options.beta,
        options.structure_weight,
        options.reduction,
        options.sign,
        job.voter_stride if options.votes else 0,
    )
