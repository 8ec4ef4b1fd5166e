"""What the kernels need of Triton and it lacks."""

import inspect
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

if INTERPRETED:  # It spreads a scalar's comparison as integers, which from Triton 3.9 it refuses as a mask.
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def _splat(shape: Any, scalar: Any, splat: Any = interpreter_builder.create_splat) -> Any:
        return splat(shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    interpreter_builder.create_splat = _splat


def kernel(function: Any) -> Any:
    """`triton.jit` that never compiles again for another size or alignment: the kernels see to both."""
    parameters = inspect.signature(function).parameters
    varying = [name for name, parameter in parameters.items() if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=varying)


def options(warps: int) -> dict[str, Any]:
    """Unless told to fuse multiplies and adds, Triton 3.9 warns that the next release will not."""
    return {"num_warps": warps, "enable_fp_fusion": True}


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
def is_last(ticket: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Whether all other blocks have been here. If so, volatile loads see what they stored before."""
    tl.debug_barrier()
    return tl.atomic_add(ticket, 1.0, sem="acq_rel").to(tl.int32) == blocks - 1


@triton.jit
def index_of(packed: tl.tensor, classes: tl.tensor, nnz: tl.tensor) -> tl.tuple:
    """The parts of a packed index that kernels use, as `Cells` in layout.py orders them."""
    column_start = packed + classes + 1
    diagonal = column_start + classes + 1
    cell = diagonal + classes + nnz + nnz
    return packed, column_start, diagonal, cell, cell + nnz, cell + nnz + nnz
