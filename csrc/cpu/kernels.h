// The CPU jobs. kernels.cpp is compiled once for each instruction set, and fills one table each time.
#pragma once

#include "../maths/guess.h"
#include "../problem.h"

namespace mf {

inline int64_t voters_of(const Elbo& elbo) {
  return elbo.voter_stride ? (elbo.model.rows + elbo.voter_stride - 1) / elbo.voter_stride : 0;
}

// In `saved`, it follows the votes.
struct SavedHeader {
  float denominator;  // of the mean, or 1
  float wrote;        // 1 if the forward pass wrote grad_logits, and otherwise 0
  float assumed;      // the grad_output for which it did

  static SavedHeader* of(const Elbo& elbo, float* saved) {
    return reinterpret_cast<SavedHeader*>(reinterpret_cast<Vote*>(saved) + voters_of(elbo));
  }
};

// Up to this many classes, a normalised job's rows are transposed, to one in each lane, and save no state.
constexpr int64_t kShortRow = 48;
constexpr int64_t kSavedPerRow = 5;  // floats

// A chunk of a classifier head, with at least one row. All are contiguous, and `bias` may be null.
struct Linear {
  int64_t rows, classes, width;
  const float *features, *weight, *bias;
};

// Any may be null. With `adds`, the weight's and the bias's are added to what is there.
struct LinearGradients {
  float *features, *weight, *bias;
  bool adds;
};

struct CpuKernels {
  // `guess` may be null. `ElboPasses` in masking_fast/backends/jobs.py describes both passes.
  void (*elbo_forward)(int threads, const Elbo&, float* loss, float* saved, const Guess* guess,
                       const Matrix& grad_logits);
  void (*elbo_backward)(int threads, const Elbo&, float* saved, const Matrix& grad_output, const Gradients&);
  void (*count_votes)(const Elbo&, float* saved, const Evidence&);
  void (*product_forward)(int threads, const Model&, const Matrix& out, float* saved);
  void (*product_backward)(int threads, const Model&, float* saved, const Matrix& grad_output,
                           const Gradients&);
  // These two give f(s) where `grad_output` is absent, and otherwise the gradient.
  void (*structure)(int threads, const Transition&, int64_t draws, Tempering, const Matrix& grad_output,
                    const Matrix& out);
  void (*tempered_sigmoid)(int threads, const Matrix& s, int64_t size, Tempering, const Matrix& grad_output,
                           const Matrix& out);
  void (*head_logits)(int threads, const Linear&, float* out);
  void (*head_gradients)(int threads, const Linear&, const float* grad_logits, const LinearGradients&);
  void (*transpose)(int threads, const Matrices&);
};

namespace portable {
extern const CpuKernels kKernels;
}
namespace avx2 {
extern const CpuKernels kKernels;
}
namespace avx512 {
extern const CpuKernels kKernels;
}

}  // namespace mf
