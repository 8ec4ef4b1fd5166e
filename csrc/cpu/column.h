// The k logits that can emit a hard label. Short columns are worked a tile at a time with one row in
// each lane, so nothing is reduced across lanes; a long column fills the lanes by itself. One that
// spans the row shares the row's exponentials, in linear space, unless its sum is too small for that.
#pragma once

#include "../maths/learning.h"
#include "softmax.h"

namespace mf::MF_ISA {

constexpr int kShortColumn = 8;

enum class Tally { kNothing, kGradient, kVotes };

struct Column {
  const int32_t* source;
  const float* log_s;
  const float* s;  // only for a long column of every class, under a shared theta
  float* tally;
  int64_t size;  // 0 for a row that is skipped

  // Bands, blocks and full columns are: their logits need no gather.
  bool contiguous() const { return source[size - 1] - source[0] == size - 1; }
};

// A row's saved numbers, with its `grad_output` folded into the two scales.
struct Slopes {
  Vec shift, softmax_scale, column_shift, share_scale, vote_scale;
};

// The gradient in a source's logit, and what the cell adds to its tally. `cell` is ln s, or if kLinear, s.
template <Tally kTally, bool kLinear = false>
MF_INLINE std::pair<Vec, Vec> source_gradient(Vec logit, Vec cell, const Slopes& row) {
  Vec shifted = logit - row.shift, unscaled = exp(shifted);
  Vec share = row.share_scale * (kLinear ? unscaled * cell : exp((shifted + cell) - row.column_shift));
  Vec gradient = row.softmax_scale * unscaled - share;
  if constexpr (kTally != Tally::kVotes) return {gradient, -share};
  else return {gradient, vote(weighted(row.vote_scale, unscaled))};
}

template <class T>
class ShortColumns {
  alignas(64) T logits_[kShortColumn][kLanes];
  alignas(64) float log_s_[kShortColumn][kLanes];
  int depth_;

 public:
  MF_INLINE explicit ShortColumns(const Layout& support)
      : depth_(int(std::min<int64_t>(support.widest_column, kShortColumn))) {
    for (int i = 0; i < depth_; ++i) store(logits_[i], 0.f), store(log_s_[i], -kInfinity);
  }

  MF_INLINE void gather(int lane, const T* logits, const Column& column) {
    for (int64_t i = 0; i < column.size; ++i) {
      logits_[i][lane] = logits[column.source[i]];
      log_s_[i][lane] = column.log_s[i];
    }
  }

  MF_INLINE LogSum<Vec> sums(Vec row_shift) const {
    LogSum<Vec> sums;
    auto term = [&](int i) MF_LAMBDA { return (load(logits_[i]) - row_shift) + load(log_s_[i]); };
    for (int i = 0; i < depth_; ++i) sums.shift = max(term(i), sums.shift);
    for (int i = 0; i < depth_; ++i) sums.sum += exp(term(i) - sums.shift);
    return sums;
  }

  // Replaces the logits by their gradients, and ln s by what to tally.
  template <Tally kTally>
  MF_INLINE void differentiate(const Slopes& rows) {
    for (int i = 0; i < depth_; ++i) {
      auto [gradient, tally] = source_gradient<kTally>(load(logits_[i]), load(log_s_[i]), rows);
      store(logits_[i], gradient);
      store(log_s_[i], tally);
    }
  }

  template <Tally kTally>
  MF_INLINE void scatter(int lane, T* gradient, const Column& column) const {
    for (int64_t i = 0; i < column.size; ++i) {
      if (gradient) gradient[column.source[i]] = logits_[i][lane];
      if constexpr (kTally != Tally::kNothing) column.tally[i] += log_s_[i][lane];
    }
  }
};

// Calls body(first source, sources, their logits side by side) for each block of a long column.
template <class T, class Body>
MF_INLINE void each_column_block(const T* logits, const Column& column, Body body) {
  alignas(64) T gathered[kBlock];
  bool contiguous = column.contiguous();
  for (int64_t begin = 0; begin < column.size; begin += kBlock) {
    int64_t size = std::min(kBlock, column.size - begin);
    if (!contiguous)
      for (int64_t i = 0; i < size; ++i) gathered[i] = logits[column.source[begin + i]];
    body(begin, size, contiguous ? logits + column.source[begin] : gathered);
  }
}

// The sum of exp(z - row_shift + ln s) over one long column, in every lane.
template <class T>
LogSum<Vec> long_column_sum(const T* logits, const Column& column, Vec row_shift) {
  alignas(64) float terms[kBlock];
  LogSum<Vec> lanes;
  each_column_block(logits, column, [&](int64_t begin, int64_t size, const T* z) MF_LAMBDA {
    const float* log_s = column.log_s + begin;
    LogSum<Vec> block;
    each_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
      Vec term = padded((load(z + i, n) - row_shift) + load(log_s + i, n), n, -kInfinity);
      store(terms + i, term);
      block.shift = max(term, block.shift);
    });
    block.shift = across<Max>(block.shift);
    for (int64_t i = 0; i < size; i += kLanes) block.sum += exp(load(terms + i) - block.shift);
    lanes = begin ? merge(lanes, block) : block;
  });
  return join_lanes(lanes);
}

// The sums of a row and of a column that spans it, from one pass; the column's has a shift of 0.
template <class T>
std::pair<LogSum<Vec>, LogSum<Vec>> row_and_column_sums(const T* logits, const Column& column) {
  LogSum<Vec> row, emitted;
  each_block(logits, column.size, [&](int64_t begin, int64_t size, Vec shift) MF_LAMBDA {
    const T* z = logits + begin;
    const float* s = column.s + begin;
    Vec sum = 0.f, emitted_sum = 0.f;
    each_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
      prefetch(z + i);
      Vec unscaled = padded(exp(load(z + i, n) - shift), n, 0.f);
      sum += unscaled, emitted_sum += unscaled * load(s + i, n);
    });
    row = merge(row, {shift, sum}), emitted = merge(emitted, {shift, emitted_sum});
  });
  return {join_lanes(row), {0.f, across<Add>(emitted.sum)}};
}

template <Tally kTally, bool kLinear, class T>
void long_column_gradient(const T* logits, T* gradient, const Column& column, Slopes row) {
  alignas(64) T scattered[kBlock];
  bool direct = gradient && column.contiguous();
  each_column_block(logits, column, [&](int64_t begin, int64_t size, const T* z) MF_LAMBDA {
    T* out = direct ? gradient + column.source[begin] : scattered;
    const float* cells = (kLinear ? column.s : column.log_s) + begin;
    float* tallies = kTally == Tally::kNothing ? nullptr : column.tally + begin;
    each_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
      if constexpr (kLinear) prefetch(z + i);
      auto [slope, tally] = source_gradient<kTally, kLinear>(load(z + i, n), load(cells + i, n), row);
      store(out + i, slope, n);
      if constexpr (kTally != Tally::kNothing) store(tallies + i, load(tallies + i, n) + tally, n);
    });
    if (gradient && !direct)
      for (int64_t i = 0; i < size; ++i) gradient[column.source[begin + i]] = scattered[i];
  });
}

}  // namespace mf::MF_ISA
