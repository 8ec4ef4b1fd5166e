// All that only a real card has: PTX, shared memory, asserts and launches. tests/gpu/cuda_shim stands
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
#define MF_KERNEL(registers) __global__ void __launch_bounds__(65536 / (registers) / 128 * 128, 1)

// Stops the card with a device-side assert, having printed the value at fault.
#define MF_REFUSE(fault, format, ...) \
  (printf("masking-fast: " format "\n", __VA_ARGS__), assert(false && fault))

namespace mf::gpu {

// One instruction, good to two units in the last place. Results below 2^-126 are 0.
MF_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MF_DEVICE uint4 load_vector(const void* from) { return __ldg(static_cast<const uint4*>(from)); }

MF_DEVICE void store_vector(void* to, uint4 bits) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
               : "memory");
}

// Adds 1 and returns the count before, once the thread's writes are visible to every block. Unlike
// __threadfence, it leaves the first-level cache to the blocks that are still at work.
MF_DEVICE float count_releasing(float* counter) {
  float before;
  asm volatile("atom.release.gpu.global.add.f32 %0, [%1], 0f3F800000;"
               : "=f"(before)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return before;
}

// The block's shared memory.
template <class T>
MF_DEVICE T& shared() {
  __shared__ T memory;
  return memory;
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not meet it again
  throw std::runtime_error(std::string("masking-fast could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// This runtime is not torch's, but both read the thread's context from the driver. A thread that has none
// yet, such as autograd's, is given that of the device which torch takes for current.
template <class Work>
void launch(void (*kernel)(Work), Queue queue, int blocks, int parts, int threads, const Work& work) {
  int current;
  check(cudaGetDevice(&current), "find the current device");
  if (current != queue.device) check(cudaSetDevice(queue.device), "select the device");
  void* arguments[] = {const_cast<Work*>(&work)};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks, parts), dim3(threads), arguments,
                         0, static_cast<cudaStream_t>(queue.stream)),
        "launch a kernel");
}

}  // namespace mf::gpu
