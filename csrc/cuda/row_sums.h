// The first sweep over a row: the sum of exp(z - max z), and with it all that else comes from those terms.
//
// A lane keeps its own running maximum, and rescales its sums once for all the vectors that it has in flight.
// The lanes agree on a shift only when the row is done.
#pragma once

#include "rows.h"

namespace mf::gpu {

constexpr int32_t kNoClass = INT32_MAX;

template <int kLabels>
struct RowSums {
  float shift = kLowest, sum = 0.f;
  Floats<kLabels> emitted{};  // for each label, the sum of s exp(z - shift) over its column
  int32_t top = kNoClass;     // the first class whose logit is `shift`, if it was looked for

  // Moves to a shift of at least `to`.
  MF_DEVICE void raise(float to) {
    if (to > shift) top = kNoClass;
    to = fmaxf(to, shift);
    float scale = fast_exp(shift - to);
    shift = to, sum *= scale;
#pragma unroll
    for (int i = 0; i < kLabels; ++i) emitted[i] *= scale;
  }

  MF_DEVICE void absorb(RowSums other) {
    raise(other.shift), other.raise(shift);
    sum += other.sum, emitted = emitted + other.emitted, top = min(top, other.top);
  }

  // A group's lanes first agree on the shift, and then add up.
  MF_DEVICE void agree(Group group) { raise(group.reduce(shift, Max{})); }
  MF_DEVICE void add_up(Group group) {
    struct Parts {
      float sum;
      Floats<kLabels> emitted;
      int32_t top;
    };
    Parts all = group.reduce(Parts{sum, emitted, top}, [](Parts a, Parts b) {
      return Parts{a.sum + b.sum, a.emitted + b.emitted, min(a.top, b.top)};
    });
    sum = all.sum, emitted = all.emitted, top = all.top;
  }
};

// A lane's sums over its part of some logits, the first of which is the class `origin`.
// emit(first, terms, emitted) may add the terms exp(z - shift) of those classes to the columns' sums.
template <int kLabels, class Logits, class Emit>
MF_DEVICE RowSums<kLabels> sum_row(Logits& logits, int origin, bool finds_top, Emit emit) {
  RowSums<kLabels> sums;
  // `each` visits the logits whose largest is given.
  auto take = [&](float largest, auto each) {
    sums.raise(largest);
    if (finds_top && largest == sums.shift)
      each([&](int first, auto z) {
#pragma unroll
        for (int i = 0; i < z.kCount; ++i)
          if (z[i] == largest) sums.top = min(sums.top, origin + first + i);
      });
    float sum = 0.f;  // of these alone, so that a long row's terms are not rounded away
    Floats<kLabels> emitted{};
    each([&](int first, auto z) {
#pragma unroll
      for (int i = 0; i < z.kCount; ++i) sum += z[i] = fast_exp(z[i] - sums.shift);
      emit(first, z, emitted);
    });
    sums.sum += sum, sums.emitted = sums.emitted + emitted;
  };
  logits.each_step([&] { take(logits.largest(), [&](auto visit) { logits.each_vector(visit); }); });
  logits.each_edge([&](int i, Floats<1> z) { take(z[0], [&](auto visit) { visit(i, z); }); });
  return sums;
}

}  // namespace mf::gpu
