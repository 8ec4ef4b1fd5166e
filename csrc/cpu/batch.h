// What the hard and the dense kernels share: targets, tiles of rows, and what forward keeps for backward.
#pragma once

#include <stdexcept>
#include <string>

#include "../maths/learning.h"
#include "../maths/loss.h"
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

// The buffer that a forward pass leaves for its backward pass.
struct Saved {
  enum Field { kShift, kSoftmaxScale, kColumnShift, kShareScale, kLeakSlope, kVoteScale, kFields };
  static constexpr int64_t kHeader = 1 + kEvidenceTotals;

  float *denominator, *evidence_totals;
  float* log_s;   // shared theta: [nnz] in label order; per-sample: [rows, widest_column], each row's column
  float* fields;  // [kFields, rows]
  int64_t rows;

  Saved(float* buffer, const Model& model)
      : denominator(buffer),
        evidence_totals(buffer + 1),
        log_s(buffer + kHeader),
        fields(log_s + log_s_size(model)),
        rows(model.rows) {}

  static int64_t log_s_size(const Model& model) {
    const Layout& support = model.transition.support;
    return model.transition.per_sample ? model.rows * support.widest_column : support.nnz;
  }
  float* operator[](Field field) const { return fields + field * rows; }

  // A shared s, in label order.
  Scratch<float> exponentiate(const Layout& support) const {
    Scratch<float> s(support.nnz);
    each_vector(support.nnz, [&](int64_t i, auto n) MF_LAMBDA { store(s + i, exp(load(log_s + i, n)), n); });
    return s;
  }
};

// One thread's sums over its rows.
struct Sums {
  Total loss, mass;       // forward
  Total leak, structure;  // backward: the gradients in the leak and in K
  Total evidence[kEvidenceTotals];
};

// The gradient that reaches each row's loss.
struct GradOutput {
  const float* gradient;
  int64_t stride;
  float scale;

  MF_INLINE float operator[](int64_t row) const { return gradient[row * stride] * scale; }
};

// Where a forward pass puts the losses of a tile's rows.
struct Losses {
  const Elbo& elbo;
  float* out;

  MF_INLINE void add(int64_t row, int rows, Vec log_likelihood, Vec mass, Vec structure, Sums& sums) const {
    Vec loss = row_loss(elbo, log_likelihood, mass, structure);
    if (elbo.reduction == Reduction::kNone) return store(out + row, loss, rows);
    sums.loss += loss;
    sums.mass += mass;
  }
};

}  // namespace mf::MF_ISA
