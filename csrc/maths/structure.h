// The tempered sigmoid f(s) = sigmoid(x), x = (s - alpha) / beta, and a cell's part in the structure term:
//
//   BCE(f(s), M) = softplus(side x),   side = -1 on the mask and +1 off it
//
// Everything comes from exp(-|x|), so nothing overflows and slopes survive a saturated sigmoid.
#pragma once

#include "../problem.h"
#include "scalar.h"

namespace mf {

template <class F>
MF_INLINE F sigmoid(F x) {
  F tail = exp(-abs(x));
  return select(x < 0.f, tail, F(1.f)) / (1.f + tail);
}

template <class F>
MF_INLINE F temper(F s, Tempering t) {
  return (s - t.alpha) * (1.f / t.beta);
}

template <class F>
MF_INLINE F tempered_sigmoid(F s, Tempering t) {
  return sigmoid(temper(s, t));
}

template <class F>
MF_INLINE F tempered_sigmoid_slope(F s, Tempering t) {
  F tail = exp(-abs(temper(s, t)));
  return tail / ((1.f + tail) * (1.f + tail) * t.beta);
}

template <class F>
MF_INLINE F structure_cost(F s, F side, Tempering t) {
  F x = side * temper(s, t);
  return max(x, F(0.f)) + log1p(exp(-abs(x)));
}

template <class F>
MF_INLINE F structure_cost_slope(F s, F side, Tempering t) {
  return side * sigmoid(side * temper(s, t)) * (1.f / t.beta);
}

}  // namespace mf
