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
  const Support& support_;
  const Estimate& state_;
  Sweeper sweeper_;
  float *row_votes_, *pooled_;  // [classes] and [kPooled, parts]

  MF_DEVICE float fading() const {
    return fade(state_.counts[support_.nnz + kSamples], work_.evidence[support_.nnz + kSamples]);
  }

  // No block of the second sweep reads the totals but this thread's.
  MF_DEVICE void update_totals() const {
    float keep = fading(), *totals = state_.counts + support_.nnz;
#pragma unroll
    for (int i = 0; i < kEvidenceTotals; ++i)
      totals[i] = (i == kSamples ? 1.f : keep) * totals[i] + work_.evidence[support_.nnz + i];
    *state_.leak = estimate_leak(totals[kLeakVotes], totals[kLeakWeight], *state_.prior_leak);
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
      Floats<2> votes{};  // in all, and on the diagonal
      row.each_cell([&](int cell) {
        float count = state_.counts[cell] = keep * state_.counts[cell] + load(work_.evidence + cell);
        votes = votes + Floats<2>{count, cell == diagonal ? count : 0.f};
      });
      votes = row.group.sum(votes);
      if (!row.leads()) return;
      RowCounts<float> counts{votes[0], votes[1], load(state_.prior + diagonal), 0.f};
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
      RowCounts<float> counts{row_votes_[row.index], state_.counts[diagonal], load(state_.prior + diagonal),
                              load(state_.least_tilt + row.index)};
      RowMix<float> of = mf::mix(counts, tilt, mean_votes);
      row.each_cell([&](int cell) {
        float flip = of.prior * load(state_.prior + cell) + of.votes * state_.counts[cell];
        state_.odds[cell] = cell == diagonal ? of.diagonal : flip;
      });
    });
  }
};

MF_KERNEL(64) update_kernel(const __grid_constant__ Update work) {
  Learner learner(work);
  if (work.stages & Update::kCount) learner.count();
  __syncthreads();
  if (work.stages & Update::kMix) learner.mix();
}

}  // namespace

void update(Queue queue, const Update& work) { launch_sweep(update_kernel, queue, work); }

}  // namespace mf::gpu
