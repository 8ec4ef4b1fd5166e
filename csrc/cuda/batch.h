// What a pass knows of the batch as a whole: the mean's denominator, each row's grad_output, and the loss.
#pragma once

#include "rows.h"

namespace mf::gpu {

// This thread's part of the sum of the labels' masses, of `threads` in all.
MF_DEVICE float own_mass(const Elbo& elbo, int64_t thread, int64_t threads) {
  constexpr int kInFlight = 4;
  float mass = 0.f;
#pragma unroll 1
  for (int64_t first = thread; first < elbo.model.rows; first += kInFlight * threads) {
    int64_t labels[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      labels[i] = __ldg(elbo.target.labels + row_at(first + i * threads, elbo.model.rows).index);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (first + i * threads < elbo.model.rows) mass += mass_of(elbo.target, checked_label(elbo, labels[i]));
  }
  return mass;
}

MF_DEVICE bool weighs_labels(const Elbo& elbo) {
  return elbo.reduction == Reduction::kMean && elbo.target.labels;
}

MF_DEVICE float denominator_of(const Elbo& elbo, float mass) {
  return elbo.reduction != Reduction::kMean ? 1.f : elbo.target.labels ? mass : float(elbo.model.rows);
}

MF_DEVICE float assumed_of(const Pass& pass) { return pass.guess ? pass.guess->assumed() : NAN; }

// Where no survey has filled the header, each block works it out by itself, and one of them saves it.
class Batch {
  const Pass& pass_;
  float denominator_ = 0.f, assumed_ = 0.f;

 public:
  // For all threads of the block.
  MF_DEVICE explicit Batch(const Pass& pass) : pass_(pass) {
    if (pass.surveyed) return;
    Group block = Group::block();
    float mass = weighs_labels(pass.elbo) ? own_mass(pass.elbo, block.lane, block.lanes) : 0.f;
    // One thread reads the guess for all, since another stream may change it meanwhile.
    Floats<2> sums = block.sum(Floats<2>{mass, block.lane == 0 ? assumed_of(pass) : 0.f});
    denominator_ = denominator_of(pass.elbo, sums[0]), assumed_ = sums[1];
  }

  // These two must follow await_previous.
  MF_DEVICE float denominator() const {
    return pass_.surveyed ? pass_.saved.header->denominator : denominator_;
  }
  MF_DEVICE float assumed() const { return pass_.surveyed ? pass_.saved.header->assumed : assumed_; }

  // For a pass that leaves the loss to a later launch.
  MF_DEVICE void save() const {
    if (pass_.surveyed || threadIdx.x + blockIdx.y != 0) return;
    pass_.saved.header->denominator = denominator_, pass_.saved.header->assumed = assumed_;
  }

  MF_DEVICE bool writes_gradient() const {
    return pass_.grad_logits.data && (!pass_.result || assumed() == assumed());
  }

  // The factor by which grad_output, real or assumed, reaches a row's loss.
  MF_DEVICE float scale(Row row) const {
    float above = pass_.result ? assumed() : load(pass_.grad_output + row.index * pass_.grad_output_stride);
    return above * (pass_.elbo.sign / denominator());
  }
};

// Whether this is a backward pass whose gradient the forward pass has written already.
MF_DEVICE bool guessed_right(const Pass& pass) {
  return !pass.result && pass.guess && load(pass.grad_output) == pass.saved.header->assumed;
}

// Whether a loss module's targets need every label's likelihood. It must follow await_previous.
MF_DEVICE bool is_smoothed(const Pass& pass) {
  const Target& target = pass.elbo.target;
  return target.smoothing != 0 || (target.soft.data && pass.saved.header->dense_rows != 0);
}

// From each row's likelihood to the result of a forward pass: its own loss, or its part in their sum.
//
// Each block leaves its totals in `saved`, and the last to finish adds them up in the order of the blocks.
// That takes no second launch, and gives the same bits every time. Only a row's first split takes part.
class Losses {
  enum { kLoss, kMass, kAssumed };
  const Pass& pass_;
  const Elbo& elbo_;
  Floats<2> totals_{};

  MF_DEVICE bool reduced() const { return elbo_.reduction != Reduction::kNone; }

  // A K that all rows share goes into their sum once.
  MF_DEVICE bool structure_in_sum() const { return reduced() && !elbo_.model.transition.per_sample; }

  MF_DEVICE float structure(Group group, int64_t draw) const {
    if (elbo_.structure.weight == 0) return 0.f;
    return group.sum(pass_.saved.costs + draw * pass_.sweep.parts, pass_.sweep.parts);
  }

 public:
  MF_DEVICE explicit Losses(const Pass& pass) : pass_(pass), elbo_(pass.elbo) {}

  // For all threads. `log_likelihood` is weighted, and counts in a group's first lane.
  MF_DEVICE void add(Group group, Row row, float log_likelihood, float mass) {
    if (!pass_.result || own_split() != 0) return;
    float cost =
        structure_in_sum() ? 0.f : structure(group, elbo_.model.transition.per_sample ? row.index : 0);
    if (group.lane != 0 || !row.present) return;
    float loss = row_loss(elbo_, log_likelihood, mass, cost);
    if (reduced()) totals_ = totals_ + Floats<2>{loss, mass};
    else pass_.result[row.index] = loss;
  }

  MF_DEVICE void finish(const Batch& batch) const {
    if (!pass_.result || own_split() != 0) return;
    Group block = Group::block();
    Floats<2> own = reduced() ? block.sum(totals_) : totals_;
    Floats<kPerBlock> sums{own[kLoss], own[kMass], 0.f};
    float assumed = batch.assumed(), denominator = batch.denominator();
    if (int blocks = gridDim.y; reduced() && blocks > 1) {
      float* totals = pass_.saved.totals;
      if (block.lane == 0)
        totals[blockIdx.y] = own[kLoss], totals[blocks + blockIdx.y] = own[kMass],
        totals[2 * blocks + blockIdx.y] = assumed;
      if (!takes_last_ticket(&pass_.saved.header->ticket, blocks)) return;
      sums = {};
      auto fetch = [&](int i) {
        return Floats<kPerBlock>{__ldcg(totals + i), __ldcg(totals + blocks + i),
                                 __ldcg(totals + 2 * blocks + i)};
      };
      each_fetched<8>(block.lane, blocks, block.lanes, fetch, [&](int, Floats<kPerBlock> part) {
        part[kAssumed] = part[kAssumed] != assumed;  // Another stream may have changed the guess meanwhile.
        sums = sums + part;
      });
      sums = block.sum(sums);
    } else if (blockIdx.y != 0) {
      return;
    }
    if (structure_in_sum()) sums[kLoss] += row_loss(elbo_, 0.f, sums[kMass], structure(block, 0));
    if (block.lane != 0) return;
    if (reduced()) *pass_.result = sums[kLoss] / denominator;
    if (pass_.surveyed) return;
    pass_.saved.header->denominator = denominator;
    pass_.saved.header->assumed = sums[kAssumed] == 0 ? assumed : NAN;
  }
};

}  // namespace mf::gpu
