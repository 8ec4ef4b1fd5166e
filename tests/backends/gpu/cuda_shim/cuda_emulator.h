// Stands in for csrc/cuda/device.h and for CUDA's built-in names, so that the kernels compile for the CPU.
#pragma once

#include <atomic>
#include <cfloat>
#include <utility>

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

// Those of the running launch, which runs on one thread of the host.
inline thread_local size_t slot_bytes;

// The running thread's copies that are still on their way.
struct Copies {
  static constexpr int kMost = 32;
  std::pair<uint4*, uint4> items[kMost];
  int count = 0;

  void emplace_back(uint4* slot, uint4 bits) {
    for (auto& item : *this)
      if (item.first == slot) fail("two copies to one slot are on their way at once");
    items[count++] = {slot, bits};
  }
  auto begin() -> decltype(&items[0]) { return items; }
  auto end() -> decltype(&items[0]) { return items + count; }
  void clear() { count = 0; }
};

inline Copies& copies() { return *static_cast<Copies*>(own_memory()); }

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

// A GPU's atomic sums in global memory drop subnormal numbers.
inline float atomicAdd(float* to, float x) {
  return std::atomic_ref(*to).fetch_add(emulator::flushed(x), std::memory_order_relaxed);
}

namespace mf::gpu {

// As rough as a GPU's may be: off by up to two units in the last place, and always the same for one x.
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

// A copy arrives as late as it may, and until then its slot holds NaNs.
inline void start_copy(uint4* slot, const void* from) {
  emulator::copies().emplace_back(slot, load_vector(from));
  *slot = {~0u, ~0u, ~0u, ~0u};
}

inline void await_copies() {
  for (auto [slot, bits] : emulator::copies()) *slot = bits;
  emulator::copies().clear();
}

inline void store_vector(void* to, uint4 bits) {
  emulator::check_alignment(to);
  *static_cast<uint4*>(to) = bits;
}

inline uint64_t count_releasing(uint64_t* counter) {
  emulator::signal(counter);
  return std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
}

inline uint64_t replace_if(uint64_t* word, uint64_t expected, uint64_t with) {
  std::atomic_ref(*word).compare_exchange_strong(expected, with, std::memory_order_relaxed);
  return expected;
}

inline uint32_t load_relaxed(uint32_t* from) {
  return std::atomic_ref(*from).load(std::memory_order_relaxed);
}
inline void store_relaxed(uint32_t* to, uint32_t word) {
  std::atomic_ref(*to).store(word, std::memory_order_relaxed);
}

// Blocks run one after another, so waiting for one would not help.
constexpr int kPatience = 0;
inline void pause() {}

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(emulator::shared_memory(&key, sizeof(T)));
}

inline uint4* shared_slots() {
  static char key;
  return static_cast<uint4*>(emulator::shared_memory(&key, emulator::slot_bytes));
}

template <class Work>
void launch(void (*kernel)(Work), Queue, int across, int down, int threads, const Work& work, Start = kInTurn,
            int slots_per_thread = 0) {
  emulator::slot_bytes = threads * slots_per_thread * sizeof(uint4);
  if (emulator::slot_bytes > 46 * 1024) emulator::fail("a block asks for too much shared memory");
  emulator::run(across, down, threads, [&] {
    emulator::Copies copies;
    emulator::own_memory() = &copies;
    kernel(work);
    if (copies.count) emulator::fail("a thread has ended with a copy on its way");
  });
}

}  // namespace mf::gpu
