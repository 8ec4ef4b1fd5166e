// All that only a real GPU has: PTX, shared memory, asserts and launches. tests/backends/gpu/cuda_shim stands
// in for this file, and for CUDA's built-in names.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#undef NDEBUG  // the asserts report a caller's bad values
#include <cassert>
#include <cstdio>
#include <stdexcept>
#include <string>

#include "work.h"

#define MF_DEVICE __device__ __forceinline__
#define MF_COLD static __device__ __noinline__

// A kernel with at most this many registers for a thread, out of a multiprocessor's 65536. A block must fit.
// Before sm_90 the same code needs more, up to the 128 that the largest block allows.
#if __CUDA_ARCH__ >= 900
#define MF_REGISTERS(wanted) (wanted)
#else
#define MF_REGISTERS(wanted) ((wanted) > 104 ? 128 : (wanted) + 24)
#endif
#define MF_KERNEL(registers) __global__ void __launch_bounds__(65536 / MF_REGISTERS(registers) / 128 * 128, 1)

// Stops the GPU with a device-side assert, having printed the value at fault.
#define MF_REFUSE(fault, format, ...) \
  (printf("masking-fast: " format "\n", __VA_ARGS__), assert(false && fault))

namespace mf::gpu {

// One instruction, good to two units in the last place. Results below 2^-126 are 0.
MF_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// One instruction, good to 2^-22 near 1 and to two units in the last place elsewhere. For normal numbers.
MF_DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// One instruction, good to a unit in the last place. For normal numbers.
MF_DEVICE float fast_inverse(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// From sm_90, a kernel that is launched as kEarly starts once every block of the one before has called
// let_next_start. It must call await_previous before it writes anything or reads what that one writes,
// and must not read that through __ldg, which the compiler may move.
enum Start { kInTurn, kEarly };

MF_DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

MF_DEVICE void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MF_DEVICE uint4 load_vector(const void* from) { return __ldg(static_cast<const uint4*>(from)); }

// Starts to copy 16 bytes to shared memory. The same thread may read them after await_copies.
MF_DEVICE void start_copy(uint4* slot, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(uint32_t(__cvta_generic_to_shared(slot))), "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *slot = load_vector(from);
#endif
}

MF_DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

MF_DEVICE void store_vector(void* to, uint4 bits) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
               : "memory");
}

// Adds 1 and returns the count before, once the thread's writes are visible to every block. Unlike
// __threadfence, it leaves the first-level cache to the blocks that are still at work.
MF_DEVICE uint64_t count_releasing(uint64_t* counter) {
  uint64_t before;
  asm volatile("atom.release.gpu.global.add.u64 %0, [%1], 1;"
               : "=l"(before)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return before;
}

// Returns what was there.
MF_DEVICE uint64_t replace_if(uint64_t* word, uint64_t expected, uint64_t with) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), expected, with);
}

// For a word that blocks share while they run. Neither orders any other access.
MF_DEVICE uint32_t load_relaxed(const uint32_t* from) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
               : "=r"(word)
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return word;
}

MF_DEVICE void store_relaxed(uint32_t* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(word)
               : "memory");
}

// How often a thread looks for another block's word before it gives up.
constexpr int kPatience = 512;
MF_DEVICE void pause() { __nanosleep(64); }

// The block's shared memory.
template <class T>
MF_DEVICE T& shared() {
  __shared__ T memory;
  return memory;
}

// The shared memory whose size the launch sets.
MF_DEVICE uint4* shared_slots() {
  extern __shared__ uint4 slots[];
  return slots;
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not meet it again
  throw std::runtime_error(std::string("masking-fast could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// Whether the code that this device runs has await_previous. A new GPU may be running older code.
inline bool can_start_early(const void* kernel, int device) {
  thread_local int asked = -1;
  thread_local cudaFuncAttributes code;
  if (asked != device) check(cudaFuncGetAttributes(&code, kernel), "find a kernel's code"), asked = device;
  return code.ptxVersion >= 90;
}

// This runtime is not torch's, but both read the thread's context from the driver. A thread that has none
// yet, such as autograd's, is given that of the device which torch takes for current.
template <class Work>
void launch(void (*kernel)(Work), Queue queue, int across, int down, int threads, const Work& work,
            Start start = kInTurn, int slots_per_thread = 0) {
  int current;
  check(cudaGetDevice(&current), "find the current device");
  if (current != queue.device) check(cudaSetDevice(queue.device), "select the device");
  void* arguments[] = {const_cast<Work*>(&work)};
  auto* code = reinterpret_cast<const void*>(kernel);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{dim3(across, down),
                            dim3(threads),
                            threads * slots_per_thread * sizeof(uint4),
                            static_cast<cudaStream_t>(queue.stream),
                            &early,
                            start == kEarly && can_start_early(code, queue.device)};
  cudaError_t status = cudaLaunchKernelExC(&config, code, arguments);
  if (current != queue.device) cudaSetDevice(current);
  check(status, "launch a kernel");
}

}  // namespace mf::gpu
