// s = softmax(theta) over each row of the support, what is made of it, and the way back: from a gradient g
// in ln s, that in theta is  g - s (the row's sum of g).
//
// A row's theta is read again for each step, from the cache, so a row of any width takes no memory.
#include "../maths/structure.h"
#include "sweep.h"
#include "tallies.h"

namespace mf::gpu {
namespace {

class Softmax {
  const Matrix& theta_;
  int64_t draw_;
  const SupportRow& row_;
  float shift_ = kLowest, sum_;

  MF_DEVICE float shifted(int cell) const { return read(theta_, draw_, cell) - shift_; }

 public:
  MF_DEVICE Softmax(const Matrix& theta, int64_t draw, const SupportRow& row)
      : theta_(theta), draw_(draw), row_(row) {
    row.each_cell([&](int cell) { shift_ = fmaxf(read(theta, draw, cell), shift_); });
    shift_ = row.group.reduce(shift_, Max{});
    sum_ = row.sum([&](int cell) { return exp(shifted(cell)); });
  }

  MF_DEVICE float s(int cell) const { return exp(shifted(cell)) / sum_; }
  MF_DEVICE float log_s(int cell) const { return shifted(cell) - log(sum_); }

  // slope(cell, s) is the gradient in ln s. A draw that is not `live` gets zeros, whatever it holds.
  template <class Slope>
  MF_DEVICE void write_gradient(const Matrix& out, bool live, Slope slope) const {
    float sum = row_.sum([&](int cell) { return slope(cell, s(cell)); });
    row_.each_cell([&](int cell) {
      float own = s(cell);
      write(out, draw_, cell, live ? slope(cell, own) - own * sum : 0.f);
    });
  }
};

MF_DEVICE int64_t draws_of(const Model& model) { return model.transition.per_sample ? model.rows : 1; }

// -1 for a cell on the mask, +1 for one off it.
MF_DEVICE float side(const StructureTerm& term, int cell) {
  return !term.allowed || __ldg(term.allowed + cell) ? -1.f : 1.f;
}

MF_DEVICE void clear(float* begin, float* end) {
  int64_t block = int64_t(blockIdx.y) * gridDim.x + blockIdx.x, blocks = int64_t(gridDim.x) * gridDim.y;
#pragma unroll 1
  for (int64_t i = block * blockDim.x + threadIdx.x; i < end - begin; i += blocks * blockDim.x)
    begin[i] = 0.f;
}

MF_DEVICE void save_leak(const Forward& work) {
  float leak = work.leak ? *work.leak : work.fixed_leak;
  if (!(leak >= 0 && leak <= 1))
    MF_REFUSE("leak must be between 0 and 1", "leak must be between 0 and 1, got %g", double(leak));
  work.saved.header[Saved::kLeak] = leak;
  if (work.odds) *const_cast<float*>(work.elbo.model.leak) = leak;
}

MF_KERNEL(64) normalise_kernel(const __grid_constant__ Forward work) {
  const Transition& transition = work.elbo.model.transition;
  const Support& support = transition.support;
  const StructureTerm& term = work.elbo.structure;
  clear(work.scratch.tickets, work.scratch.costs);
  clear(work.saved.header + Saved::kHeader, work.saved.log_s);
  // The last thread is the likeliest to have no row.
  if (threadIdx.x == blockDim.x - 1 && blockIdx.x + blockIdx.y == 0) save_leak(work);

  Sweeper sweeper(support, work.sweep, draws_of(work.elbo.model));
  int64_t draw = sweeper.draw.index;
  float* log_s = work.saved.log_s + draw * support.nnz;
  float cost = 0.f;
  sweeper.each_row([&](const SupportRow& row) {
    if (work.odds) row.each_cell([&](int cell) { write(transition.theta, 0, cell, log(work.odds[cell])); });
    Softmax softmax(transition.theta, draw, row);
    row.each_cell([&](int cell) {
      log_s[__ldg(support.place + cell)] = softmax.log_s(cell);
      if (term.weight != 0) cost += structure_cost(softmax.s(cell), side(term, cell), term.tempering);
    });
  });
  if (term.weight == 0) return;
  cost = sweeper.on_draw.sum(cost);
  if (sweeper.on_draw.lane == 0 && sweeper.draw.present)
    work.scratch.costs[draw * work.sweep.parts + blockIdx.y] = cost / float(support.classes);
}

MF_KERNEL(64) theta_gradient_kernel(const __grid_constant__ ThetaGradient work) {
  const Transition& transition = work.elbo.model.transition;
  const Support& support = transition.support;
  const StructureTerm& term = work.elbo.structure;
  Sweeper sweeper(support, work.sweep, draws_of(work.elbo.model));
  const float* tallies = work.tallies + sweeper.draw.index * (support.nnz + kEvidenceTotals);
  float scale = load(tallies + support.nnz + kStructureGradient) * term.weight / float(support.classes);
  bool live = !transition.per_sample || label_of(work.elbo, sweeper.draw) != kSkipped;
  sweeper.each_row([&](const SupportRow& row) {
    Softmax(transition.theta, sweeper.draw.index, row).write_gradient(work.out, live, [&](int cell, float s) {
      float slope = load(tallies + cell);
      if (term.weight != 0) slope += scale * structure_cost_slope(s, side(term, cell), term.tempering) * s;
      return slope;
    });
  });
}

MF_KERNEL(64) structure_kernel(const __grid_constant__ Structure work) {
  Sweeper sweeper(work.transition.support, work.sweep, work.draws);
  int64_t draw = sweeper.draw.index;
  sweeper.each_row([&](const SupportRow& row) {
    Softmax softmax(work.transition.theta, draw, row);
    if (!work.upstream.data)
      return row.each_cell([&](int cell) {
        write(work.out, draw, cell, mf::tempered_sigmoid(softmax.s(cell), work.tempering));
      });
    softmax.write_gradient(work.out, true, [&](int cell, float s) {
      return read(work.upstream, draw, cell) * s * tempered_sigmoid_slope(s, work.tempering);
    });
  });
}

}  // namespace

void normalise(Queue queue, const Forward& work) { launch_sweep(normalise_kernel, queue, work); }
void theta_gradient(Queue queue, const ThetaGradient& work) {
  launch_sweep(theta_gradient_kernel, queue, work);
}
void structure(Queue queue, const Structure& work) { launch_sweep(structure_kernel, queue, work); }

}  // namespace mf::gpu
