// f(s) = sigmoid((s - alpha) / beta) for each element, or its slope times the gradient from above.
//
// A block takes a chunk, in vectors if the arrays are congruent and otherwise an element to a thread.
#include "../maths/structure.h"
#include "memory.h"

namespace mf::gpu {
namespace {

constexpr int kThreads = 256, kChunk = 4096;

template <class T, bool kBackward>
MF_KERNEL(64)
sigmoid_kernel(const __grid_constant__ Sigmoid work) {
  constexpr int kSize = Vector<T>::kSize;
  int64_t first = int64_t(blockIdx.x) * kChunk;
  int size = work.size - first < kChunk ? int(work.size - first) : kChunk;
  const T *s = row_of<T>(work.s, 0) + first,
          *grad_output = kBackward ? row_of<T>(work.grad_output, 0) + first : s;
  T* out = row_of<T>(work.out, 0) + first;
  auto result = [&](float x, float gradient) {
    return kBackward ? gradient * tempered_sigmoid_slope(x, work.tempering)
                     : mf::tempered_sigmoid(x, work.tempering);
  };

  Cut<T> cut(s, size);
  if (!congruent(s, out) || !congruent(s, grad_output)) cut.body = 0, cut.edges = size;
#pragma unroll 1
  for (int i = cut.head + threadIdx.x * kSize; i < cut.head + cut.body; i += kThreads * kSize) {
    Floats<kSize> x = Vector<T>::load(s + i).decode(), gradient = Vector<T>::load(grad_output + i).decode();
#pragma unroll
    for (int k = 0; k < kSize; ++k) x[k] = result(x[k], gradient[k]);
    Vector<T>::store(out + i, x);
  }
  cut.each_edge(Group::block(), [&](int i) { out[i] = T(result(load(s + i), load(grad_output + i))); });
}

}  // namespace

void tempered_sigmoid(Queue queue, const Sigmoid& work) {
  int blocks = int((work.size + kChunk - 1) / kChunk);
  with_type(work.s.dtype, [&](auto t) {
    using T = decltype(t);
    launch(work.grad_output ? sigmoid_kernel<T, true> : sigmoid_kernel<T, false>, queue, blocks, 1, kThreads,
           work);
  });
}

}  // namespace mf::gpu
