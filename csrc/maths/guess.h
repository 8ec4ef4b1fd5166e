// A sum or a mean has one number for its grad_output, and it is nearly always that of the step before: 1, a
// loss scaler's factor, or one over the steps of gradient accumulation. So the forward pass writes the
// gradient for that number while it has each row in cache, and the backward pass only checks it.
#pragma once

#include "scalar.h"

namespace mf {

struct Guess {
  float grad_output;  // the last one seen
  float misses;       // how many in a row have differed from the one before

  // What a forward pass should assume, and save. A factor that changes at every step would only waste a
  // write of the gradient, so then it is NaN, which equals nothing, and the pass writes none.
  MF_INLINE float assumed() const { return misses < 2 ? grad_output : NAN; }

  MF_INLINE void update(float seen) {
    misses = seen == grad_output ? 0.f : min(misses + 1.f, 2.f);
    grad_output = seen;
  }
};

}  // namespace mf
