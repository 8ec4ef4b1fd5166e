// The two passes over a row of logits: its log-sum-exp, and a multiple of its softmax.
#pragma once

#include "../maths/likelihood.h"
#include "elementary.h"
#include "memory.h"

namespace mf::MF_ISA {

// Logits go in blocks that stay in the first-level cache between the maximum and the sum, so memory is
// read once; the next block is fetched while this one's exponentials are taken.
constexpr int64_t kBlock = 1024;
constexpr int64_t kShortRow = 512;  // up to here, a whole tile of rows stays in that cache

// An address as a number: fetching past the end of the logits is harmless, but pointing there is not.
MF_INLINE void prefetch(const void* reading) {
  constexpr uintptr_t kBytesAhead = 12288;
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(reading) + kBytesAhead));
}

// The largest logit, in some lane. 16-bit floats are compared as integers, twice as many at a time and with
// no decoding: the largest is the greatest, unless all are negative, and then it is the least. `size` is a
// multiple of 4 * kLanes.
template <class T>
MF_INLINE Vec packed_max(const T* logits, int64_t size) {
  using Packed = int16_t __attribute__((vector_size(4 * kLanes)));
  Packed greatest = Packed{} + int16_t{INT16_MIN}, least = Packed{} + int16_t{INT16_MAX};
  for (int64_t i = 0; i < size; i += 4 * kLanes) {
    Packed a, b;
    std::memcpy(&a, logits + i, sizeof a);
    std::memcpy(&b, logits + i + 2 * kLanes, sizeof b);
    Packed high = a > b ? a : b, low = a < b ? a : b;
    greatest = high > greatest ? high : greatest;
    least = low < least ? low : least;
  }
  Packed largest = greatest < 0 ? least : greatest;
  T halves[2 * kLanes];
  std::memcpy(halves, &largest, sizeof halves);
  return max(load(halves), load(halves + kLanes));
}

// The largest logit, in some lane.
template <class T>
MF_INLINE Vec lane_max(const T* logits, int64_t size) {
  Vec a = kLowest, b = kLowest;
  int64_t i = 0;
  if constexpr (sizeof(T) == 2)
    if (size >= 8 * kLanes) a = packed_max(logits, i = size & -(4 * kLanes));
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
    prefetch(logits + i);
    sum += padded(exp(load(logits + i, n) - shift), n, 0.f);
  });
  return sum;
}

// Adds up the lanes of a sum that has one shift, and leaves the result in every lane.
MF_INLINE LogSum<Vec> join_lanes(LogSum<Vec> lanes) { return {lanes.shift, across<Add>(lanes.sum)}; }

// Calls body(first logit, logits, their largest) for each block. The largest is found a block ahead, so that
// its chain of comparisons runs beside the exponentials of the block before.
template <class T, class Body>
MF_INLINE void each_block(const T* logits, int64_t size, Body body) {
  auto largest = [&](int64_t begin) MF_LAMBDA {
    return across<Max>(lane_max(logits + begin, std::min(kBlock, size - begin)));
  };
  Vec next = largest(0);
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    Vec shift = next;
    if (begin + kBlock < size) next = largest(begin + kBlock);
    body(begin, std::min(kBlock, size - begin), shift);
  }
}

// Each lane's sum over a stretch of a long row. All lanes have the same shift.
template <class T>
LogSum<Vec> long_row_sum(const T* logits, int64_t size) {
  LogSum<Vec> lanes;
  each_block(logits, size, [&](int64_t begin, int64_t length, Vec shift) MF_LAMBDA {
    LogSum<Vec> block{shift, lane_sum(logits + begin, length, shift)};
    lanes = begin ? merge(lanes, block) : block;
  });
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

// out = scale * exp(logits - shift). Rounding to 16 bits hides the error of the shorter polynomial.
template <class T>
MF_INLINE void write_softmax(const T* logits, T* out, int64_t size, Vec shift, Vec scale) {
  std::conditional_t<sizeof(T) == 2, ScaledExp<kRoughExp2>, ScaledExp<kExp2>> scaled_exp(scale);
  each_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
    prefetch(logits + i);
    store(out + i, scaled_exp(load(logits + i, n) - shift), n);
  });
}

}  // namespace mf::MF_ISA
