// The CPU jobs. kernels.cpp is compiled once for each instruction set, and fills one table each time.
#pragma once

#include "../problem.h"

namespace mf {

// `saved` has kSavedHeader + (nnz, or rows * widest_column with a theta per sample) floats, and for the
// ELBO kSavedPerRow * rows more.
constexpr int64_t kSavedHeader = 1 + kEvidenceTotals, kSavedPerRow = 6;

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
  void (*elbo_forward)(int threads, const Elbo&, float* losses, float* saved);
  void (*elbo_backward)(int threads, const Elbo&, float* saved, const Matrix& grad_output, const Gradients&);
  void (*product_forward)(int threads, const Model&, const Matrix& out, float* saved);
  void (*product_backward)(int threads, const Model&, float* saved, const Matrix& grad_output, const Gradients&);
  // These two give f(s) where `grad_output` is absent, and otherwise the gradient.
  void (*structure)(int threads, const Transition&, int64_t draws, Tempering, const Matrix& grad_output,
                    const Matrix& out);
  void (*tempered_sigmoid)(int threads, const Matrix& s, int64_t size, Tempering, const Matrix& grad_output,
                           const Matrix& out);
  void (*update)(int threads, const Layout&, const Estimate&, const float* evidence);
  void (*head_logits)(int threads, const Linear&, float* out);
  void (*head_gradients)(int threads, const Linear&, const float* slopes, const LinearGradients&);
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
