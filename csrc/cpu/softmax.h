// The two passes over a row of logits: its log-sum-exp, and a multiple of its softmax.
#pragma once

#include "../maths/learning.h"
#include "elementary.h"
#include "memory.h"

namespace mf::MF_ISA {

// Logits go in blocks that stay in the first-level cache between the maximum and the sum, so memory is
// read once; the next block is fetched while this one's exponentials are taken.
constexpr int64_t kBlock = 1024;

struct ExpSums {
  LogSum<Vec> plain;
  Vec sharp = 0.f;  // the same sum with the logits sharpened; only where the loss learns
};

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

// Each lane's sums of exp(z - shift).
template <bool kLearns, class T>
MF_INLINE ExpSums lane_sums(const T* logits, int64_t size, Vec shift) {
  ExpSums sums{{shift}};
  each_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
    prefetch(logits + i, 4 * kBlock);
    Vec e = padded(exp(load(logits + i, n) - shift), n, 0.f);
    sums.plain.sum += e;
    if constexpr (kLearns) sums.sharp += sharpen(e);
  });
  return sums;
}

// The same sums about a shift that is no smaller.
MF_INLINE ExpSums rebase(const ExpSums& sums, Vec shift) {
  Vec scale = exp(sums.plain.shift - shift);
  return {{shift, sums.plain.sum * scale}, sums.sharp * sharpen(scale)};
}

MF_INLINE ExpSums merge(ExpSums a, ExpSums b) {
  Vec shift = max(a.plain.shift, b.plain.shift);
  a = rebase(a, shift), b = rebase(b, shift);
  return {{shift, a.plain.sum + b.plain.sum}, a.sharp + b.sharp};
}

// Joins the lanes of one row, and leaves the result in every lane.
MF_INLINE ExpSums join_lanes(ExpSums lanes) {
  lanes = rebase(lanes, across<Max>(lanes.plain.shift));
  return {{lanes.plain.shift, across<Add>(lanes.plain.sum)}, across<Add>(lanes.sharp)};
}

// Each lane's sums over a stretch of a long row.
template <bool kLearns, class T>
ExpSums long_row_sums(const T* logits, int64_t size) {
  ExpSums lanes;
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    int64_t length = std::min(kBlock, size - begin);
    lanes = merge(lanes, lane_sums<kLearns>(logits + begin, length, lane_max(logits + begin, length)));
  }
  return lanes;
}

// The sums of kLanes short rows, one per lane. Their reductions across lanes are shared.
template <bool kLearns, class T>
MF_INLINE ExpSums short_row_sums(const T* const* rows, int64_t size) {
  Vec plain[kLanes], sharp[kLanes];
  float shifts[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) plain[lane] = lane_max(rows[lane], size);
  Vec shift = across_each<Max>(plain);
  store(shifts, shift);
  for (int lane = 0; lane < kLanes; ++lane) {
    ExpSums sums = lane_sums<kLearns>(rows[lane], size, shifts[lane]);
    plain[lane] = sums.plain.sum;
    if constexpr (kLearns) sharp[lane] = sums.sharp;
  }
  return {{shift, across_each<Add>(plain)}, kLearns ? across_each<Add>(sharp) : Vec(0.f)};
}

// out = scale * exp(logits - shift)
template <class T>
MF_INLINE void write_softmax(const T* logits, T* out, int64_t size, Vec shift, Vec scale) {
  each_vector(size, [&](int64_t i, auto n)
                        MF_LAMBDA { store(out + i, scale * exp(load(logits + i, n) - shift), n); });
}

}  // namespace mf::MF_ISA
