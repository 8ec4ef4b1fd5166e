// All that only a real card has: PTX, shared memory, asserts and launches. tests/backends/gpu/cuda_shim stands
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

// Whether the code that this device runs has await_previous. A new card may be running older code.
inline bool can_start_early(const void* kernel, int device) {
  thread_local int asked = -1;
  thread_local cudaFuncAttributes code;
  if (asked != device) check(cudaFuncGetAttributes(&code, kernel), "find a kernel's code"), asked = device;
  return code.ptxVersion >= 90;
}

// This runtime is not torch's, but both read the thread's context from the driver. A thread that has none
// yet, such as autograd's, is given that of the device which torch takes for current.
template <class Work>
void launch(void (*kernel)(Work), Queue queue, int blocks, int parts, int threads, const Work& work,
            Start start = kInTurn) {
  int current;
  check(cudaGetDevice(&current), "find the current device");
  if (current != queue.device) check(cudaSetDevice(queue.device), "select the device");
  void* arguments[] = {const_cast<Work*>(&work)};
  auto* code = reinterpret_cast<const void*>(kernel);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{dim3(blocks, parts),
                            dim3(threads),
                            0,
                            static_cast<cudaStream_t>(queue.stream),
                            &early,
                            start == kEarly && can_start_early(code, queue.device)};
  check(cudaLaunchKernelExC(&config, code, arguments), "launch a kernel");
}

}  // namespace mf::gpu
