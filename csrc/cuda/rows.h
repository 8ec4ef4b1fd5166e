// What every pass over the logits shares: which rows a group takes, their labels, and their likelihoods.
//
// A label's column is summed in linear space, as s exp(z - the row's shift), which takes no second
// maximum. Its own shift is then 0. Only a sum below kLinearLimit is taken again in log space.
#pragma once

#include "../maths/loss.h"
#include "memory.h"

namespace mf::gpu {

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

constexpr uint32_t kNotYet = 0xffffffff;  // in place of a word that another block is still to write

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
  MF_DEVICE explicit Likelihoods(const Pass& pass) {
    const Model& model = pass.elbo.model;
    leak_ = model.transition.normalised ? *model.leak : pass.saved.header->leak;
    classes_ = float(int(model.transition.support.classes));
  }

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

// The splits of a row are neighbours in the grid.
MF_DEVICE int own_split() { return blockIdx.x; }

// The classes that a split takes in each of its rows.
MF_DEVICE Range stretch_of(const Grid& grid, const Layout& support, int split) {
  return {split * grid.stretch, min((split + 1) * grid.stretch, int(support.classes))};
}

// For numbers that are not negative. Most fit in 32 bits, where it takes a fifth of the time.
MF_DEVICE int64_t quotient(int64_t a, int64_t b) { return (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b); }

// A group's row. In the last tile there may be none, and `index` is then another group's.
struct Row {
  int64_t index;
  bool present;
};

MF_DEVICE Row row_at(int64_t index, int64_t rows) { return {index < rows ? index : rows - 1, index < rows}; }

// Calls body(its first row) for each of this block's tiles.
template <class Body>
MF_DEVICE void each_tile(int height, int64_t rows, Body body) {
  int64_t step = int64_t(gridDim.y) * height;
#pragma unroll 1
  for (int64_t first = int64_t(blockIdx.y) * height; first < rows; first += step) body(first);
}

template <class Body>
MF_DEVICE void each_row(const Grid& grid, int64_t rows, Group group, Body body) {
  each_tile(grid.height, rows, [&](int64_t first) { body(row_at(first + group.index, rows)); });
}

// No label is used as an index but through here. An ignored one is kSkipped. So is a stray one, which is also
// reported by a thread that `asserts`.
MF_DEVICE int32_t checked_label(const Elbo& elbo, int64_t label, bool asserts = false) {
  int64_t classes = elbo.model.transition.support.classes;
  if (label == elbo.target.ignore_index && elbo.target.ignores) return kSkipped;
  if (uint64_t(label) < uint64_t(classes)) return int32_t(label);
  if (asserts)
    MF_REFUSE("target is out of range", "target %lld is out of range for %d classes",
              static_cast<long long>(label), int(classes));
  return kSkipped;
}

// A row's hard target, 0 if targets are not hard, or kSkipped.
MF_DEVICE int32_t label_of(const Elbo& elbo, Row row, bool asserts = false) {
  if (!row.present || !elbo.target.labels) return row.present ? 0 : kSkipped;
  return checked_label(elbo, __ldg(elbo.target.labels + row.index), asserts);
}

// The place of a row's vote, or -1 if it has none.
MF_DEVICE int64_t voter_of(const Elbo& elbo, Row row) {
  if (elbo.voter_stride <= 1) return elbo.voter_stride ? row.index : -1;
  int64_t voter = quotient(row.index, elbo.voter_stride);
  return voter * elbo.voter_stride == row.index ? voter : -1;
}

// A row's transition, in label order: s for a normalised job, and otherwise ln s.
struct Cells {
  const float* at;
  bool logs;

  MF_DEVICE Cells(const Pass& pass, Row row) {
    const Transition& transition = pass.elbo.model.transition;
    logs = !transition.normalised;
    at = logs ? pass.saved.log_s + (transition.per_sample ? row.index * transition.support.nnz : 0)
              : static_cast<const float*>(transition.theta.data);
  }

  MF_DEVICE float s(float cell) const { return logs ? fast_exp(cell) : cell; }
  MF_DEVICE float log_s(float cell) const { return logs ? cell : log(cell); }

  // s at kCount neighbouring places.
  template <int kCount>
  MF_DEVICE Floats<kCount> run(int place) const {
    Floats<kCount> cells;
    if (kCount % kWords == 0 && congruent(at + place, nullptr)) {
#pragma unroll
      for (int i = 0; i + kWords <= kCount; i += kWords) {
        auto four = bits_as<Floats<kWords>>(*reinterpret_cast<const uint4*>(at + place + i));
#pragma unroll
        for (int k = 0; k < kWords; ++k) cells[i + k] = four[k];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) cells[i] = at[place + i];
    }
    if (logs)
#pragma unroll
      for (int i = 0; i < kCount; ++i) cells[i] = fast_exp(cells[i]);
    return cells;
  }
};

MF_DEVICE float& saved_shift(const Pass& pass, Row row) { return pass.saved.row_sums[row.index]; }
MF_DEVICE float& saved_sum(const Pass& pass, Row row) {
  return pass.saved.row_sums[pass.elbo.model.rows + row.index];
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
void launch_tiles(void (*kernel)(Work), Queue queue, const Work& work, Start start = kInTurn,
                  bool streams = false) {
  launch(kernel, queue, work.grid.splits, work.grid.blocks, work.grid.lanes * work.grid.height, work, start,
         streams ? work.grid.depth : 0);
}

}  // namespace mf::gpu
