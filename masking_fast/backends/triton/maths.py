"""The per-row formulas, as csrc/maths derives them."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # a shift is never -inf, so that x - shift is never NaN
LOG_SLOPE_CAP = tl.constexpr(80.0)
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


@triton.jit
def eighth_power(x: tl.tensor) -> tl.tensor:
    square = x * x
    fourth = square * square
    return fourth * fourth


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
def leak_terms(leak: tl.tensor, classes: tl.tensor) -> tl.tuple:
    count = classes.to(tl.float32)
    return 1.0 / count, 1.0 - leak, log1p(-leak), tl.log(leak) - tl.log(count)


@triton.jit
def likelihood(
    row_total: tl.tensor, column_shift: tl.tensor, column_total: tl.tensor, leak: tl.tuple
) -> tl.tuple:
    """ln P, the part of P that came through s, and the slope of ln P in the leak."""
    uniform, keep, log_keep, log_floor = leak
    log_emitted = column_shift + (tl.log(column_total) - tl.log(row_total))
    shift = tl.maximum(tl.maximum(log_emitted + log_keep, log_floor), LOWEST)
    emitted = tl.exp(log_emitted - shift)
    total = keep * emitted + tl.exp(log_floor - shift)
    inverse = inverse_or_zero(total)
    leak_slope = (uniform * tl.exp(tl.minimum(-shift, LOG_SLOPE_CAP)) - emitted) * inverse
    return shift + tl.log(total), keep * emitted * inverse, leak_slope


@triton.jit
def evidence(weight: tl.tensor, row_total: tl.tensor, log_p: tl.tensor, kept: tl.tensor) -> tl.tuple:
    """What samples add to the totals: the leak's votes, their weight, and the samples that count."""
    weight = tl.where(tl.abs(log_p) < INFINITY, weight, 0.0)
    sureness = 1.0 / (row_total * row_total)
    return weighted(weight, sureness * (1.0 - kept)), weighted(weight, sureness), weight


# The tempered sigmoid and the structure term take x = (s - alpha) / beta, and all come from exp(-|x|).


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    tail = tl.exp(-tl.abs(x))
    return tl.where(x < 0.0, tail, 1.0) / (1.0 + tail)


@triton.jit
def sigmoid_slope(x: tl.tensor) -> tl.tensor:
    tail = tl.exp(-tl.abs(x))
    return tail / ((1.0 + tail) * (1.0 + tail))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x)))
