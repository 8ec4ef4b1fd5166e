// The three sweeps over a row of logits: its largest, its exponentials, and its gradient. Only the first
// reads memory, and the second prefetches for it. The third takes the exponentials that the second kept, or
// makes the same bits again.
#pragma once

#include <array>

#include "../maths/likelihood.h"
#include "elementary.h"
#include "memory.h"

namespace mf::MF_ISA {

constexpr int64_t kBlock = 16 * kLanes;  // the top class is looked for in one block of this many logits

// The address is a number, since fetching past the end of a tensor is harmless but pointing there is not.
MF_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + bytes), 0, 2);
}

// The largest logit of a block, in some lane. 16-bit floats are compared as integers, twice as many at a time
// and with no decoding: the largest is the greatest, unless all are negative, and then it is the least.
template <class T>
MF_INLINE Vec block_max(const T* logits) {
  if constexpr (sizeof(T) == 4) {
    Vec a = load(logits), b = load(logits + kLanes);
#pragma GCC unroll 8
    for (int i = 2 * kLanes; i < kBlock; i += 2 * kLanes)
      a = max(a, load(logits + i)), b = max(b, load(logits + i + kLanes));
    return max(a, b);
  } else {
    using Packed = int16_t __attribute__((vector_size(4 * kLanes)));
    Packed greatest, least, next;
    std::memcpy(&greatest, logits, sizeof greatest);
    least = greatest;
#pragma GCC unroll 8
    for (int i = 2 * kLanes; i < kBlock; i += 2 * kLanes) {
      std::memcpy(&next, logits + i, sizeof next);
      greatest = next > greatest ? next : greatest;
      least = next < least ? next : least;
    }
    Packed largest = greatest < 0 ? least : greatest;
    T halves[2 * kLanes];
    std::memcpy(halves, &largest, sizeof halves);
    return max(load(halves), load(halves + kLanes));
  }
}

// Each lane's largest logit, and the first block in which that lane saw it.
struct Peak {
  Vec largest = kLowest, block = 0.f;

  // The first block that holds `shift`, the row's largest, in some lane; the others are greater.
  MF_INLINE Vec first_block(Vec shift) const { return select(largest == shift, block, kInfinity); }
};

// The last block steps back to be whole.
MF_INLINE int64_t block_start(int64_t block, int64_t size) {
  return std::max<int64_t>(std::min(block * kBlock, size - kBlock), 0);
}

template <class T>
MF_INLINE Peak find_peak(const T* logits, int64_t size) {
  Peak peak;
  if (size < kBlock) {
    each_overlapping_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
      Vec z = load(logits + i, n);
      if constexpr (std::is_same_v<decltype(n), int>) z = padded(z, n, kLowest);
      peak.largest = max(z, peak.largest);
    });
    return peak;
  }
  Vec block = 0.f;
  for (int64_t begin = 0; begin < size; begin += kBlock, block += 1.f) {
    Vec largest = block_max(logits + std::min(begin, size - kBlock));
    peak.block = select(peak.largest < largest, block, peak.block);
    peak.largest = max(largest, peak.largest);
  }
  return peak;
}

inline constexpr auto kPlaces = [] {
  std::array<float, kBlock> places{};
  for (int i = 0; i < kBlock; ++i) places[i] = float(i);
  return places;
}();

// The first place of `shift` in the block at `logits`, in some lane; the others are greater. Where only a
// broken row has none, it is the last place.
template <class T>
MF_INLINE Vec first_place(const T* logits, int64_t row_size, Vec shift) {
  int64_t size = std::min(row_size, kBlock);
  Vec last = kPlaces[size - 1], first = last;
  each_overlapping_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
    first = min(first, select(load(logits + i, n) == shift, load(kPlaces.data() + i), last));
  });
  return first;
}

// Each lane's sums of e = exp(z - shift), and of s e.
struct RowSums {
  Vec all = 0.f, emitted = 0.f;
};

// What a sweep prefetches while it works out exponentials: the same stretch of two other rows.
struct Ahead {
  const void *reads, *writes;
};

// With kSpans, `s` is a column that spans the row. With kKeeps, the exponentials are written to `exps`.
template <bool kSpans, bool kKeeps, class T>
MF_INLINE RowSums exponentiate(const T* logits, int64_t size, Vec shift, const float* s, float* exps,
                               Ahead ahead) {
  constexpr int64_t kRun = 128 * kLanes;  // summing in two levels keeps a long row's error small
  RowSums sums;
  for (int64_t begin = 0, length; begin < size; begin += length) {
    length = size - begin < 2 * kRun ? size - begin : kRun;
    RowSums run;
    each_overlapping_vector(length, [&](int64_t offset, auto n) MF_LAMBDA {
      int64_t i = begin + offset;
      prefetch(ahead.reads, i * sizeof(T));
      Vec e = exp_below(load(logits + i, n), shift);
      if constexpr (kKeeps) store(exps + i, e, n), prefetch(ahead.writes, i * sizeof(T));
      e = padded(e, n, 0.f);
      run.all += e;
      if constexpr (kSpans) run.emitted += e * load(s + i, n);
    });
    sums.all += run.all, sums.emitted += run.emitted;
  }
  return sums;
}

// The same, where `s` and `exps` may be null.
template <class T>
MF_INLINE RowSums exponentiate(const T* logits, int64_t size, Vec shift, const float* s, float* exps,
                               Ahead ahead) {
  if (s)
    return exps ? exponentiate<true, true>(logits, size, shift, s, exps, ahead)
                : exponentiate<true, false>(logits, size, shift, s, exps, ahead);
  return exps ? exponentiate<false, true>(logits, size, shift, s, exps, ahead)
              : exponentiate<false, false>(logits, size, shift, s, exps, ahead);
}

// A whole row on its own, with every result in every lane.
struct RowSoftmax {
  Vec shift, sum;
  int64_t top;
};

template <class T>
RowSoftmax softmax_of_row(const T* logits, int64_t size, float* exps, Ahead ahead) {
  Peak peak = find_peak(logits, size);
  Vec shift = across<Max>(peak.largest);
  int64_t begin = size <= kBlock ? 0 : block_start(int64_t(across<Min>(peak.first_block(shift)).v[0]), size);
  int64_t top = begin + int64_t(across<Min>(first_place(logits + begin, size, shift)).v[0]);
  return {shift, across<Add>(exponentiate(logits, size, shift, nullptr, exps, ahead).all), top};
}

// out = exp(z - shift) * factor(offset, lanes). The exponentials come from `exps`, unless that is null.
template <class T, class Factor>
MF_INLINE void write_scaled(const T* logits, const float* exps, T* out, int64_t size, Vec shift,
                            Factor factor) {
  constexpr int64_t kBytesAhead = 4096;
  if (exps)
    return each_overlapping_vector(
        size, [&](int64_t i, auto n) MF_LAMBDA { store(out + i, load(exps + i, n) * factor(i, n), n); });
  each_overlapping_vector(size, [&](int64_t i, auto n) MF_LAMBDA {
    prefetch(logits + i, kBytesAhead);
    store(out + i, exp_below(load(logits + i, n), shift) * factor(i, n), n);
  });
}

}  // namespace mf::MF_ISA
