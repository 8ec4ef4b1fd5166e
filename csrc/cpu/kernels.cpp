// Each job from start to end: which kernel serves it, and how the threads' sums become its results.
#include "kernels.h"

#include "dense.h"
#include "hard_backward.h"
#include "hard_forward.h"
#include "hard_lanes.h"
#include "linear.h"
#include "pixels.h"
#include "soft.h"
#include "transpose.h"

namespace mf::MF_ISA {
namespace {

static_assert(sizeof(RowState<float>) == kSavedPerRow * sizeof(float));

// Only the first saves a state for each row. A backward pass with work to do runs the others again.
enum class Kernel {
  kHard,       // hard_forward.h and hard_backward.h: hard targets
  kPixels,     // pixels.h: normalised, with hard targets and [B, C, ...] logits
  kShortRows,  // hard_lanes.h: normalised, with hard targets and few classes
  kSoft,       // soft.h and mixup.h: soft or smoothed targets, with a leak
  kDense,      // dense.h: those with no leak, a theta per sample, or more gradients than the logits'
};

Kernel kernel_for(const Elbo& elbo, bool only_logits = true) {
  if (elbo.model.rows == 0) return Kernel::kHard;  // its addresses are null
  const Transition& transition = elbo.model.transition;
  if (!elbo.target.labels || elbo.target.smoothing != 0) {
    bool bounded = transition.normalised || leak_of(elbo.model).floor >= kLinearLimit;
    return bounded && only_logits && !transition.per_sample ? Kernel::kSoft : Kernel::kDense;
  }
  if (elbo.model.pixels > 1) return Kernel::kPixels;
  return transition.normalised && transition.support.classes <= kShortRow ? Kernel::kShortRows
                                                                          : Kernel::kHard;
}

// For a shared theta: saves s and ln s, and returns K.
float prepare(Team team, const Elbo& elbo, const Saved& saved) {
  const Transition& transition = elbo.model.transition;
  if (transition.normalised) return 0.f;
  if (!transition.per_sample) return prepare_columns(team, transition, elbo.structure, saved.s, saved.log_s);
  std::fill(saved.s, reinterpret_cast<float*>(saved.rows), 0.f);  // most columns are not the widest
  return 0.f;
}

// From the threads' sums to the gradients in the leak and a shared theta.
void finish(Team team, const Elbo& elbo, const std::vector<Sums>& sums, const Tallies& tallies,
            const Gradients& out) {
  const Transition& transition = elbo.model.transition;
  if (out.leak) *out.leak = float(total(sums, &Sums::grad_leak));
  if (!out.theta || transition.per_sample) return;
  float scale = elbo.structure.weight * float(total(sums, &Sums::grad_structure));
  each_chunk<false>(team, transition, 1, [&](Chunk& chunk, int64_t, int) {
    tallies.collect(chunk.cells, chunk.work);
    chunk.add_structure_gradient(elbo.structure, scale);
    chunk.write_gradient(out.theta, 0);
  });
}

void elbo_forward(int threads, const Elbo& elbo, float* loss, float* buffer, const Guess* guess,
                  const Matrix& grad_logits) {
  Team team{threads};
  Saved saved(buffer, elbo);
  Kernel kernel = kernel_for(elbo);
  double denominator = elbo.reduction == Reduction::kMean ? total_mass(team, elbo) : 1;
  bool one_pass =
      guess && kernel != Kernel::kDense && !(kernel == Kernel::kHard && splits_rows(team, elbo.model));
  float assumed = one_pass ? guess->assumed() : NAN;
  bool writes = !std::isnan(assumed);
  *saved.header = {float(denominator), float(writes), writes ? assumed : 0.f};
  Outputs out{loss,
              prepare(team, elbo, saved),
              elbo.voter_stride ? saved.votes : nullptr,
              writes ? grad_logits : Matrix{},
              {&assumed, 0, elbo.sign / saved.header->denominator}};

  std::vector<Sums> sums;
  switch (kernel) {
    case Kernel::kHard:
      with_type(elbo.model.logits.dtype,
                [&](auto t) { sums = HardForward<decltype(t)>(elbo, saved, out).run(team); });
      break;
    case Kernel::kPixels: sums = sweep_pixels(team, elbo, saved, out); break;
    case Kernel::kShortRows: sums = sweep_short_rows(team, elbo, saved, out); break;
    case Kernel::kSoft: sums = sweep_soft(team, elbo, saved, out); break;
    case Kernel::kDense: sums = Dense(team, elbo, saved).loss_forward(out); break;
  }
  if (elbo.reduction != Reduction::kNone) *loss = float(total(sums, &Sums::loss) / denominator);
}

void elbo_backward(int threads, const Elbo& elbo, float* buffer, const Matrix& given, const Gradients& out) {
  Team team{threads};
  Saved saved(buffer, elbo);
  GradOutput grad_output{static_cast<const float*>(given.data), given.stride,
                         elbo.sign / saved.header->denominator};
  Outputs again{nullptr, 0.f, nullptr, out.logits, grad_output};
  Tallies tallies(elbo.model.transition.support);
  std::vector<Sums> sums;
  switch (kernel_for(elbo, !out.target && !out.theta && !out.leak)) {
    case Kernel::kHard:
      with_type(elbo.model.logits.dtype, [&](auto t) {
        sums = HardBackward<decltype(t)>(elbo, saved, grad_output, out).run(team, tallies);
      });
      break;
    case Kernel::kPixels: sums = sweep_pixels(team, elbo, saved, again); break;
    case Kernel::kShortRows: sums = sweep_short_rows(team, elbo, saved, again); break;
    case Kernel::kSoft: sums = sweep_soft(team, elbo, saved, again); break;
    case Kernel::kDense: sums = Dense(team, elbo, saved).loss_backward(grad_output, out, tallies); break;
  }
  finish(team, elbo, sums, tallies, out);
}

void count_votes(const Elbo& elbo, float* buffer, const Evidence& evidence) {
  [[maybe_unused]] FlushSubnormals flush;
  const Layout support = elbo.model.transition.support;
  const Vote* votes = Saved(buffer, elbo).votes;
  double totals[kTotals] = {};
  for (int64_t i = 0, voters = voters_of(elbo); i < voters; ++i) {
    Vote vote = votes[i];
    // A saved-tensor hook may have changed the bits.
    if (std::max(uint32_t(vote.label), uint32_t(vote.top)) >= support.classes) continue;
    count(vote, support, evidence, [](float* sum, float x) { *sum += x; }, totals);
  }
  for (int i = 0; i < kTotals; ++i) totals_of(evidence, support)[i] += float(totals[i]);
}

// The transition product is an Elbo with no target and no structure term.
Elbo without_target(const Model& model) {
  Elbo elbo{};
  elbo.model = model;
  return elbo;
}

void product_forward(int threads, const Model& model, const Matrix& out, float* buffer) {
  Elbo elbo = without_target(model);
  Saved saved(buffer, elbo);
  *saved.header = {};
  prepare({threads}, elbo, saved);
  Dense({threads}, elbo, saved).product_forward(out);
}

void product_backward(int threads, const Model& model, float* buffer, const Matrix& grad_output,
                      const Gradients& out) {
  Elbo elbo = without_target(model);
  Tallies tallies(model.transition.support);
  std::vector<Sums> sums =
      Dense({threads}, elbo, Saved(buffer, elbo)).product_backward(grad_output, out, tallies);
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

}  // namespace

const CpuKernels kKernels = {elbo_forward, elbo_backward, count_votes, product_forward, product_backward,
                             structure,    sigmoid,       head_logits, head_gradients,  transpose};

}  // namespace mf::MF_ISA
