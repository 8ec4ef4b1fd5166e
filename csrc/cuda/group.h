// Threads that work together: a power of two of neighbours, from one thread to a whole block.
//
// Every thread of the block must reach each reduction, even if its group has nothing to do. Reductions are
// butterflies, so their order is fixed and every lane gets the result.
#pragma once

#ifdef MF_EMULATED
#include <cuda_emulator.h>
#else
#include "device.h"
#endif

#include <cstring>

#include "../maths/likelihood.h"

namespace mf::gpu {

constexpr int kWarp = 32, kMostWarps = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

using mf::max, mf::min;
MF_INLINE int min(int a, int b) { return a < b ? a : b; }
MF_INLINE int max(int a, int b) { return a > b ? a : b; }

// Numbers that are added up side by side.
template <int kSize>
struct Floats {
  static constexpr int kCount = kSize;
  float at[kSize];

  MF_DEVICE float& operator[](int i) { return at[i]; }
  MF_DEVICE float operator[](int i) const { return at[i]; }
  MF_DEVICE Floats operator+(Floats other) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) other.at[i] += at[i];
    return other;
  }
};

template <class To, class From>
MF_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

struct Add {
  template <class V>
  MF_DEVICE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Max {
  MF_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Merge {
  MF_DEVICE LogSum<float> operator()(LogSum<float> a, LogSum<float> b) const { return merge(a, b); }
};

// Reduces over each `width` neighbours in a warp.
template <class V, class Op>
MF_DEVICE V butterfly(V value, int width, Op op) {
  constexpr int kSize = sizeof(V) / sizeof(float);
#pragma unroll
  for (int offset = 1; offset < kWarp; offset *= 2) {
    if (offset >= width) break;
    auto other = bits_as<Floats<kSize>>(value);
#pragma unroll
    for (int i = 0; i < kSize; ++i) other[i] = __shfl_xor_sync(kAllLanes, other[i], offset);
    value = op(value, bits_as<V>(other));
  }
  return value;
}

struct Group {
  int lanes, lane;
  int index;  // among the groups of the block

  MF_DEVICE explicit Group(int lanes) : lanes(lanes) {
    lane = threadIdx.x & (lanes - 1), index = threadIdx.x >> (__ffs(lanes) - 1);
  }

  static MF_DEVICE Group block() { return Group(blockDim.x); }

  template <class V, class Op>
  MF_DEVICE V reduce(V value, Op op) const {
    value = butterfly(value, lanes, op);
    if (lanes <= kWarp) return value;
    constexpr int kSize = sizeof(V) / sizeof(float);
    auto& of_warp = shared<Floats<kSize>[kMostWarps]>();
    int warp = threadIdx.x / kWarp, warps = lanes / kWarp;
    if (lane % kWarp == 0) of_warp[warp] = bits_as<Floats<kSize>>(value);
    __syncthreads();
    value = bits_as<V>(of_warp[(warp & -warps) + (lane & (warps - 1))]);
    __syncthreads();
    return butterfly(value, warps, op);
  }

  template <class V>
  MF_DEVICE V sum(V value) const {
    return reduce(value, Add{});
  }

  // The sum of an array that other blocks may have written.
  MF_DEVICE float sum(const float* terms, int count) const {
    float own = 0.f;
    for (int i = lane; i < count; i += lanes) own += __ldcg(terms + i);
    return sum(own);
  }

  // Whether it holds for any thread that must reach the same reductions as this one.
  MF_DEVICE bool any_nearby(bool flag) const {
    return lanes <= kWarp ? __any_sync(kAllLanes, flag) : __syncthreads_or(flag);
  }

  // Orders the memory accesses of the group.
  MF_DEVICE void sync() const {
    if (lanes <= kWarp) __syncwarp();
    else __syncthreads();
  }
};

// Whether this block is the last of `blocks` to come by. If so, it sees what the first thread of each wrote.
//
// The ticket is memory that nobody has zeroed, since that would take a launch. So a count carries a 44-bit
// tag, and whoever finds none starts one. The last block wipes it.
MF_DEVICE bool takes_last_ticket(uint64_t* ticket, int blocks) {
  constexpr uint64_t kTag = 0xffd9e3779b900000, kCountBits = 20;
  auto tagged = [](uint64_t word) { return word >> kCountBits == kTag >> kCountBits; };
  bool last = false;
  if (threadIdx.x == 0) {
    uint64_t before = count_releasing(ticket);
    if (!tagged(before)) {
      for (uint64_t seen = before + 1; !tagged(seen);) seen = replace_if(ticket, seen, kTag);
      before = count_releasing(ticket);
    }
    if ((last = before == kTag + (blocks - 1))) __threadfence(), replace_if(ticket, kTag + blocks, 0);
  }
  return __syncthreads_or(last);
}

}  // namespace mf::gpu
