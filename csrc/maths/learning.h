// A row's vote, and what it adds to the evidence. masking_fast/backends/rule.py specifies both, and holds
// the rest of the learning rule, which no kernel needs.
#pragma once

#include "../problem.h"
#include "likelihood.h"

namespace mf {

// `row_sum` is that of exp(z - max z), and `l` is the likelihood of the label.
MF_INLINE Vote vote_of(int32_t label, int32_t top, float weight, float row_sum, const Likelihood<float>& l) {
  if (!(abs(l.log) < kInfinity && weight > 0)) return {};
  return {label, top, 1.f / row_sum, 1.f - l.kept, weight};
}

// The first place of [begin, end) whose source is at least `y`. The places are those of one column.
MF_INLINE int32_t first_from(const Layout& support, int32_t begin, int32_t end, int32_t y) {
  if (end - begin == support.classes) return begin + y;
  while (begin < end) {
    int32_t middle = begin + (end - begin) / 2;
    if (support.source[middle] < y) begin = middle + 1;
    else end = middle;
  }
  return begin;
}

// Spreads the labels that fall off a row of the support over its two buckets.
constexpr uint32_t kHashFactor = 0x61C88647;

// The sums that every vote adds to, which end the evidence.
enum EvidenceTotal : int { kLeakVotes, kLeakWeight, kSamples, kTotals };

MF_INLINE float* totals_of(const Evidence& evidence, const Layout& support) {
  return evidence.sums + support.nnz + 3 * support.classes;
}

// Calls add(address, x) for each sum that the vote adds to, but for the totals, which it adds to `totals`.
template <class Add, class Totals>
MF_INLINE void count(const Vote& vote, const Layout& support, const Evidence& evidence, Add add,
                     Totals& totals) {
  if (vote.weight == 0) return;
  float strength = vote.weight, sureness = vote.weight * vote.probability * vote.probability;
  for (int i = 0; i < evidence.sharpness; ++i) strength *= vote.probability;
  int32_t begin = support.column_start[vote.label], end = support.column_start[vote.label + 1];
  int32_t place = first_from(support, begin, end, vote.top);
  bool stored = place < end && support.source[place] == vote.top;
  uint32_t bucket = uint32_t(vote.label) * (2 * uint32_t(vote.top) + 1) * kHashFactor >> 31;
  float *off_support = evidence.sums + support.nnz, *squares = off_support + 2 * support.classes;
  add(stored ? evidence.sums + support.cell[place] : off_support + 2 * vote.top + bucket, strength);
  add(squares + vote.top, strength * strength);
  totals[kLeakVotes] += sureness * vote.leaked;
  totals[kLeakWeight] += sureness;
  totals[kSamples] += vote.weight;
}

}  // namespace mf
