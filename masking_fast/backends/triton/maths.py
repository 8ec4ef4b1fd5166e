"""The per-row formulas, as csrc/maths derives them."""

from typing import NamedTuple

import triton
import triton.language as tl

from masking_fast.backends.triton.language import log, row_max, row_sum

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # a shift is never -inf, so that x - shift is never NaN
LOG_GRAD_CAP = tl.constexpr(80.0)  # with no leak, the derivative in it is 1 / (C P), which would overflow
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions. `tl.exp` takes five, to keep results under 1e-38."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def inverse_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(x == 0.0, 0.0, 1.0 / x)


@triton.jit
def weighted(weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """A product that is 0 where the weight is, even if x is not finite."""
    return tl.where(weight == 0.0, 0.0, weight * x)


# A sum of exponentials is a pair: exp(shift) * total.


@triton.jit
def no_sums(HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return tl.full((HEIGHT, WIDTH), LOWEST, tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)


@triton.jit
def include(shift: tl.tensor, total: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Adds exp(x) to each sum, with one exponential."""
    ratio = tl.exp(-tl.abs(x - shift))
    return tl.maximum(x, shift), tl.where(x > shift, total * ratio + 1.0, total + ratio)


@triton.jit
def join(shift: tl.tensor, total: tl.tensor) -> tl.tuple:
    """One sum from each row of sums."""
    top = tl.max(shift, 1)
    return top, tl.sum(total * tl.exp(shift - top[:, None]), 1)


@triton.jit
def join_lanes(shift: tl.tensor, total: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """`join`, for a sum in each thread."""
    top = row_max(shift, LANES)
    return top, row_sum(total * tl.exp(shift - top), LANES)


class Leak(NamedTuple):
    uniform: tl.tensor  # 1 / C
    keep: tl.tensor  # 1 - leak
    floor: tl.tensor  # leak / C
    log_keep: tl.tensor
    log_floor: tl.tensor


@triton.jit
def leak_terms(leak: tl.tensor, classes: tl.tensor) -> Leak:
    count = classes.to(tl.float32)
    return Leak(1.0 / count, 1.0 - leak, leak / count, log1p(-leak), tl.log(leak) - tl.log(count))


@triton.jit
def likelihood(
    row_total: tl.tensor, column_shift: tl.tensor, column_total: tl.tensor, leak: Leak
) -> tl.tuple:
    """ln P, the part of P that came through s, and the derivative of ln P in the leak."""
    log_emitted = column_shift + (log(column_total) - log(row_total))
    shift = tl.maximum(tl.maximum(log_emitted + leak.log_keep, leak.log_floor), LOWEST)
    emitted = tl.exp(log_emitted - shift)
    total = leak.keep * emitted + tl.exp(leak.log_floor - shift)
    inverse = inverse_or_zero(total)
    grad_leak = (leak.uniform * tl.exp(tl.minimum(-shift, LOG_GRAD_CAP)) - emitted) * inverse
    return shift + log(total), leak.keep * emitted * inverse, grad_leak


# The tempered sigmoid and the structure term take x = (s - alpha) / beta, and all come from exp(-|x|).


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    tail = tl.exp(-tl.abs(x))
    return tl.where(x < 0.0, tail, 1.0) / (1.0 + tail)


@triton.jit
def sigmoid_derivative(x: tl.tensor) -> tl.tensor:
    tail = tl.exp(-tl.abs(x))
    return tail / ((1.0 + tail) * (1.0 + tail))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x)))
