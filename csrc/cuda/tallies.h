// What a backward pass sums over the batch: a gradient in ln s or a vote for each cell, and three totals.
//
// Cells take atomic adds. The totals, which every row adds to, stay in registers until the block is done.
#pragma once

#include "../maths/learning.h"
#include "rows.h"

namespace mf::gpu {

// The totals of a call that does not learn.
enum GradientTotal : int { kLeakGradient, kStructureGradient };

// The factor by which the gradient from above reaches each row's loss.
class GradOutput {
  const Backward& work_;
  float scale_;

 public:
  MF_DEVICE explicit GradOutput(const Backward& work)
      : work_(work), scale_(work.elbo.sign / load(work.saved.header + Saved::kDenominator)) {}

  MF_DEVICE float of(Row row) const {
    return load(work_.grad_output + row.index * work_.grad_output_stride) * scale_;
  }
};

class Tallies {
  const Backward& work_;
  const Transition& transition_;

  MF_DEVICE void hand_in(Group group, Row row) {
    Floats<kEvidenceTotals> sums = group.sum(totals);
    totals = {};
    if (group.lane != 0 || !row.present) return;
    float* to = cells(row) + transition_.support.nnz;
#pragma unroll
    for (int i = 0; i < kEvidenceTotals; ++i)
      if (sums[i] != 0) atomicAdd(to + i, sums[i]);
  }

 public:
  Floats<kEvidenceTotals> totals{};

  MF_DEVICE explicit Tallies(const Backward& work) : work_(work), transition_(work.elbo.model.transition) {}

  // The copy that a row adds to, or null if nothing is tallied.
  MF_DEVICE float* cells(Row row) const {
    if (!work_.tallies) return nullptr;
    int64_t copy = transition_.per_sample ? row.index : blockIdx.x % unsigned(work_.copies);
    return work_.tallies + copy * (transition_.support.nnz + kEvidenceTotals);
  }

  // Both are for all threads.
  MF_DEVICE void end_row(Group group, Row row) {
    if (work_.tallies && transition_.per_sample) hand_in(group, row);
  }
  MF_DEVICE void finish() {
    if (work_.tallies && !transition_.per_sample) hand_in(Group::block(), {0, true});
  }
};

// Adds to the cell that `find` gives. Votes up to kTiny are not cast: no count would show them, and they are
// nearly all those of a long column.
template <class Find>
MF_DEVICE void tally(float* cells, bool is_vote, float part, Find find) {
  if (cells && (!is_vote || part > kTiny)) atomicAdd(cells + find(), part);
}

}  // namespace mf::gpu
