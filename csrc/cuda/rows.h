// What every pass over the logits shares: which rows a group takes, their labels, and their likelihoods.
//
// A label's column is summed in linear space, as exp(z - the row's shift + ln s), which takes no second
// maximum. Its own shift is then 0. Only a sum below kLinearLimit is taken again in log space.
#pragma once

#include "../maths/loss.h"
#include "memory.h"

namespace mf::gpu {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

// The shift is taken off before this multiplies: folded into one operation, logits of 1e4 would lose digits.
MF_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

MF_DEVICE float fast_log(float x) { return fast_log2(x) * kLn2; }

// scale * exp(x), where a large scale makes up for an exp(x) that float32 cannot hold.
MF_DEVICE float scaled_exp(float scale, float x) {
  float root = fast_exp2(x * (kLog2E / 2));
  return scale * root * root;
}

// One term of a sum in log space.
MF_DEVICE LogSum<float> log_term(float x) {
  float shift = max(x, kLowest);
  return {shift, exp(x - shift)};
}

MF_COLD Likelihood<float> faint_likelihood(float row_sum, LogSum<float> column, float leak, float classes) {
  return likelihood<float>({0.f, row_sum}, column, Leak(leak, classes));
}

// From the sums of a row and of a column to a likelihood.
class Likelihoods {
  float leak_, classes_;

 public:
  MF_DEVICE Likelihoods(const Saved& saved, const Layout& support)
      : leak_(saved.header[Saved::kLeak]), classes_(float(int(support.classes))) {}

  MF_DEVICE Leak leak() const { return Leak(leak_, classes_); }

  MF_DEVICE Likelihood<float> of(float row_sum, LogSum<float> column) const {
    if (column.shift != 0) return faint_likelihood(row_sum, column, leak_, classes_);
    return likelihood(column.sum / row_sum, leak());
  }
};

struct Range {
  int begin, end;

  MF_DEVICE int size() const { return end - begin; }
};

// The cells of a row or the places of a column, from `row_start` or `column_start`.
MF_DEVICE Range range_of(const int32_t* start, int i) { return {__ldg(start + i), __ldg(start + i + 1)}; }

// The classes that this block takes in each of its rows.
MF_DEVICE Range own_stretch(const Grid& grid, const Layout& support) {
  int classes = int(support.classes), begin = min(int(blockIdx.y) * grid.stretch, classes);
  return {begin, min(begin + grid.stretch, classes)};
}

// A group's row. In the last tile there may be none, and `index` is then another group's.
struct Row {
  int64_t index;
  bool present;
};

MF_DEVICE Row row_at(int64_t index, int64_t rows) { return {index < rows ? index : rows - 1, index < rows}; }

// Calls body(its first row) for each of this block's tiles.
template <class Body>
MF_DEVICE void each_tile(int height, int64_t rows, Body body) {
  int64_t step = int64_t(gridDim.x) * height;
#pragma unroll 1
  for (int64_t first = int64_t(blockIdx.x) * height; first < rows; first += step) body(first);
}

template <class Body>
MF_DEVICE void each_row(const Grid& grid, int64_t rows, Group group, Body body) {
  each_tile(grid.height, rows, [&](int64_t first) { body(row_at(first + group.index, rows)); });
}

// A row's hard target, 0 if targets are not hard, or kSkipped. No label is used as an index but through
// here: a stray one is skipped, and also reported by a thread that `asserts`.
MF_DEVICE int32_t label_of(const Elbo& elbo, Row row, bool asserts = false) {
  const Target& target = elbo.target;
  if (!row.present || !target.labels) return row.present ? 0 : kSkipped;
  int64_t label = __ldg(target.labels + row.index), classes = elbo.model.transition.support.classes;
  if (label == target.ignore_index && target.ignores) return kSkipped;
  if (uint64_t(label) < uint64_t(classes)) return int32_t(label);
  if (asserts)
    MF_REFUSE("target is out of range", "target %lld is out of range for %d classes",
              static_cast<long long>(label), int(classes));
  return kSkipped;
}

// A row's ln s, in label order.
MF_DEVICE const float* log_s_of(const Saved& saved, const Transition& transition, Row row) {
  return saved.log_s + (transition.per_sample ? row.index * transition.support.nnz : 0);
}

MF_DEVICE float& field(const Saved& saved, const Model& model, Saved::Field field, Row row) {
  return saved.row_sums[field * model.rows + row.index];
}

// What gives the terms of a row's columns: ln of s[y, j] exp(z[y] - shift).
template <class T>
struct Emissions {
  const T* logits;
  const int32_t* source;
  const float* log_s;
  float shift;

  MF_DEVICE float operator()(int place) const {
    return (load(logits + __ldg(source + place)) - shift) + log_s[place];
  }
};

template <class Work>
void launch_tiles(void (*kernel)(Work), Queue queue, const Work& work, Start start = kInTurn) {
  launch(kernel, queue, work.grid.blocks, work.grid.splits, work.grid.lanes * work.grid.height, work, start);
}

}  // namespace mf::gpu
