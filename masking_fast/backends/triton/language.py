"""What the kernels need of Triton and it lacks."""

import inspect
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from masking_fast.sparse.layout import Cells

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def kernel(function: Any) -> Any:
    """`triton.jit` with no specialisation on the values or the alignment of its run-time arguments."""
    parameters = inspect.signature(function).parameters
    varying = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=varying)


def options(warps: int) -> dict[str, Any]:
    """Unless told to fuse multiplies and adds, Triton 3.9 warns that the next release will not."""
    return {"num_warps": warps, "enable_fp_fusion": True}


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    """A buffer that only some launches have is null in the others. With None each would compile anew."""
    return pointer.to(tl.int64) != 0


@triton.jit
def is_first_block() -> tl.tensor:
    return tl.program_id(0) + tl.program_id(1) == 0


@triton.jit
def _spread(by_row: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.ravel(tl.broadcast_to(by_row[:, None], (by_row.shape[0], LANES)))


@triton.jit
def row_max(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """From a number for each thread, where LANES threads in turn share a row. All of them get the result."""
    return _spread(tl.max(tl.reshape(x, (x.shape[0] // LANES, LANES)), 1), LANES)


@triton.jit
def row_sum(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return _spread(tl.sum(tl.reshape(x, (x.shape[0] // LANES, LANES)), 1), LANES)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """The hardware's logarithm, within 4e-7 or 3 ulp. `tl.log` takes some twenty instructions."""
    return tl.log(x) if INTERPRETED else libdevice.fast_logf(x)


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other).to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 values, rounded to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def write(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it has no bfloat16 products
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, "tf32x3")  # for float32, three products of its parts keep its precision


@triton.jit
def add(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(pointers, x, mask, sem="relaxed")


@triton.jit
def index_of(packed: tl.tensor, classes: tl.tensor, nnz: tl.tensor) -> Cells:
    """A pointer to each part of a packed index."""
    column_start = packed + classes + 1
    diagonal = column_start + classes + 1
    row_of = diagonal + classes
    place = row_of + nnz
    cell = place + nnz
    return Cells(packed, column_start, diagonal, row_of, place, cell, cell + nnz, cell + nnz + nnz)
