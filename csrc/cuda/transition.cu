// s = softmax(theta) over each row of the support, what is made of it, and the way back: from a gradient g
// in ln s, that in theta is  g - s (the row's sum of g).
#include "../maths/structure.h"
#include "sweep.h"
#include "tallies.h"

namespace mf::gpu {
namespace {

// Calls body(s, log_s), which are functions of a cell.
template <class Theta, class Body>
MF_DEVICE void with_softmax(const SupportRow& row, const Theta& theta, Body body) {
  float shift = kLowest;
  row.each_cell([&](Cell cell) { shift = fmaxf(theta(cell), shift); });
  shift = row.group.reduce(shift, Max{});
  auto term = row.hold([&](Cell cell) { return exp(theta(cell) - shift); });
  float sum = row.sum(term), inverse = 1.f / sum, log_sum = log(sum);
  body([&](Cell cell) { return term(cell) * inverse; },
       [&](Cell cell) { return (theta(cell) - shift) - log_sum; });
}

MF_DEVICE auto hold(const SupportRow& row, const Matrix& matrix, int64_t draw) {
  return row.hold([&matrix, draw](Cell cell) { return read(matrix, draw, cell.index); });
}

// `slope` gives the gradient in ln s. A draw that is not `live` gets zeros, whatever it holds.
template <class S, class Slope>
MF_DEVICE void write_gradient(const SupportRow& row, const Matrix& out, int64_t draw, bool live, S s,
                              Slope slope) {
  auto held = row.hold(slope);
  float sum = row.sum(held);
  row.each_cell([&](Cell cell) { write(out, draw, cell.index, live ? held(cell) - s(cell) * sum : 0.f); });
}

MF_DEVICE int64_t draws_of(const Model& model) { return model.transition.per_sample ? model.rows : 1; }

// -1 for a cell on the mask, +1 for one off it.
MF_DEVICE float side(const StructureTerm& term, Cell cell) {
  return !term.allowed || __ldg(term.allowed + cell.index) ? -1.f : 1.f;
}

MF_DEVICE void save_leak(const Pass& work) {
  float leak = work.elbo.model.leak ? *work.elbo.model.leak : work.fixed_leak;
  if (!(leak >= 0 && leak <= 1))
    MF_REFUSE("leak must be between 0 and 1", "leak must be between 0 and 1, got %g", double(leak));
  work.saved.header->leak = leak;
}

MF_KERNEL(64) normalise_kernel(const __grid_constant__ Pass work) {
  const Transition& transition = work.elbo.model.transition;
  const Layout& support = transition.support;
  const StructureTerm& term = work.elbo.structure;
  let_next_start();
  // The last thread is the likeliest to have no row.
  if (threadIdx.x == blockDim.x - 1 && blockIdx.x + blockIdx.y == 0) save_leak(work);

  Sweeper sweeper(support, work.sweep, draws_of(work.elbo.model));
  int64_t draw = sweeper.draw.index;
  float* log_s = work.saved.log_s + draw * support.nnz;
  float cost = 0.f;
  sweeper.each_row([&](const SupportRow& row) {
    auto place = row.hold([&](Cell cell) { return __ldg(support.place + cell.index); });
    auto theta = hold(row, transition.theta, draw);
    with_softmax(row, theta, [&](auto s, auto log_of) {
      row.each_cell([&](Cell cell) {
        log_s[place(cell)] = log_of(cell);
        if (term.weight != 0) cost += structure_cost(s(cell), side(term, cell), term.tempering);
      });
    });
  });
  if (term.weight == 0) return;
  cost = sweeper.on_draw.sum(cost);
  if (sweeper.on_draw.lane == 0 && sweeper.draw.present)
    work.saved.costs[draw * work.sweep.parts + blockIdx.y] = cost / float(support.classes);
}

MF_KERNEL(64) theta_gradient_kernel(const __grid_constant__ ThetaGradient work) {
  const Transition& transition = work.elbo.model.transition;
  const Layout& support = transition.support;
  const StructureTerm& term = work.elbo.structure;
  Sweeper sweeper(support, work.sweep, draws_of(work.elbo.model));
  const float* tallies = work.tallies + sweeper.draw.index * (support.nnz + kTallyTotals);
  int64_t draw = sweeper.draw.index;
  bool live = !transition.per_sample || label_of(work.elbo, sweeper.draw) != kSkipped;
  sweeper.each_row([&](const SupportRow& row) {
    auto theta = hold(row, transition.theta, draw);
    await_previous();
    auto tallied = row.hold([&](Cell cell) { return tallies[cell.index]; });
    float scale = tallies[support.nnz + kStructureGradient] * term.weight / float(support.classes);
    with_softmax(row, theta, [&](auto s, auto) {
      write_gradient(row, work.out, draw, live, s, [&](Cell cell) {
        if (term.weight == 0) return tallied(cell);
        float slope = structure_cost_slope(s(cell), side(term, cell), term.tempering);
        return tallied(cell) + scale * slope * s(cell);
      });
    });
  });
}

MF_KERNEL(64) structure_kernel(const __grid_constant__ Structure work) {
  Sweeper sweeper(work.transition.support, work.sweep, work.draws);
  int64_t draw = sweeper.draw.index;
  sweeper.each_row([&](const SupportRow& row) {
    auto theta = hold(row, work.transition.theta, draw);
    if (!work.grad_output.data)
      return with_softmax(row, theta, [&](auto s, auto) {
        row.each_cell([&](Cell cell) {
          write(work.out, draw, cell.index, mf::tempered_sigmoid(s(cell), work.tempering));
        });
      });
    auto grad_output = hold(row, work.grad_output, draw);
    with_softmax(row, theta, [&](auto s, auto) {
      write_gradient(row, work.out, draw, true, s, [&](Cell cell) {
        return grad_output(cell) * s(cell) * tempered_sigmoid_slope(s(cell), work.tempering);
      });
    });
  });
}

}  // namespace

void normalise(Queue queue, const Pass& work) { launch_sweep(normalise_kernel, queue, work); }
void theta_gradient(Queue queue, const ThetaGradient& work) {
  launch_sweep(theta_gradient_kernel, queue, work, kEarly);
}
void structure(Queue queue, const Structure& work) { launch_sweep(structure_kernel, queue, work); }

}  // namespace mf::gpu
