// From each row's likelihood to the result of a forward pass: its own loss, or its part in their sum.
//
// Each block leaves its totals in the scratch, and the last to finish adds them up in the order of the
// blocks. That takes no second launch, and gives the same bits every time.
#pragma once

#include "rows.h"

namespace mf::gpu {

constexpr int kPerStretch = 3;

// [kPerStretch, splits]: the RowSums of a split row's stretches. In the end the first two numbers are the
// row's loss and mass, since no one block is sure to finish it.
MF_DEVICE float* stretches_of(const Forward& work, int64_t row) {
  return work.scratch.stretches + row * (kPerStretch * work.grid.splits);
}

class Losses {
  enum { kLoss, kMass };
  const Forward& work_;
  const Elbo& elbo_;
  Floats<2> totals_{};

  MF_DEVICE bool reduced() const { return elbo_.reduction != Reduction::kNone; }

  // A K that all rows share goes into their sum once.
  MF_DEVICE bool structure_in_sum() const { return reduced() && !elbo_.model.transition.per_sample; }

  MF_DEVICE float structure(Group group, int64_t draw) const {
    if (elbo_.structure.weight == 0) return 0.f;
    return group.sum(work_.scratch.costs + draw * work_.sweep.parts, work_.sweep.parts);
  }

  MF_DEVICE Floats<2> sum_of_grid(Group block) const {
    bool split = work_.grid.splits > 1;
    const float* first = split ? work_.scratch.stretches : work_.scratch.totals;
    int count = split ? int(elbo_.model.rows) : gridDim.x;
    int pitch = split ? kPerStretch * work_.grid.splits : 1, to_mass = split ? 1 : gridDim.x;
    Floats<2> sums{};
    each_fetched<8>(
        block.lane, count, block.lanes,
        [&](int i) { return Floats<2>{__ldcg(first + i * pitch), __ldcg(first + i * pitch + to_mass)}; },
        [&](int, Floats<2> part) { sums = sums + part; });
    return block.sum(sums);
  }

 public:
  MF_DEVICE explicit Losses(const Forward& work) : work_(work), elbo_(work.elbo) {}

  // For all threads. `log_likelihood` is weighted, and counts in a group's first lane.
  MF_DEVICE void add(Group group, Row row, float log_likelihood, float mass) {
    float cost =
        structure_in_sum() ? 0.f : structure(group, elbo_.model.transition.per_sample ? row.index : 0);
    if (group.lane != 0 || !row.present) return;
    float loss = row_loss(elbo_, log_likelihood, mass, cost);
    if (!reduced()) {
      work_.result[row.index] = loss;
    } else if (work_.grid.splits > 1) {
      float* own = stretches_of(work_, row.index);
      own[kLoss] = loss, own[kMass] = mass;
    } else {
      totals_ = totals_ + Floats<2>{loss, mass};
    }
  }

  MF_DEVICE void finish() const {
    float& denominator = work_.saved.header[Saved::kDenominator];
    if (!reduced()) {
      if (threadIdx.x + blockIdx.x + blockIdx.y == 0) denominator = 1.f;
      return;
    }
    Group block = Group::block();
    Floats<2> sums = block.sum(totals_);
    if (int blocks = gridDim.x * gridDim.y; blocks > 1) {
      if (block.lane == 0 && work_.grid.splits == 1) {
        float* own = work_.scratch.totals + blockIdx.x;
        own[0] = sums[kLoss], own[gridDim.x] = sums[kMass];
      }
      if (!takes_last_ticket(work_.scratch.tickets, blocks)) return;
      sums = sum_of_grid(block);
    }
    if (structure_in_sum()) sums[kLoss] += row_loss(elbo_, 0.f, sums[kMass], structure(block, 0));
    if (block.lane != 0) return;
    denominator = elbo_.reduction == Reduction::kMean ? sums[kMass] : 1.f;
    *work_.result = sums[kLoss] / denominator;
  }
};

}  // namespace mf::gpu
