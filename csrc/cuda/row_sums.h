// The forward pass over a row: the sum of exp(z - max z), with each logit read once.
//
// A lane keeps its own running maximum, and rescales its sum once for all the vectors that it has in flight.
// The lanes agree on a shift only when the row is done.
#pragma once

#include "rows.h"

namespace mf::gpu {

struct RowSums {
  float shift = kLowest, sum = 0.f;
  float emitted = 0.f;  // the sum of s exp(z - shift) over a column

  // Moves to a shift of at least `top`.
  MF_DEVICE void raise(float top) {
    top = fmaxf(top, shift);
    float scale = fast_exp(shift - top);
    shift = top, sum *= scale, emitted *= scale;
  }

  MF_DEVICE void absorb(RowSums other) {
    raise(other.shift), other.raise(shift);
    sum += other.sum, emitted += other.emitted;
  }

  // A group's lanes first agree on the shift, and then add up.
  MF_DEVICE void agree(Group group) { raise(group.reduce(shift, Max{})); }
  MF_DEVICE void add_up(Group group) {
    Floats<2> sums = group.sum(Floats<2>{sum, emitted});
    sum = sums[0], emitted = sums[1];
  }
};

// A lane's sums. `log_s` is null, or is a column with a cell for each element, which is then summed too.
template <class T>
MF_DEVICE RowSums sum_row(Stream<T>& logits, Group group, const float* log_s) {
  constexpr int kSize = Vector<T>::kSize;
  RowSums sums;
  logits.each_step([&] {
    sums.raise(logits.largest());
    float sum = 0.f, emitted = 0.f;  // of this step alone, so that a long row's terms are not rounded away
    logits.each_vector([&](int first, Floats<kSize> z) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) sum += fast_exp(z[i] -= sums.shift);
      if (!log_s) return;
#pragma unroll
      for (int i = 0; i < kSize; ++i) emitted += fast_exp(z[i] + log_s[first + i]);
    });
    sums.sum += sum, sums.emitted += emitted;
  });
  logits.cut.each_edge(group, [&](int i) {
    float z = load(logits.data + i);
    sums.raise(z);
    sums.sum += fast_exp(z -= sums.shift);
    if (log_s) sums.emitted += fast_exp(z + log_s[i]);
  });
  return sums;
}

}  // namespace mf::gpu
