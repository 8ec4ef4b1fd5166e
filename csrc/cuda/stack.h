// The usual way through a dense pass: a group takes a few rows at once, in linear space.
//
// Each lane reads a cell's index and its s once for all the rows, has their logits in flight together, and
// makes one atomic sum for them. It needs a shared theta, and every likelihood to be at least kLinearLimit,
// which a usual leak sees to. Otherwise the group takes the rows one at a time, in log space where need be.
#pragma once

#include "dense.h"

namespace mf::gpu {

constexpr int kStack = 4;  // `rows` of the Grain in masking_fast/backends/cuda.py
constexpr int kCellsInFlight = 3;
using Stacked = Floats<kStack>;

template <class Body>
MF_DEVICE void each_level(Body body) {
#pragma unroll
  for (int level = 0; level < kStack; ++level) body(level);
}

// Rows whose sums are saved. One that does not count reads as nothing at all, whatever it holds.
template <class T>
class Stack {
  const Model& model_;
  Cells cells_;
  int64_t first_;
  const T* logits_[kStack];
  Stacked shift_;

 public:
  struct Logits {
    T at[kStack];
  };

  int32_t label[kStack];
  Stacked inverse;  // of the row's sum

  MF_DEVICE Stack(const Pass& pass, int64_t first)
      : model_(pass.elbo.model), cells_(pass, {}), first_(first) {
    each_level([&](int level) {
      label[level] = label_of(pass.elbo, row(level));
      logits_[level] = row_of<T>(model_.logits, row(level).index);
      shift_[level] = live(level) ? saved_shift(pass, row(level)) : 0.f;
      inverse[level] = live(level) ? 1.f / saved_sum(pass, row(level)) : 0.f;
    });
  }

  MF_DEVICE Row row(int level) const { return row_at(first_ + level, model_.rows); }
  MF_DEVICE bool live(int level) const { return label[level] != kSkipped; }

  MF_DEVICE Logits fetch(unsigned y) const {
    Logits z;
    each_level([&](int level) { z.at[level] = __ldg(logits_[level] + y); });
    return z;
  }

  // exp(z - shift). It may be anything in a row that is not live.
  MF_DEVICE float term(Logits z, int level) const { return fast_exp(float(z.at[level]) - shift_[level]); }

  // A, the sum over a label's sources of s softmax(z). For all threads of a warp.
  MF_DEVICE Stacked emitted(Item j, Group group) const {
    struct Source {
      Logits z;
      float cell;
    };
    const Layout& support = model_.transition.support;
    Stacked sums = fold<Stacked, kCellsInFlight>(
        support.column_start, j, group, Add{},
        [&](int, int place) { return Source{fetch(__ldg(support.source + place)), cells_.at[place]}; },
        [&](int, Source source) {
          Stacked terms;
          float s = cells_.s(source.cell);
          each_level([&](int level) { terms[level] = s * term(source.z, level); });
          return terms;
        });
    each_level([&](int level) { sums[level] = live(level) ? sums[level] * inverse[level] : 1.f; });
    return sums;
  }

  // The targets for label j before smoothing, or with the grad_output of a product, its gradient.
  MF_DEVICE Stacked given(const Target& target, const Matrix& dense, int j) const {
    Stacked values;
    if (target.labels) each_level([&](int level) { values[level] = float(j == label[level]); });
    else if (dense.dtype == Dtype::kFloat32)  // the usual, with no branch between its loads
      each_level([&](int level) { values[level] = load(row_of<float>(dense, row(level).index) + j); });
    else each_level([&](int level) { values[level] = read(dense, row(level).index, j); });
    return values;
  }
};

MF_DEVICE Stacked label_weights(const Target& target, int j, Stacked given, float classes) {
  each_level([&](int level) { given[level] = label_weight(target, j, given[level], classes); });
  return given;
}

// Also true of a NaN.
MF_DEVICE bool is_faint(float likelihood) { return !(likelihood >= kLinearLimit); }

}  // namespace mf::gpu
