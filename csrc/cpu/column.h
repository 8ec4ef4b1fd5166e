// A label's column: the k classes that can emit it, and their cells of s. Short columns are worked a tile at
// a time with one row in each lane; a long one fills the lanes by itself; and one that spans the row shares
// the row's sweeps, in softmax.h. All that is in linear space. The rare row whose likelihood is too small for
// it is done again in log space, one source at a time.
#pragma once

#include "batch.h"
#include "softmax.h"

namespace mf::MF_ISA {

constexpr int kShortColumn = 8;

struct Column {
  const int32_t* source;
  const float *s, *log_s;  // a normalised job has no `log_s`
  int64_t size;

  // True of bands and blocks, whose logits need no gather.
  bool contiguous() const { return source[size - 1] - source[0] == size - 1; }
};

MF_INLINE Column column_of(const Transition& transition, const Saved& saved, int64_t row, int32_t label) {
  const Layout& support = transition.support;
  int64_t begin = support.column_start[label], size = support.column_start[label + 1] - begin;
  int64_t offset = transition.per_sample ? row * support.widest_column : begin;
  return {support.source + begin, saved.s + offset, saved.log_s ? saved.log_s + offset : nullptr, size};
}

// The state of rows from their sums of e and of s e, and their likelihood. See `needs_log_space`.
MF_INLINE std::pair<RowState<Vec>, Likelihood<Vec>> in_linear_space(Vec shift, RowSums sums,
                                                                    const Leak& leak) {
  Vec inverse = 1.f / sums.all, emitted = sums.emitted * inverse;
  Likelihood<Vec> l = likelihood(emitted, leak);
  return {{shift, l.kept * inverse, leak.keep * inverse / leak.mixed(emitted), 0.f, l.leak_slope}, l};
}

// A bit for each lane whose row must go through `LogColumn`.
MF_INLINE uint32_t needs_log_space(RowSums sums, const Leak& leak) {
  return bits_of(leak.keep * sums.emitted + leak.floor * sums.all < kLinearLimit * sums.all);
}

MF_INLINE RowState<float> lane_of(const RowState<Vec>& rows, int lane) {
  return {rows.shift.v[lane], rows.softmax_scale.v[lane], rows.share_scale.v[lane], rows.column_shift.v[lane],
          rows.grad_leak.v[lane]};
}

MF_INLINE void set_lane(RowState<Vec>& rows, int lane, const RowState<float>& row) {
  set_lane(rows.shift, lane, row.shift);
  set_lane(rows.softmax_scale, lane, row.softmax_scale);
  set_lane(rows.share_scale, lane, row.share_scale);
  set_lane(rows.column_shift, lane, row.column_shift);
  set_lane(rows.grad_leak, lane, row.grad_leak);
}

// One row's column in log space. The row's logits lie `step` apart, from the element `offset`.
struct LogColumn {
  const Matrix& logits;
  int64_t offset, step;
  Column column;
  float shift;

  float shifted(int64_t i) const {
    float z;
    read(logits, 0, offset + column.source[i] * step, 1, &z);
    return z - shift;
  }
  float term(int64_t i) const {
    return shifted(i) + (column.log_s ? column.log_s[i] : column.s[i] > 0 ? logf(column.s[i]) : -kInfinity);
  }

  // Puts right one lane of what `in_linear_space` gave.
  __attribute__((noinline)) void redo(int lane, float row_sum, const Leak& leak, RowState<Vec>& rows,
                                      Likelihood<Vec>& all) const {
    LogSum<float> sum;
    for (int64_t i = 0; i < column.size; ++i) sum.shift = mf::max(term(i), sum.shift);
    double exact = 0;
    for (int64_t i = 0; i < column.size; ++i) exact += expf(term(i) - sum.shift);
    sum.sum = float(exact);
    Likelihood<float> l = likelihood({0.f, row_sum}, sum, leak);
    set_lane(rows, lane,
             {shift, l.kept / row_sum, l.kept * inverse_or_zero(sum.sum), sum.shift, l.leak_slope});
    all.log.v[lane] = l.log, all.kept.v[lane] = l.kept;
  }

  // Calls take(i, the gradient in source i's logit, that in its ln s), for a row scaled by grad_output.
  template <class Take>
  __attribute__((noinline)) void differentiate(const RowState<float>& row, Take take) const {
    for (int64_t i = 0; i < column.size; ++i) {
      float share = row.share_scale * expf(term(i) - row.column_shift);
      take(i, row.softmax_scale * expf(shifted(i)) - share, -share);
    }
  }
};

template <class T>
class ShortColumns {
  alignas(64) T logits_[kShortColumn][kLanes];
  alignas(64) float s_[kShortColumn][kLanes];
  Vec exps_[kShortColumn];
  int depth_ = 0;

 public:
  MF_INLINE void clear() { depth_ = 0; }

  MF_INLINE void gather(int lane, const T* logits, const Column& column) {
    for (; depth_ < column.size; ++depth_) store(logits_[depth_], -kInfinity), store(s_[depth_], 0.f);
    for (int64_t i = 0; i < column.size; ++i) {
      logits_[i][lane] = logits[column.source[i]];
      s_[i][lane] = column.s[i];
    }
  }

  // Each row's sum of s e.
  MF_INLINE Vec exponentiate(Vec shift) {
    Vec sum = 0.f;
    for (int i = 0; i < depth_; ++i) sum += (exps_[i] = exp_below(load(logits_[i]), shift)) * load(s_[i]);
    return sum;
  }

  // Replaces the logits by their gradients, and s by the gradients in ln s.
  MF_INLINE void differentiate(const RowState<Vec>& rows) {
    for (int i = 0; i < depth_; ++i) {
      Vec s = load(s_[i]);
      store(logits_[i], exps_[i] * (rows.softmax_scale - rows.share_scale * s));
      store(s_[i], -(rows.share_scale * exps_[i]) * s);
    }
  }

  MF_INLINE void scatter(int lane, const Column& column, T* grad_logits, float* tally) const {
    if (grad_logits)
      for (int64_t i = 0; i < column.size; ++i) grad_logits[column.source[i]] = logits_[i][lane];
    if (tally)
      for (int64_t i = 0; i < column.size; ++i) tally[i] += s_[i][lane];
  }
};

constexpr int64_t kColumnBlock = 1024;

// Calls body(first source, sources, their logits side by side) for each block of a long column.
template <class T, class Body>
MF_INLINE void each_column_block(const T* logits, const Column& column, Body body) {
  alignas(64) T gathered[kColumnBlock];
  bool contiguous = column.contiguous();
  for (int64_t begin = 0; begin < column.size; begin += kColumnBlock) {
    int64_t size = std::min(kColumnBlock, column.size - begin);
    if (!contiguous)
      for (int64_t i = 0; i < size; ++i) gathered[i] = logits[column.source[begin + i]];
    body(begin, size, contiguous ? logits + column.source[begin] : gathered);
  }
}

// Each lane's sum of s e over one long column.
template <class T>
Vec long_column_sum(const T* logits, const Column& column, Vec shift) {
  Vec sum = 0.f;
  each_column_block(logits, column, [&](int64_t begin, int64_t size, const T* z) MF_LAMBDA {
    sum += exponentiate<true, false>(z, size, shift, column.s + begin, nullptr, {z, z}).emitted;
  });
  return sum;
}

// Writes the gradient in a long column's logits, and adds that in its ln s to `tally`. Either may be null.
template <class T>
void long_column_gradient(const T* logits, const Column& column, const RowState<float>& row, T* grad_logits,
                          float* tally) {
  alignas(64) T scattered[kColumnBlock];
  bool direct = grad_logits && column.contiguous();
  Vec shift = row.shift, softmax_scale = row.softmax_scale, share_scale = row.share_scale;
  each_column_block(logits, column, [&](int64_t begin, int64_t size, const T* z) MF_LAMBDA {
    T* out = direct ? grad_logits + column.source[begin] : scattered;
    const float* cells = column.s + begin;
    each_overlapping_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
      prefetch(z + i, 4096);
      Vec e = exp_below(load(z + i, n), shift), s = load(cells + i, n);
      store(out + i, e * (softmax_scale - share_scale * s), n);
      if (tally)
        store(tally + begin + i, load(tally + begin + i, n) - padded(share_scale * e * s, n, 0.f), n);
    });
    if (grad_logits && !direct)
      for (int64_t i = 0; i < size; ++i) grad_logits[column.source[begin + i]] = scattered[i];
  });
}

}  // namespace mf::MF_ISA
