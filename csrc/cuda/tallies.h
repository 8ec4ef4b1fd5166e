// What a backward pass sums over the batch: a gradient in ln s for each cell, and two totals.
//
// Cells take atomic adds. The totals, which every row adds to, stay in registers until the block is done.
#pragma once

#include "rows.h"

namespace mf::gpu {

enum TallyTotal : int { kLeakGradient, kStructureGradient, kTallyTotals };

class Tallies {
  const Pass& pass_;
  const Transition& transition_;
  Floats<kTallyTotals> totals_{};

  MF_DEVICE void hand_in(Group group, Row row) {
    Floats<kTallyTotals> sums = group.sum(totals_);
    totals_ = {};
    if (group.lane != 0 || !row.present) return;
    float* to = cells(row) + transition_.support.nnz;
#pragma unroll
    for (int i = 0; i < kTallyTotals; ++i)
      if (sums[i] != 0) atomicAdd(to + i, sums[i]);
  }

 public:
  MF_DEVICE explicit Tallies(const Pass& pass) : pass_(pass), transition_(pass.elbo.model.transition) {}

  MF_DEVICE void add_totals(float leak, float structure) {
    totals_ = totals_ + Floats<kTallyTotals>{leak, structure};
  }

  // The copy that a row adds to, or null if nothing is tallied.
  MF_DEVICE float* cells(Row row) const {
    if (!pass_.tallies) return nullptr;
    int64_t copy = transition_.per_sample ? row.index : blockIdx.y % unsigned(pass_.copies);
    return pass_.tallies + copy * (transition_.support.nnz + kTallyTotals);
  }

  // Both are for all threads.
  MF_DEVICE void end_row(Group group, Row row) {
    if (pass_.tallies && transition_.per_sample) hand_in(group, row);
  }
  MF_DEVICE void finish() {
    if (pass_.tallies && !transition_.per_sample) hand_in(Group::block(), {0, true});
  }
};

}  // namespace mf::gpu
