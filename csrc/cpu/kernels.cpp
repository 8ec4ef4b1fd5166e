// Each job from start to end: which kernel serves it, and how the threads' sums become its results.
#include "kernels.h"

#include "dense.h"
#include "hard_backward.h"
#include "linear.h"
#include "transpose.h"
#include "update.h"

namespace mf::MF_ISA {
namespace {

static_assert(Saved::kHeader == kSavedHeader && Saved::kFields == kSavedPerRow);

void write_evidence_totals(const std::vector<Sums>& sums, float* totals) {
  for (int i = 0; i < kEvidenceTotals; ++i)
    totals[i] = float(total(sums, [&](const Sums& part) { return part.evidence[i]; }));
}

bool is_hard(const Target& target) { return target.labels && target.smoothing == 0; }

// Fills the part of `saved` that holds ln s, and returns K for a shared theta.
float prepare(Team team, const Elbo& elbo, const Saved& saved) {
  const Transition& transition = elbo.model.transition;
  std::fill(saved.denominator, transition.per_sample ? saved.fields : saved.log_s, 0.f);
  return transition.per_sample ? 0.f : prepare_columns(team, transition, elbo.structure, saved.log_s);
}

// From the threads' sums to the gradients in the leak and a shared theta, or to the votes.
void finish(Team team, const Elbo& elbo, const std::vector<Sums>& sums, const Tallies& tallies,
            const Gradients& out) {
  const Transition& transition = elbo.model.transition;
  if (out.leak) *out.leak = float(total(sums, &Sums::leak));
  if (out.evidence) {
    int64_t nnz = transition.support.nnz;
    int parts = team.parts(2 * nnz);
    team.run(parts, [&](int part) {
      Range cells = share(nnz, part, parts);
      tallies.collect(cells, out.evidence + cells.begin);
    });
  } else if (out.theta && !transition.per_sample) {
    float scale = elbo.structure.weight * float(total(sums, &Sums::structure));
    each_chunk<false>(team, transition, 1, [&](Chunk& chunk, int64_t, int) {
      tallies.collect(chunk.cells, chunk.work);
      chunk.add_structure_gradient(elbo.structure, scale);
      chunk.write_gradient(out.theta, 0);
    });
  }
}

void elbo_forward(int threads, const Elbo& elbo, float* losses, float* buffer) {
  Team team{threads};
  Saved saved(buffer, elbo.model);
  float structure = prepare(team, elbo, saved);
  std::vector<Sums> sums;
  if (is_hard(elbo.target)) {
    with_type(elbo.model.logits.dtype,
              [&](auto t) { sums = HardForward<decltype(t)>(elbo, saved, losses, structure).run(team); });
    if (elbo.learns) write_evidence_totals(sums, saved.evidence_totals);
  } else {
    std::fill_n(saved.fields, Saved::kFields * saved.rows, 0.f);
    sums = Dense(team, elbo, saved).loss_forward({elbo, losses}, structure);
  }
  double denominator = elbo.reduction == Reduction::kMean ? total(sums, &Sums::mass) : 1;
  *saved.denominator = float(denominator);
  if (elbo.reduction != Reduction::kNone) *losses = float(total(sums, &Sums::loss) / denominator);
}

void elbo_backward(int threads, const Elbo& elbo, float* buffer, const Matrix& gradient,
                   const Gradients& out) {
  Team team{threads};
  Saved saved(buffer, elbo.model);
  GradOutput grad_output{static_cast<const float*>(gradient.data), gradient.stride,
                    elbo.sign / *saved.denominator};
  Tallies tallies(elbo.model.transition.support);
  float* evidence_totals = out.evidence ? out.evidence + elbo.model.transition.support.nnz : nullptr;
  std::vector<Sums> sums;
  if (is_hard(elbo.target)) {
    with_type(elbo.model.logits.dtype, [&](auto t) {
      using T = decltype(t);
      sums = out.evidence ? HardBackward<T, Tally::kVotes>(elbo, saved, grad_output, out).run(team, tallies)
             : out.theta  ? HardBackward<T, Tally::kGradient>(elbo, saved, grad_output, out).run(team, tallies)
                          : HardBackward<T, Tally::kNothing>(elbo, saved, grad_output, out).run(team, tallies);
    });
    if (out.evidence) std::copy_n(saved.evidence_totals, kEvidenceTotals, evidence_totals);
  } else {
    sums = Dense(team, elbo, saved).loss_backward(grad_output, out, tallies);
    if (out.evidence) write_evidence_totals(sums, evidence_totals);
  }
  finish(team, elbo, sums, tallies, out);
}

void product_forward(int threads, const Model& model, const Matrix& out, float* buffer) {
  Elbo elbo{};
  elbo.model = model;
  Saved saved(buffer, model);
  prepare({threads}, elbo, saved);
  Dense({threads}, elbo, saved).product_forward(out);
}

void product_backward(int threads, const Model& model, float* buffer, const Matrix& grad_output,
                      const Gradients& out) {
  Elbo elbo{};
  elbo.model = model;
  Tallies tallies(model.transition.support);
  std::vector<Sums> sums =
      Dense({threads}, elbo, Saved(buffer, model)).product_backward(grad_output, out, tallies);
  finish({threads}, elbo, sums, tallies, out);
}

void structure(int threads, const Transition& transition, int64_t draws, Tempering tempering,
               const Matrix& grad_output, const Matrix& out) {
  each_chunk<false>({threads}, transition, draws, [&](Chunk& chunk, int64_t draw, int) {
    if (grad_output) read(grad_output, draw, chunk.cells.begin, chunk.cells.size(), chunk.work);
    chunk.flat([&](int64_t i) MF_LAMBDA {
      Vec s = load(chunk.s + i);
      store(chunk.work + i, grad_output ? load(chunk.work + i) * s * tempered_sigmoid_slope(s, tempering)
                                     : mf::tempered_sigmoid(s, tempering));
    });
    if (grad_output) chunk.write_gradient(out, draw);
    else write(out, draw, chunk.cells.begin, chunk.cells.size(), chunk.work);
  });
}

void sigmoid(int threads, const Matrix& s, int64_t size, Tempering tempering, const Matrix& grad_output,
             const Matrix& out) {
  Team team{threads};
  int parts = team.parts(2 * size);
  team.run(parts, [&](int part) {
    Range mine = share(size, part, parts);
    with_type(s.dtype, [&](auto t) {
      using T = decltype(t);
      const T* from = row_of<T>(s, 0) + mine.begin;
      const T* gradient = grad_output ? row_of<T>(grad_output, 0) + mine.begin : nullptr;
      T* to = row_of<T>(out, 0) + mine.begin;
      each_vector(mine.size(), [=](int64_t i, auto n) MF_LAMBDA {
        Vec x = load(from + i, n);
        store(to + i,
              gradient ? load(gradient + i, n) * tempered_sigmoid_slope(x, tempering)
                       : mf::tempered_sigmoid(x, tempering),
              n);
      });
    });
  });
}

void update(int threads, const Layout& support, const Estimate& state, const float* evidence) {
  Update(support, state).run({threads}, evidence);
}

}  // namespace

const CpuKernels kKernels = {elbo_forward, elbo_backward, product_forward, product_backward, structure,
                             sigmoid,      update,        head_logits,     head_gradients,   transpose};

}  // namespace mf::MF_ISA
