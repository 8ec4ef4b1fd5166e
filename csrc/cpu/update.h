// One step of learning: a batch's evidence goes into the counts, and the odds and the leak follow from them.
//
// Two passes over the cells, since every row's estimate leans on sums over all rows.
#pragma once

#include <vector>

#include "../maths/learning.h"
#include "transition.h"

namespace mf::MF_ISA {

class Update {
  static constexpr int64_t kRows = 16 * kLanes;  // at a time, so that their cells stay in cache

  const Layout& support_;
  const Estimate& state_;
  Scratch<float> all_, diagonal_, stay_;  // per row

  template <class Body>
  void each_run(Team team, int parts, Body body) const {
    team.run(parts, [&](int part) {
      Range cells = share_cells(support_, part, parts);
      if (cells.size() == 0) return;
      for (int64_t row = support_.row_of[cells.begin], end = support_.row_of[cells.end - 1] + 1; row < end;
           row += kRows) {
        Range rows{row, std::min(row + kRows, end)};
        body(rows, Range{support_.row_start[rows.begin], support_.row_start[rows.end]}, part);
      }
    });
  }

  template <class Lanes>
  MF_INLINE RowCounts<Vec> rows_at(int64_t row, Lanes n) const {
    return {load(all_ + row, n), load(diagonal_ + row, n), load(stay_ + row, n),
            load(state_.least_tilt + row, n)};
  }

  void sum_rows(Range rows) const {
    const float *counts = state_.counts, *prior = state_.prior;
    const int32_t *start = support_.row_start, *diagonal = support_.diagonal;
    each_vector(rows.size(), [&](int64_t offset, auto n) MF_LAMBDA {
      Vec sums[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        Vec sum = 0.f;
        if (int64_t row = rows.begin + offset + lane; lane < n) {
          const float* cells = counts + start[row];
          each_vector(start[row + 1] - start[row],
                      [&](int64_t i, auto m) MF_LAMBDA { sum += load(cells + i, m); });
          diagonal_[row] = counts[diagonal[row]];
          stay_[row] = prior[diagonal[row]];
        }
        sums[lane] = sum;
      }
      store(all_ + rows.begin + offset, across_each<Add>(sums), n);
    });
  }

  void mix_rows(Range rows, float tilt, float mean_votes) const {
    alignas(64) float of_prior[kRows], of_votes[kRows], on_diagonal[kRows];
    each_vector(rows.size(), [&](int64_t i, auto n) MF_LAMBDA {
      RowMix<Vec> row = mix(rows_at(rows.begin + i, n), tilt, mean_votes);
      store(of_prior + i, row.prior), store(of_votes + i, row.votes), store(on_diagonal + i, row.diagonal);
    });
    const int32_t *start = support_.row_start + rows.begin, *diagonal = support_.diagonal + rows.begin;
    const float *counts = state_.counts, *prior = state_.prior;
    float* odds = state_.odds;
    for (int64_t row = 0; row < rows.size(); ++row) {
      int64_t first = start[row];
      each_vector(start[row + 1] - first, [&](int64_t i, auto n) MF_LAMBDA {
        store(odds + first + i,
              of_prior[row] * load(prior + first + i, n) + of_votes[row] * load(counts + first + i, n), n);
      });
      odds[diagonal[row]] = on_diagonal[row];
    }
  }

 public:
  Update(const Layout& support, const Estimate& state)
      : support_(support),
        state_(state),
        all_(support.classes),
        diagonal_(support.classes),
        stay_(support.classes) {}

  void run(Team team, const float* evidence) const {
    float *counts = state_.counts, *totals = counts + support_.nnz;
    const float* news = evidence + support_.nnz;
    float keep = fade(totals[kSamples], news[kSamples]);
    for (int i = 0; i < kEvidenceTotals; ++i) totals[i] = (i == kSamples ? 1.f : keep) * totals[i] + news[i];
    *state_.leak = estimate_leak(totals[kLeakVotes], totals[kLeakWeight], *state_.prior_leak);

    struct Pooled {
      Total all, stayed, flipped;
    };
    int parts = team.parts(support_.nnz * kCellWork / 2);
    std::vector<Pooled> pooled(parts);
    each_run(team, parts, [&](Range rows, Range cells, int part) {
      each_vector(cells.size(), [=](int64_t i, auto n) MF_LAMBDA {
        store(counts + cells.begin + i,
              keep * load(counts + cells.begin + i, n) + load(evidence + cells.begin + i, n), n);
      });
      sum_rows(rows);
      each_vector(rows.size(), [&](int64_t i, auto n) MF_LAMBDA {
        RowCounts<Vec> row = rows_at(rows.begin + i, n);
        pooled[part].all += row.all, pooled[part].stayed += row.stayed(),
            pooled[part].flipped += row.flipped();
      });
    });

    float tilt = estimate_tilt(float(total(pooled, &Pooled::stayed)), float(total(pooled, &Pooled::flipped)));
    float mean_votes = float(total(pooled, &Pooled::all) / support_.classes);
    each_run(team, parts, [&](Range rows, Range, int) { mix_rows(rows, tilt, mean_votes); });
  }
};

}  // namespace mf::MF_ISA
