// The two passes over a row of logits: its log-sum-exp, and a multiple of its softmax.
#pragma once

#include "../maths/likelihood.h"
#include "elementary.h"
#include "memory.h"

namespace mf::MF_ISA {

// Logits go in blocks that stay in the first-level cache between the maximum and the sum, so memory is
// read once; the next block is fetched while this one's exponentials are taken.
constexpr int64_t kBlock = 1024;

// An address as a number: fetching past the end of the logits is harmless, but pointing there is not.
MF_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + bytes));
}

// Each lane's largest logit.
template <class T>
MF_INLINE Vec lane_max(const T* logits, int64_t size) {
  Vec a = kLowest, b = kLowest;
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    a = max(a, max(load(logits + i), load(logits + i + kLanes)));
    b = max(b, max(load(logits + i + 2 * kLanes), load(logits + i + 3 * kLanes)));
  }
  each_vector(size - i,
              [&](int64_t j, auto n) MF_LAMBDA { a = max(a, padded(load(logits + i + j, n), n, kLowest)); });
  return max(max(a, b), kLowest);
}

// Each lane's sum of exp(z - shift).
template <class T>
MF_INLINE Vec lane_sum(const T* logits, int64_t size, Vec shift) {
  Vec sum = 0.f;
  each_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
    prefetch(logits + i, 4 * kBlock);
    sum += padded(exp(load(logits + i, n) - shift), n, 0.f);
  });
  return sum;
}

// Joins the lanes of one sum, and leaves the result in every lane.
MF_INLINE LogSum<Vec> join_lanes(LogSum<Vec> lanes) {
  Vec shift = across<Max>(lanes.shift);
  return {shift, across<Add>(lanes.sum * exp(lanes.shift - shift))};
}

// Each lane's sum over a stretch of a long row.
template <class T>
LogSum<Vec> long_row_sum(const T* logits, int64_t size) {
  LogSum<Vec> lanes;
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    int64_t length = std::min(kBlock, size - begin);
    Vec shift = lane_max(logits + begin, length);
    LogSum<Vec> block{shift, lane_sum(logits + begin, length, shift)};
    lanes = begin ? merge(lanes, block) : block;
  }
  return lanes;
}

// The sums of kLanes short rows, one per lane. Their reductions across lanes are shared.
template <class T>
MF_INLINE LogSum<Vec> short_row_sums(const T* const* rows, int64_t size) {
  Vec square[kLanes];
  float shifts[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) square[lane] = lane_max(rows[lane], size);
  Vec shift = across_each<Max>(square);
  store(shifts, shift);
  for (int lane = 0; lane < kLanes; ++lane) square[lane] = lane_sum(rows[lane], size, shifts[lane]);
  return {shift, across_each<Add>(square)};
}

// out = scale * exp(logits - shift)
template <class T>
MF_INLINE void write_softmax(const T* logits, T* out, int64_t size, Vec shift, Vec scale) {
  each_vector(size, [&](int64_t i, auto n)
                        MF_LAMBDA { store(out + i, scale * exp(load(logits + i, n) - shift), n); });
}

}  // namespace mf::MF_ISA
