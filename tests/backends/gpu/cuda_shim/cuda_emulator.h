// Stands in for csrc/cuda/card.h and for CUDA's built-in names, so that the kernels compile for the CPU.
#pragma once

#include <atomic>
#include <cfloat>

#include "halves.h"
#include "scheduler.h"
#include "work.h"

#define MF_DEVICE inline
#define MF_COLD inline
#define MF_KERNEL(registers) void
#define MF_REFUSE(fault, format, ...) emulator::refuse(format, __VA_ARGS__)
#define __grid_constant__

#define threadIdx (emulator::position().thread)
#define blockIdx (emulator::position().block)
#define blockDim (emulator::position().block_size)
#define gridDim (emulator::position().grid_size)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

namespace emulator {

inline void check_mask(unsigned mask) {
  if (mask != ~0u) fail("only whole warps are emulated");
}

inline float flushed(float x) { return fabsf(x) < FLT_MIN ? 0.f : x; }

inline void check_alignment(const void* vector) {
  if (reinterpret_cast<uintptr_t>(vector) % sizeof(uint4)) fail("a vector is misaligned");
}

}  // namespace emulator

#define MF_CALLER emulator::Line line = emulator::Line::current()

inline void __syncthreads(MF_CALLER) { emulator::sync_block(false, line); }
inline int __syncthreads_or(int flag, MF_CALLER) { return emulator::sync_block(flag, line) != 0; }
inline void __syncwarp(MF_CALLER) { emulator::sync_warp(line); }

inline unsigned __ballot_sync(unsigned mask, int flag, MF_CALLER) {
  emulator::check_mask(mask);
  return emulator::ballot(flag, line);
}

inline int __any_sync(unsigned mask, int flag, MF_CALLER) { return __ballot_sync(mask, flag, line) != 0; }

inline float __shfl_xor_sync(unsigned mask, float x, int offset, MF_CALLER) {
  emulator::check_mask(mask);
  int lane = (threadIdx.x ^ offset) % emulator::kWarp;
  return std::bit_cast<float>(emulator::shuffle(std::bit_cast<uint32_t>(x), lane, line));
}

inline void __threadfence() { emulator::fence(); }
inline int __ffs(int x) { return __builtin_ffs(x); }

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return uint32_t((uint64_t(high) << 32 | low) >> shift % 32);
}

template <class T>
T __ldg(const T* from) {
  return *from;
}

template <class T>
T __ldcg(const T* from) {
  return *from;
}

// A card's atomic sums in global memory drop subnormal numbers.
inline float atomicAdd(float* to, float x) {
  return std::atomic_ref(*to).fetch_add(emulator::flushed(x), std::memory_order_relaxed);
}

namespace mf::gpu {

// As rough as a card's may be: off by up to two units in the last place, and always the same for one x.
inline float fast_exp2(float x) {
  float y = emulator::flushed(exp2f(x));
  if (x == 0 || !std::isnormal(y)) return y;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(y) + (std::bit_cast<uint32_t>(x) / 7 % 5 - 2));
}

inline float fast_log2(float x) { return log2f(emulator::flushed(x)); }
inline float fast_inverse(float x) { return emulator::flushed(1.f / emulator::flushed(x)); }

// Emulated kernels run one after another.
enum Start { kInTurn, kEarly };
inline void let_next_start() {}
inline void await_previous() {}

inline uint4 load_vector(const void* from) {
  emulator::check_alignment(from);
  return *static_cast<const uint4*>(from);
}

inline void store_vector(void* to, uint4 bits) {
  emulator::check_alignment(to);
  *static_cast<uint4*>(to) = bits;
}

inline float count_releasing(float* counter) {
  emulator::signal(counter);
  return atomicAdd(counter, 1.f);
}

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(emulator::shared_memory(&key, sizeof(T)));
}

template <class Work>
void launch(void (*kernel)(Work), Queue, int blocks, int parts, int threads, const Work& work,
            Start = kInTurn) {
  emulator::run(blocks, parts, threads, [&] { kernel(work); });
}

}  // namespace mf::gpu
