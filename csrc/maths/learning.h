// How MaskingLoss learns, as masking_fast/backends/rule.py specifies it and docs/maths.md explains it.
#pragma once

#include "../problem.h"
#include "likelihood.h"

namespace mf {

constexpr float kFadeOffset = 1024.f;
constexpr float kPseudoCounts = 40.f, kTiltPseudoCounts = 2.5f;
constexpr float kLeakPseudoCounts = 100.f, kLeastLeak = 0.001f, kMostLeak = 0.3f;
constexpr float kFaint = 1e-12f, kTiny = 1e-20f;

template <class F>
MF_INLINE F eighth_power(F x) {
  F square = x * x, fourth = square * square;
  return fourth * fourth;
}

// A sample's vote for the cell [y, its label], from softmax(z)[y].
template <class F>
MF_INLINE F vote(F p) {
  return eighth_power(p);
}

// How much a sample says about the leak: its largest probability, squared. `sum` is of exp(z - max z).
template <class F>
MF_INLINE F leak_weight(F sum) {
  return 1.f / (sum * sum);
}

// Adds a sample to the `totals` of the evidence, `weight` times. Returns the weight that was used: a sample
// whose likelihood is not finite counts for nothing.
template <class F, class Totals>
MF_INLINE F count_samples(F weight, F row_sum, const Likelihood<F>& l, Totals& totals) {
  weight = select(abs(l.log) < kInfinity, weight, F(0.f));
  totals[kLeakVotes] += weighted(weight, leak_weight(row_sum) * (1.f - l.kept));
  totals[kLeakWeight] += weighted(weight, leak_weight(row_sum));
  totals[kSamples] += weight;
  return weight;
}

// What is left of the counts when `batch` more samples follow the `seen` so far.
MF_INLINE float fade(float seen, float batch) {
  return eighth_power((seen + kFadeOffset) / (seen + batch + kFadeOffset));
}

MF_INLINE float estimate_leak(float leak_votes, float weight, float prior) {
  float leak = (leak_votes + kLeakPseudoCounts * prior) / (weight + kLeakPseudoCounts);
  return min(max(leak, kLeastLeak), kMostLeak);
}

// What the update needs to know of a row.
template <class F>
struct RowCounts {
  F all, diagonal;  // votes
  F stay;           // the prior's diagonal cell
  F least_tilt;

  // The row's parts in the tilt: how much more often than the prior says a label stays.
  MF_INLINE F stayed() const { return diagonal * (1.f - stay); }
  MF_INLINE F flipped() const { return (all - diagonal) * stay; }
};

MF_INLINE float estimate_tilt(float stayed, float flipped) {
  return (stayed + kTiltPseudoCounts) / (flipped + kTiltPseudoCounts);
}

// A cell's odds are `prior` times a cell's prior plus `votes` times its votes, or on the diagonal,
// `diagonal`.
template <class F>
struct RowMix {
  F prior, votes, diagonal;
};

template <class F>
MF_INLINE RowMix<F> mix(const RowCounts<F>& row, float pooled_tilt, float mean_votes) {
  F known = row.diagonal / (row.diagonal + kFaint);
  F tilt = 1.f - known + known * max(F(pooled_tilt), row.least_tilt);
  F prior = kPseudoCounts / (1.f - row.stay + tilt * row.stay);
  F votes = known * sqrt(mean_votes / (row.all + kTiny));
  return {prior, votes, prior * tilt * row.stay + votes * row.diagonal};
}

}  // namespace mf
