// One step of learning:  counts = fade * counts + evidence,  and the odds and the leak follow from them.
//
// Two sweeps, since every row's estimate leans on sums over all rows. A small support takes both in one
// block, with a barrier between them, and a large one takes a launch for each.
#include "../maths/learning.h"
#include "sweep.h"

namespace mf::gpu {
namespace {

enum Pooled { kAll, kStayed, kFlipped, kPooled };

class Learner {
  const Update& work_;
  const Layout& support_;
  const Estimate& state_;
  Sweeper sweeper_;
  float *row_votes_, *pooled_;  // [classes] and [kPooled, parts]

  MF_DEVICE float fading() const {
    return fade(state_.counts[support_.nnz + kSamples], work_.evidence[support_.nnz + kSamples]);
  }

  // No block of the second sweep reads the totals but this thread's.
  MF_DEVICE void update_totals() const {
    float keep = fading(), *counts = state_.counts + support_.nnz, totals[kEvidenceTotals];
#pragma unroll
    for (int i = 0; i < kEvidenceTotals; ++i)
      totals[i] = (i == kSamples ? 1.f : keep) * counts[i] + work_.evidence[support_.nnz + i];
    *state_.leak = estimate_leak(totals[kLeakVotes], totals[kLeakWeight], *state_.prior_leak);
#pragma unroll
    for (int i = 0; i < kEvidenceTotals; ++i) counts[i] = totals[i];
  }

 public:
  MF_DEVICE explicit Learner(const Update& work)
      : work_(work),
        support_(work.support),
        state_(work.state),
        sweeper_(support_, work.sweep, 1),
        row_votes_(work.scratch),
        pooled_(work.scratch + support_.classes) {}

  MF_DEVICE void count() const {
    float keep = fading();
    Floats<kPooled> sums{};
    sweeper_.each_row([&](const SupportRow& row) {
      int diagonal = row.cells.size() ? __ldg(support_.diagonal + row.index) : 0;
      auto before = row.hold(
          [&](Cell cell) { return Floats<2>{state_.counts[cell.index], work_.evidence[cell.index]}; });
      float stay = load(state_.prior + diagonal);
      Floats<2> votes{};  // in all, and on the diagonal
      row.each_cell([&](Cell cell) {
        Floats<2> parts = before(cell);
        float count = state_.counts[cell.index] = keep * parts[0] + parts[1];
        votes = votes + Floats<2>{count, cell.index == diagonal ? count : 0.f};
      });
      votes = row.group.sum(votes);
      if (!row.leads()) return;
      RowCounts<float> counts{votes[0], votes[1], stay, 0.f};
      row_votes_[row.index] = counts.all;
      sums = sums + Floats<kPooled>{counts.all, counts.stayed(), counts.flipped()};
    });
    sums = sweeper_.on_draw.sum(sums);
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int i = 0; i < kPooled; ++i) pooled_[i * work_.sweep.parts + blockIdx.y] = sums[i];
  }

  MF_DEVICE void mix() const {
    Group block = sweeper_.on_draw;
    int parts = work_.sweep.parts;
    if (threadIdx.x == blockDim.x - 1 && blockIdx.y == 0) update_totals();
    Floats<kPooled> sums{};
#pragma unroll 1
    for (int part = block.lane; part < parts; part += block.lanes)
#pragma unroll
      for (int i = 0; i < kPooled; ++i) sums[i] += pooled_[i * parts + part];
    sums = block.sum(sums);
    float tilt = estimate_tilt(sums[kStayed], sums[kFlipped]);
    float mean_votes = sums[kAll] / float(support_.classes);
    sweeper_.each_row([&](const SupportRow& row) {
      if (row.cells.size() == 0) return;
      int diagonal = __ldg(support_.diagonal + row.index);
      auto known = row.hold(
          [&](Cell cell) { return Floats<2>{load(state_.prior + cell.index), state_.counts[cell.index]}; });
      RowCounts<float> counts{row_votes_[row.index], state_.counts[diagonal], load(state_.prior + diagonal),
                              load(state_.least_tilt + row.index)};
      RowMix<float> of = mf::mix(counts, tilt, mean_votes);
      row.each_cell([&](Cell cell) {
        Floats<2> parts = known(cell);
        float flip = of.prior * parts[0] + of.votes * parts[1];
        state_.odds[cell.index] = cell.index == diagonal ? of.diagonal : flip;
      });
    });
  }
};

MF_KERNEL(64) update_kernel(const __grid_constant__ Update work) {
  Learner learner(work);
  await_previous();
  if (work.stages == Update::kCount) let_next_start();
  if (work.stages & Update::kCount) learner.count();
  __syncthreads();
  if (work.stages & Update::kMix) learner.mix();
}

}  // namespace

void update(Queue queue, const Update& work) { launch_sweep(update_kernel, queue, work, kEarly); }

}  // namespace mf::gpu
