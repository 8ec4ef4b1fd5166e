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

constexpr int64_t kStep = 4 * kLanes;  // a loop takes this many between prefetches
template <class T>
constexpr int kLinesPerStep = (kStep * sizeof(T) + 63) / 64;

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
__attribute__((noinline)) RowSums exponentiate(const T* logits, int64_t size, Vec shift, const float* s,
                                               float* exps, Ahead ahead) {
  constexpr int64_t kRun = 32 * kStep;  // summing in two levels keeps a long row's error small
  auto take = [&](RowSums& into, int64_t j, auto n) MF_LAMBDA {
    Vec e = exp_below(load(logits + j, n), shift);
    if constexpr (kKeeps) store(exps + j, e, n);
    e = padded(e, n, 0.f);
    into.all += e;
    if constexpr (kSpans) into.emitted += e * load(s + j, n);
  };
  RowSums sums;
  int64_t i = 0;
  while (i + kStep <= size) {
    RowSums run;
    for (int64_t end = std::min(i + kRun, size); i + kStep <= end; i += kStep) {
      unrolled<kLinesPerStep<T>>([&](int line) MF_LAMBDA {
        prefetch(ahead.reads, i * sizeof(T) + 64 * line);
        if constexpr (kKeeps) prefetch(ahead.writes, i * sizeof(T) + 64 * line);
      });
      unrolled<4>([&](int k) MF_LAMBDA { take(run, i + k * kLanes, Whole{}); });
    }
    sums.all += run.all, sums.emitted += run.emitted;
  }
  each_overlapping_vector(i, size, [&](int64_t j, auto n) MF_LAMBDA { take(sums, j, n); });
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

// The softmax of up to kLanes rows, with one row in each lane.
struct TileSoftmax {
  Vec shift;
  RowSums sums;
  int32_t top[kLanes];
};

// The rows share their reductions across lanes. sum_row(lane, shift) returns the `RowSums` of one.
template <class T, class SumRow>
MF_INLINE TileSoftmax softmax_of_rows(const T* const* logits, int rows, int64_t size, bool with_tops,
                                      SumRow sum_row) {
  TileSoftmax found;
  Vec largest[kLanes], blocks[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    Peak peak = lane < rows ? find_peak(logits[lane], size) : Peak{};
    largest[lane] = peak.largest, blocks[lane] = peak.block;
  }
  Vec shift = found.shift = across_each<Max>(largest);

  if (with_tops) {
    Vec block = 0.f, places[kLanes];
    if (size > kBlock) {
      for (int lane = 0; lane < rows; ++lane)
        blocks[lane] = select(largest[lane] == shift.v[lane], blocks[lane], kInfinity);
      block = across_each<Min>(blocks);
    }
    for (int lane = rows; lane < kLanes; ++lane) places[lane] = 0.f;
    for (int lane = 0; lane < rows; ++lane) {
      found.top[lane] = int32_t(block_start(int64_t(block.v[lane]), size));
      places[lane] = first_place(logits[lane] + found.top[lane], size, shift.v[lane]);
    }
    Ints place = __builtin_convertvector(across_each<Min>(places).v, Ints);
    for (int lane = 0; lane < rows; ++lane) found.top[lane] += place[lane];
  }

  Vec all[kLanes], emitted[kLanes];
  for (int lane = rows; lane < kLanes; ++lane) all[lane] = emitted[lane] = 1.f;
  for (int lane = 0; lane < rows; ++lane) {
    RowSums sums = sum_row(lane, Vec(shift.v[lane]));
    all[lane] = sums.all, emitted[lane] = sums.emitted;
  }
  found.sums = {across_each<Add>(all), across_each<Add>(emitted)};
  return found;
}

// How many rows a tile takes. Long ones are fewer, so that their exponentials stay in cache.
inline int rows_in_cache(int64_t classes) { return int(std::clamp<int64_t>(8192 / classes, 1, kLanes)); }

template <class T>
MF_INLINE Ahead ahead_of(const Model& model, int64_t row, int tile_rows, const Matrix& grad_logits) {
  uintptr_t next = uintptr_t(model.logits.data) + (row + tile_rows) * model.logits.stride * sizeof(T);
  return {reinterpret_cast<const void*>(next), row_of<T>(grad_logits ? grad_logits : model.logits, row)};
}

// out = exp(z - shift) * factor(offset, lanes). The exponentials come from `exps`, unless that is null.
// They may lie in `out` itself.
// The factors' only NaN must be NAN itself, as `with_plain_nan` leaves it.
template <class T, class Factor>
MF_INLINE void write_scaled(const T* logits, const float* exps, T* out, int64_t size, Vec shift,
                            Factor factor) {
  constexpr int64_t kBytesAhead = 4096;
  int64_t i = 0;
  auto write_step = [&](auto e) MF_LAMBDA {
    unrolled<2>([&](int k) MF_LAMBDA {
      int64_t j = i + 2 * k * kLanes;
      store_pair(out + j, e(j) * factor(j, Whole{}), e(j + kLanes) * factor(j + kLanes, Whole{}));
    });
  };
  Vec last = exps && size >= kLanes ? load(exps + size - kLanes) : 0.f;  // before `out` overwrites it
  for (; exps && i + kStep <= size; i += kStep)
    write_step([&](int64_t j) MF_LAMBDA { return load(exps + j); });
  for (; i + kStep <= size; i += kStep) {
    unrolled<kLinesPerStep<T>>([&](int line) MF_LAMBDA { prefetch(logits + i, kBytesAhead + 64 * line); });
    write_step([&](int64_t j) MF_LAMBDA { return exp_below(load(logits + j), shift); });
  }
  each_overlapping_vector(i, size, [&](int64_t j, auto n) MF_LAMBDA {
    constexpr bool kOverlaps = std::is_same_v<decltype(n), Overlap>;
    Vec own = !exps ? exp_below(load(logits + j, n), shift) : kOverlaps ? last : load(exps + j, n);
    store(out + j, own * factor(j, n), n);
  });
}

MF_INLINE Vec with_plain_nan(Vec x) { return select(x == x, x, NAN); }

}  // namespace mf::MF_ISA
