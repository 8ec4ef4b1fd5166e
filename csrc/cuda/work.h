// What each launch is given. The plans are those of masking_fast/backends/gpu/plans.py, and the jobs those
// of kernels.py beside it, which says what each must do.
#pragma once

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

struct Saved {
  enum Header { kDenominator, kLeak, kHeader };
  enum Field { kShift, kSum, kColumnShift, kColumnSum };

  float* header;    // then the room for the votes, up to `log_s`
  float* log_s;     // [draws, nnz], in label order
  float* row_sums;  // [fields, rows]
};

struct Scratch {
  float* tickets;  // the grid's, then each split row's, up to `costs`
  float *costs, *totals, *stretches;
};

// A transition product is an Elbo with neither kind of target.
struct Forward {
  Elbo elbo;
  Grid grid;
  Sweep sweep;
  Saved saved;
  Scratch scratch;
  float* result;
  const float* leak;
  float fixed_leak;   // where `leak` is null
  const float* odds;  // if not null, the model's theta and leak are to be written
};

struct Backward {
  Elbo elbo;
  Grid grid;
  Saved saved;
  int copies, planes;
  float* scratch;
  const float* grad_output;
  int64_t grad_output_stride;  // from row to row
  Matrix logits_gradient, target_gradient;
  float* tallies;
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

struct Update {
  enum Stage { kCount = 1, kMix = 2 };

  Layout support;
  Estimate state;
  const float* evidence;
  Sweep sweep;
  float* scratch;
  int stages;
};

// Each is one launch, but that a forward pass calls normalise first. They throw if a launch fails.
void normalise(Queue, const Forward&);
void hard_forward(Queue, const Forward&);
void dense_forward(Queue, const Forward&);
void hard_backward(Queue, const Backward&);
void dense_backward(Queue, const Backward&);
void theta_gradient(Queue, const ThetaGradient&);
void structure(Queue, const Structure&);
void tempered_sigmoid(Queue, const Sigmoid&);
void update(Queue, const Update&);
void transpose(Queue, const Matrices&);

}  // namespace mf::gpu
