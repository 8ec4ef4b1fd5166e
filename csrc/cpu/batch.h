// What all kernels of the loss share: targets, outputs, and what the forward pass saves for backward.
#pragma once

#include <numeric>
#include <stdexcept>
#include <string>

#include "../maths/learning.h"
#include "../maths/loss.h"
#include "kernels.h"
#include "transition.h"

namespace mf::MF_ISA {

inline Leak leak_of(const Model& model) {
  float leak = model.leak ? *model.leak : 0.f;
  if (!(leak >= 0 && leak <= 1))
    throw std::invalid_argument("leak must be between 0 and 1, got " + std::to_string(leak));
  return Leak(leak, float(model.transition.support.classes));
}

[[noreturn]] __attribute__((noinline)) inline void refuse_label(int64_t label, int64_t classes) {
  throw std::out_of_range("target " + std::to_string(label) + " is out of range for " +
                          std::to_string(classes) + " classes");
}

// A row's hard target, or kSkipped if it is ignored. No label is used as an index but through here.
MF_INLINE int32_t label_of(const Target& target, int64_t row, int64_t classes) {
  int64_t label = target.labels[row];
  if (label == target.ignore_index && target.ignores) return kSkipped;
  if (uint64_t(label) >= uint64_t(classes)) refuse_label(label, classes);
  return int32_t(label);
}

// Calls body(first row, rows) for each run of up to kLanes rows.
template <class Body>
MF_INLINE void each_tile(Range rows, Body body) {
  for (int64_t row = rows.begin; row < rows.end; row += kLanes)
    body(row, int(std::min<int64_t>(kLanes, rows.end - row)));
}

// The denominator of the mean. Only the labels are read, so a forward pass knows it before any logit.
inline double total_mass(Team team, const Elbo& elbo) {
  const Target& target = elbo.target;
  int64_t rows = elbo.model.rows, classes = elbo.model.transition.support.classes;
  if (!target.labels) return double(rows);
  int parts = team.parts(rows);
  std::vector<double> masses(parts);
  team.run(parts, [&](int part) {
    int64_t live = 0;
    double weight = 0;
    for (auto [row, end] = share(rows, part, parts); row < end; ++row) {
      int32_t label = label_of(target, row, classes);
      if (target.weight) weight += mass_of(target, label);
      live += label != kSkipped;
    }
    masses[part] = target.weight ? weight : double(live);
  });
  return std::accumulate(masses.begin(), masses.end(), 0.0);
}

// What the gradient needs to know of a row with a hard target. With e = exp(z - shift),
//
//   -d ln P / d z[y] = e[y] (softmax_scale - share_scale s[y, label])
//
// A row whose likelihood is too small for that has a `column_shift` other than 0, and its second term is
// share_scale exp(z[y] - shift + ln s[y, label] - column_shift).
template <class F>
struct RowState {
  F shift, softmax_scale, share_scale, column_shift;
  F grad_leak;  // d ln P / d leak
};

// The buffer that a forward pass leaves for its backward pass. `saved_size` in cpu.py gives its length.
struct Saved {
  Vote* votes;
  SavedHeader* header;
  // In label order, unless the job is normalised. With a theta per sample, [rows, widest_column] twice.
  float *s, *log_s;
  RowState<float>* rows;  // only where hard_forward.h serves

  Saved(float* buffer, const Elbo& elbo) : votes(reinterpret_cast<Vote*>(buffer)) {
    const Transition& transition = elbo.model.transition;
    int64_t cells = transition.normalised   ? 0
                    : transition.per_sample ? elbo.model.rows * transition.support.widest_column
                                            : transition.support.nnz;
    header = SavedHeader::of(elbo, buffer);
    s = reinterpret_cast<float*>(header + 1);
    log_s = s + cells;
    rows = reinterpret_cast<RowState<float>*>(log_s + cells);
    if (transition.normalised) s = static_cast<float*>(transition.theta.data), log_s = nullptr;
  }
};

// One thread's sums over its rows.
struct Sums {
  Total loss;
  Total grad_leak, grad_structure;  // the second is the gradient in K
};

// The gradient that reaches each row's loss.
struct GradOutput {
  const float* gradient;
  int64_t stride;
  float scale;

  MF_INLINE float operator[](int64_t row) const { return gradient[row * stride] * scale; }
};

// What one sweep over the logits writes. A forward pass has `losses`, and may have a gradient too.
struct Outputs {
  float* losses;    // each row's, if they are not reduced; null in a backward pass
  float structure;  // K, which is part of each loss, for a shared theta
  Vote* votes;      // null for none
  Matrix grad_logits;
  GradOutput grad_output;

  // Where a row's vote goes, or null if it has none.
  MF_INLINE Vote* vote_of_row(const Elbo& elbo, int64_t row) const {
    if (!votes) return nullptr;
    return elbo.voter_stride == 1    ? votes + row
           : row % elbo.voter_stride ? nullptr
                                     : votes + row / elbo.voter_stride;
  }

  // Calls body(lane, its vote) for those of some neighbouring rows that have one.
  template <class Body>
  MF_INLINE void each_voter(const Elbo& elbo, int64_t row, int rows, Body body) const {
    if (!votes) return;
    int64_t stride = elbo.voter_stride, voter = (row + stride - 1) / stride;
    for (int64_t lane = voter * stride - row; lane < rows; lane += stride) body(int(lane), votes[voter++]);
  }

  // Takes the losses of some neighbouring rows.
  MF_INLINE void add_losses(const Elbo& elbo, int64_t row, int rows, Vec loss, Sums& sums) const {
    if (elbo.reduction != Reduction::kNone) sums.loss += loss;
    else if (losses) store(losses + row, loss, rows);
  }
};

MF_INLINE Likelihood<float> lane_of(const Likelihood<Vec>& l, int lane) {
  return {l.log.v[lane], l.kept.v[lane], l.leak_slope.v[lane]};
}

}  // namespace mf::MF_ISA
