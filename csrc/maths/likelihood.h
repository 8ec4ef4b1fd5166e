// The likelihood of a given label j, and its derivatives.
//
//   P = (1 - leak) A + leak / C,   A = sum over j's sources y of s[y, j] softmax(z)[y]
//
// With kept = (1 - leak) A / P and share[y] = s[y, j] softmax(z)[y] / A:
//
//   d ln P / d z[y]        = kept (share[y] - softmax(z)[y])
//   d ln P / d ln s[y, j]  = kept share[y]
//   d ln P / d leak        = (1 / C - A) / P
#pragma once

#include "scalar.h"

namespace mf {

// ln sum exp(x), as shift + ln(sum). The two stay apart: added, logits of 1e4 would cost three digits.
template <class F>
struct LogSum {
  F shift = kLowest;  // never -inf, so that x - shift is -inf and not NaN where x is -inf
  F sum = 0.f;
};

template <class F>
MF_INLINE LogSum<F> merge(LogSum<F> a, LogSum<F> b) {
  F shift = max(a.shift, b.shift);
  return {shift, a.sum * exp(a.shift - shift) + b.sum * exp(b.shift - shift)};
}

// 1 / x, or 0 for an empty sum: what cannot happen sends no gradient.
template <class F>
MF_INLINE F inverse_or_zero(F x) {
  return select(x == 0.f, F(0.f), 1.f / x);
}

struct Leak {
  float uniform, keep, floor, log_keep, log_floor;

  MF_INLINE Leak(float leak, float classes)
      : uniform(1.f / classes),
        keep(1.f - leak),
        floor(leak / classes),
        log_keep(log1p(-leak)),
        log_floor(log(leak) - log(classes)) {}

  // P, from A.
  template <class F>
  MF_INLINE F mixed(F emitted) const {
    return keep * emitted + floor;
  }
};

template <class F>
struct Likelihood {
  F log;         // ln P
  F kept;        // the part of P that came through s
  F leak_slope;  // d ln P / d leak
};

// With no leak its slope is 1 / (C P), which overflows long before ln P does. It is capped at e^80.
constexpr float kLogSlopeCap = 80.f;

// In log space. `column` sums exp(z[y] - row.shift + ln s[y, j]) over the sources.
template <class F>
MF_INLINE Likelihood<F> likelihood(LogSum<F> row, LogSum<F> column, const Leak& leak) {
  F log_emitted = column.shift + (log(column.sum) - log(row.sum));
  F shift = max(max(log_emitted + leak.log_keep, F(leak.log_floor)), F(kLowest));
  F emitted = exp(log_emitted - shift);
  F total = leak.keep * emitted + exp(leak.log_floor - shift);
  F inverse = inverse_or_zero(total);
  return {shift + log(total), leak.keep * emitted * inverse,
          (leak.uniform * exp(min(-shift, F(kLogSlopeCap))) - emitted) * inverse};
}

// Above this, terms of A that underflowed are too small to show in P.
constexpr float kLinearLimit = 1e-25f;

// The same from A itself, where P is at least kLinearLimit.
template <class F>
MF_INLINE Likelihood<F> likelihood(F emitted, const Leak& leak) {
  F total = leak.mixed(emitted);
  F inverse = 1.f / total;
  return {log(total), leak.keep * emitted * inverse, (leak.uniform - emitted) * inverse};
}

// weight * ln P, where a label with no weight adds nothing even if it is impossible.
template <class F>
MF_INLINE F weighted(F weight, F log_likelihood) {
  return select(weight == 0.f, F(0.f), weight * log_likelihood);
}

}  // namespace mf
