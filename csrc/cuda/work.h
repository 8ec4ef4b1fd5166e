// What each launch is given. The plans are those of masking_fast/backends/gpu/plans.py, and the jobs those
// of kernels.py beside it, which says what each must do.
#pragma once

#include "../maths/guess.h"
#include "../problem.h"

namespace mf::gpu {

struct Queue {
  int device;
  void* stream;
};

struct Grid {
  int lanes, height, depth, blocks, splits, stretch, stack;
};

struct Sweep {
  int lanes, height, stack, blocks, parts;
};

struct Header {
  uint64_t ticket;    // by which a block learns that it is the last
  float denominator;  // of the mean
  float leak;         // unless the job is normalised
  float assumed;      // the grad_output for which the forward pass wrote the gradient, or NaN
  float dense_rows;   // of a soft target: whether any row is more than a mix of two labels
};

// A soft target's heaviest label, its other one or kSkipped, and the first's share of the row.
struct SoftRow {
  int32_t heaviest, other;
  float share;
};

constexpr int kPerBlock = 3, kPerStretch = 5;

struct Saved {
  Vote* votes;
  Header* header;
  float* totals;        // [kPerBlock, blocks]
  uint32_t* stretches;  // [rows, splits, kPerStretch]
  float* row_sums;      // [2, rows]: the shifts, then the sums
  SoftRow* soft_rows;
  float* log_s;  // [draws, nnz], in label order
  float* costs;  // [draws, sweep.parts]
};

// One pass of a loss. A transition product is an Elbo with neither kind of target.
struct Pass {
  Elbo elbo;
  Grid grid;
  Sweep sweep;
  Saved saved;
  float fixed_leak;  // where the model's is null
  bool surveyed;     // whether the survey has filled the header before this pass
  float* scratch;
  Matrix grad_logits;
  Guess* guess;

  float* result;  // null in a backward pass, which has all that follows

  const float* grad_output;
  int64_t grad_output_stride;  // from row to row
  Matrix grad_target;
  float* tallies;
  int copies, planes;
  Evidence evidence;
};

struct ThetaGradient {
  Elbo elbo;
  Sweep sweep;
  const float* tallies;
  Matrix out;
};

struct Structure {
  Transition transition;
  int64_t draws;
  Tempering tempering;
  Sweep sweep;
  Matrix grad_output, out;
};

struct Sigmoid {
  Matrix s;
  int64_t size;
  Tempering tempering;
  Matrix grad_output, out;
};

// Each is one launch, and throws if that fails. bindings.cpp puts those of a loss in order.
void normalise(Queue, const Pass&);
void survey(Queue, const Pass&);
void hard(Queue, const Pass&);
void by_label(Queue, const Pass&);
void by_class(Queue, const Pass&);
void dense_forward(Queue, const Pass&);
void dense_backward(Queue, const Pass&);
void theta_gradient(Queue, const ThetaGradient&);
void structure(Queue, const Structure&);
void tempered_sigmoid(Queue, const Sigmoid&);
void transpose(Queue, const Matrices&);

}  // namespace mf::gpu
