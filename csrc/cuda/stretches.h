// How the blocks of a split row share their sums, while each keeps its own stretch in shared memory.
//
// A block publishes its sums, and waits for the others'. A row's blocks are neighbours in the grid, so they
// start together and the wait is short. But no GPU promises that, so the wait is bounded: a block that runs
// out of patience sums the missing stretch itself. The sums are the same whoever makes them.
// Each word says by itself whether it has been written, so no fence is needed.
#pragma once

#include "row_sums.h"

namespace mf::gpu {

template <int kLabels>
class Stretches {
  using Sums = RowSums<kLabels>;
  static constexpr int kSize = sizeof(Sums) / sizeof(uint32_t);
  static_assert(kSize <= kPerStretch);
  struct Words {
    uint32_t at[kSize];
  };

  uint32_t* words_;
  int splits_;

  MF_DEVICE bool read(int split, Sums& sums) const {
    Words words;
    bool written = true;
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      written &= (words.at[i] = load_relaxed(words_ + split * kPerStretch + i)) != kNotYet;
    sums = bits_as<Sums>(words);
    return written;
  }

 public:
  MF_DEVICE Stretches(const Pass& pass, Row row)
      : words_(pass.saved.stretches + row.index * pass.grid.splits * kPerStretch),
        splits_(pass.grid.splits) {}

  MF_DEVICE void publish(int split, const Sums& sums) const {
    if (threadIdx.x != 0) return;
    Words words = bits_as<Words>(sums);
#pragma unroll
    for (int i = 0; i < kSize; ++i)  // kNotYet is a NaN, and so is the number before it
      store_relaxed(words_ + split * kPerStretch + i, words.at[i] == kNotYet ? kNotYet - 1 : words.at[i]);
  }

  // Gives every thread of the block the sums of the whole row, or else returns a split that is missing.
  MF_DEVICE int gather(Sums& sums) const {
    Group warp(kWarp);
    int missing = kNoClass;
    sums = {};
#pragma unroll 1
    for (int split = warp.lane; split < splits_ && missing == kNoClass; split += kWarp) {
      Sums other;
      for (int tries = 0; !read(split, other) && missing == kNoClass; pause())
        if (++tries > kPatience) missing = split;
      sums.absorb(other);
    }
    sums.agree(warp), sums.add_up(warp);
    if (!__syncthreads_or(missing != kNoClass)) return kNoClass;
    return Group::block().reduce(missing, [](int a, int b) { return min(a, b); });
  }
};

}  // namespace mf::gpu
