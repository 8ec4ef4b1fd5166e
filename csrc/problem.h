// What each kernel is given: one parameter struct per job, with no torch type in it.
#pragma once

#include <cstdint>

namespace mf {

enum class Dtype : int { kFloat32, kBfloat16, kFloat16 };
enum class Reduction : int { kNone, kSum, kMean };

// Rows of adjacent elements, `stride` elements apart. `data` is null where the tensor is absent.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t stride;

  explicit operator bool() const { return data != nullptr; }
};

// `count` contiguous matrices of 2- or 4-byte numbers, and a buffer for their transposes.
struct Matrices {
  const void* from;
  void* to;
  int64_t bytes, count, height, width;
};

// The stored cells of the transition, in two orders: by true class (the order of theta) and by given
// label. A label's cells are its column, and their true classes are its sources.
struct Layout {
  int64_t classes, nnz, widest_row, widest_column;
  const int32_t* row_start;     // [classes + 1]
  const int32_t* column_start;  // [classes + 1]
  const int32_t* diagonal;      // [classes] true class -> cell
  const int32_t* row_of;        // [nnz] cell -> true class
  const int32_t* place;         // [nnz] cell -> place in label order
  const int32_t* cell;          // [nnz] place -> cell
  const int32_t* source;        // [nnz] place -> true class, ascending within a column
  const int32_t* label_of;      // [nnz] cell -> given label

  // Reads the packing that masking_fast/sparse/layout.py writes.
  static Layout unpack(const int32_t* layout, int64_t classes, int64_t nnz, int64_t widest_row,
                       int64_t widest_column) {
    const int32_t *diagonal = layout + 2 * (classes + 1), *cells = diagonal + classes;
    return {classes,  nnz,   widest_row,  widest_column,   layout,          layout + classes + 1,
            diagonal, cells, cells + nnz, cells + 2 * nnz, cells + 3 * nnz, cells + 4 * nnz};
  }
};

// s = softmax(theta) over each row of the support: one draw for the batch, or one per sample.
struct Transition {
  Layout support;
  Matrix theta;
  bool per_sample;
  bool normalised;  // if so, `theta` is float32, and holds s itself in label order
};

// f(s) = sigmoid((s - alpha) / beta).
struct Tempering {
  float alpha, beta;
};

// The chain from logits to given labels.
struct Model {
  int64_t rows;
  int64_t pixels;  // above 1, the logits are a contiguous [rows / pixels, classes, pixels]
  Matrix logits;
  Transition transition;
  const float* leak;  // null for none
};

struct Target {
  const int64_t* labels;  // hard targets, or
  Matrix soft;
  const float* weight;  // per class; null for none
  bool ignores;
  int64_t ignore_index;
  float smoothing;
};

struct StructureTerm {
  const uint8_t* allowed;  // per cell; null where the support is the mask
  Tempering tempering;
  float weight;
};

struct Elbo {
  Model model;
  Target target;
  StructureTerm structure;
  Reduction reduction;
  float sign;            // 1 for the loss, -1 for the ELBO
  int64_t voter_stride;  // the rows 0, voter_stride, ... each save a Vote; 0 for none

  // The same job on another batch of the same shape and strides.
  Elbo on(void* logits, void* given) const {
    Elbo other = *this;
    other.model.logits.data = logits;
    if (target.labels) other.target.labels = static_cast<const int64_t*>(given);
    else other.target.soft.data = given;
    return other;
  }
};

// Outputs of a backward pass; those not wanted are null. Each is contiguous.
struct Gradients {
  Matrix logits, target, theta;
  float* leak;
};

// What a row says about the transition, as `Votes` in masking_fast/backends/jobs.py describes it.
struct Vote {
  int32_t label, top;
  float probability, leaked, weight;
};

// The sums that votes are added to, as `count` in masking_fast/backends/rule.py lays them out.
struct Evidence {
  float* sums;  // null where the pass does not learn
  int sharpness;
};

}  // namespace mf
