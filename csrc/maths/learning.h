// The evidence that MaskingLoss learns from. A sample with given label j votes for its true class:
//
//   vote[y] = c^2 q(y),   q(y) proportional to softmax(z)[y]^4 P(j | y),   c = max softmax(z)
//
// The part of P(j | y) that comes through s votes for cell [y, j], and the rest for the leak.
#pragma once

#include "likelihood.h"

namespace mf {

constexpr float kSharpness = 4.f;

template <class F>
MF_INLINE F sharpen(F x) {
  return (x * x) * (x * x);
}

// A source's vote before scaling, from its logit less the row's largest.
template <class F>
MF_INLINE F raw_vote(F shifted, F log_s) {
  return exp(kSharpness * shifted + log_s);
}

template <class F>
struct Ballot {
  F scale;  // turns a raw vote into a vote
  F leak;   // the vote for the leak
  F all;    // the sum of the sample's votes
};

// `sum` and `sharp_sum` add up exp(z - max z) and its sharpened form; `raw_votes` adds up the column's.
template <class F>
MF_INLINE Ballot<F> ballot(F sum, F sharp_sum, F raw_votes, const Leak& leak) {
  F all = 1.f / (sum * sum);
  F unit = all * inverse_or_zero(leak.keep * raw_votes + leak.floor * sharp_sum);
  return {unit * leak.keep, unit * leak.floor * sharp_sum, all};
}

}  // namespace mf
