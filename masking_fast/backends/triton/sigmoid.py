"""f(s), or its gradient, cell by cell."""

import triton
import triton.language as tl

from masking_fast.backends.triton import maths
from masking_fast.backends.triton.language import read, write


# Triton specialises this kernel on its pointers' alignment, so full blocks get 16-byte loads.
@triton.jit(do_not_specialize=["size"])
def tempered_sigmoid(
    s: tl.tensor,
    grad_output: tl.tensor,
    out: tl.tensor,
    size: tl.int64,
    alpha: tl.float32,
    beta: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    place = first + tl.arange(0, BLOCK)
    if first + BLOCK <= size:
        _cells(s, grad_output, out, place, tl.full((BLOCK,), True, tl.int1), alpha, beta)
    else:
        _cells(s, grad_output, out, place, place < size, alpha, beta)


@triton.jit
def _cells(
    s: tl.tensor,
    grad_output: tl.tensor,
    out: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
) -> None:
    x = (read(s + place, inside, 0.0) - alpha) / beta
    if grad_output is None:
        write(out + place, maths.sigmoid(x), inside)
    else:
        write(
            out + place, read(grad_output + place, inside, 0.0) * maths.sigmoid_derivative(x) / beta, inside
        )
