// The loss for hard targets: a log-sum-exp over each row, and another over its label's sources.
//
// Rows go in tiles of one per lane, so that what is done once per row is vector work too.
#pragma once

#include <optional>

#include "batch.h"
#include "column.h"

namespace mf::MF_ISA {

// A few very long rows are cut up, since whole rows would leave threads idle.
inline bool splits_rows(const Model& model, int parts) {
  return parts > 1 && model.rows < 4 * parts && model.rows % parts != 0;
}

// Threads for a pass over the logits.
inline int hard_parts(Team team, const Model& model) {
  constexpr int64_t kRowWork = 48;
  const Layout& support = model.transition.support;
  int64_t draw = model.transition.per_sample ? support.nnz * kCellWork : 0;
  return team.parts(model.rows * (support.classes + kRowWork + draw));
}

// Finds each row's column in what the forward pass saves.
class Columns {
  const Layout& support_;
  const float* log_s_;
  bool per_sample_;
  Scratch<float> s_;

 public:
  Columns(const Model& model, const Saved& saved)
      : support_(model.transition.support), log_s_(saved.log_s), per_sample_(model.transition.per_sample) {
    if (!per_sample_ && support_.widest_column == support_.classes && support_.classes > kShortRow)
      s_ = saved.exponentiate(support_);
  }

  MF_INLINE Column of(int64_t row, int32_t label) const {
    if (label == kSkipped) return {};
    int64_t begin = support_.column_start[label], size = support_.column_start[label + 1] - begin;
    return {support_.source + begin, log_s_ + (per_sample_ ? row * support_.widest_column : begin),
            s_ && size == support_.classes ? s_ + begin : nullptr, nullptr, size};
  }
};

// Calls body(place in the column, cell in the chunk) for the cells of a label's column that a chunk holds.
template <class Body>
MF_INLINE void each_cell_in_chunk(const Layout& support, int32_t label, const Chunk& chunk, Body body) {
  const int32_t *first = support.cell + support.column_start[label],
                *last = support.cell + support.column_start[label + 1];
  const int32_t* cell = chunk.cells.begin ? std::lower_bound(first, last, chunk.cells.begin) : first;
  for (; cell < last && *cell < chunk.cells.end; ++cell) body(cell - first, *cell - chunk.cells.begin);
}

template <class T>
class HardForward {
  const Elbo& elbo_;
  const Model& model_;
  const Layout& support_;
  Saved saved_;
  Columns columns_;
  Losses losses_;
  Leak leak_;
  float shared_structure_;
  Scratch<LogSum<Vec>> stretches_;  // [rows, stretches per row], where rows are split
  int stretches_per_row_ = 0;

 public:
  HardForward(const Elbo& elbo, Saved saved, float* losses, float shared_structure)
      : elbo_(elbo),
        model_(elbo.model),
        support_(model_.transition.support),
        saved_(saved),
        columns_(model_, saved),
        losses_{elbo, losses},
        leak_(leak_of(model_)),
        shared_structure_(shared_structure) {}

  std::vector<Sums> run(Team team) {
    int parts = hard_parts(team, model_);
    if (splits_rows(model_, parts)) sum_stretches(team, parts);
    std::vector<Sums> sums(parts);
    team.run(parts, [&](int part) {
      std::optional<Chunk> chunk;
      if (model_.transition.per_sample) chunk.emplace(model_.transition);
      each_tile(share(model_.rows, part, parts),
                [&](int64_t row, int rows) { tile(row, rows, chunk ? &*chunk : nullptr, sums[part]); });
    });
    return sums;
  }

 private:
  void sum_stretches(Team team, int parts) {
    stretches_per_row_ = parts;
    stretches_ = Scratch<LogSum<Vec>>(model_.rows * parts);
    team.run(parts, [&](int part) {
      Range mine = share(support_.classes, part, parts);
      for (int64_t row = 0; row < model_.rows; ++row)
        stretches_[row * parts + part] =
            long_row_sum(row_of<T>(model_.logits, row) + mine.begin, mine.size());
    });
  }

  LogSum<Vec> long_row(int64_t row) const {
    if (!stretches_per_row_) return join_lanes(long_row_sum(row_of<T>(model_.logits, row), support_.classes));
    LogSum<Vec> sums;
    for (int i = 0; i < stretches_per_row_; ++i) sums = merge(sums, stretches_[row * stretches_per_row_ + i]);
    return join_lanes(sums);
  }

  // Normalises a row's own theta, saves its label's column, and returns its K.
  float draw(int64_t row, int32_t label, Chunk& chunk) const {
    float* log_s = saved_.log_s + row * support_.widest_column;
    double structure = 0;
    chunk.each<true>(row, {0, support_.nnz}, [&] {
      each_cell_in_chunk(support_, label, chunk,
                         [&](int64_t i, int64_t cell) { log_s[i] = chunk.log_s[cell]; });
      structure += chunk.structure(elbo_.structure);
    });
    return float(structure);
  }

  void tile(int64_t first_row, int rows, Chunk* chunk, Sums& sums) const {
    const T* logits[kLanes];
    Column columns[kLanes];
    alignas(64) float mass[kLanes] = {}, live[kLanes] = {}, structures[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane)  // spare lanes repeat the last row
      logits[lane] = row_of<T>(model_.logits, first_row + std::min(lane, rows - 1));
    for (int lane = 0; lane < rows; ++lane) {
      int32_t label = label_of(elbo_.target, first_row + lane, support_.classes);
      columns[lane] = columns_.of(first_row + lane, label);
      mass[lane] = mass_of(elbo_.target, label);
      live[lane] = label != kSkipped;
      if (chunk && label != kSkipped) structures[lane] = draw(first_row + lane, label, *chunk);
    }

    bool short_rows = support_.classes <= kShortRow && 2 * rows > kLanes;
    LogSum<Vec> row = short_rows ? short_row_sums(logits, support_.classes) : LogSum<Vec>{};
    ShortColumns<T> short_columns(support_);
    LogSum<Vec> long_columns;
    for (int lane = 0; lane < rows; ++lane) {
      const Column& column = columns[lane];
      if (column.size == 0) continue;
      if (column.s && !stretches_per_row_) {
        auto [whole, emitted] = row_and_column_sums(logits[lane], column);
        if (any(kLinearLimit < emitted.sum)) {
          take_lane(row, lane, whole), take_lane(long_columns, lane, emitted);
          continue;
        }
      }
      if (!short_rows) take_lane(row, lane, long_row(first_row + lane));
      if (column.size <= kShortColumn) short_columns.gather(lane, logits[lane], column);
      else take_lane(long_columns, lane, long_column_sum(logits[lane], column, row.shift.v[lane]));
    }
    LogSum<Vec> column = short_columns.sums(row.shift);
    column = {max(column.shift, long_columns.shift), column.sum + long_columns.sum};  // one is empty

    Likelihood<Vec> l = likelihood(row, column, leak_);
    losses_.add(first_row, rows, weighted(load(mass), l.log), load(mass),
                chunk ? load(structures) : Vec(shared_structure_), sums);

    auto save = [&](Saved::Field field, Vec x)
                    MF_LAMBDA { store(saved_[field] + first_row, select(load(live) == 0.f, 0.f, x), rows); };
    save(Saved::kShift, row.shift);
    save(Saved::kSoftmaxScale, l.kept / row.sum);
    save(Saved::kColumnShift, column.shift);
    save(Saved::kShareScale, l.kept * inverse_or_zero(column.sum));
    save(Saved::kLeakSlope, l.leak_slope);
    Vec voters = elbo_.learns ? count_samples(load(live), row.sum, l, sums.evidence) : 0.f;
    save(Saved::kVoteScale, weighted(voters, 1.f / row.sum));
  }

  static MF_INLINE void take_lane(LogSum<Vec>& to, int lane, const LogSum<Vec>& from) {
    Flags only = first(lane + 1) ^ first(lane);
    to = {select(only, from.shift, to.shift), select(only, from.sum, to.sum)};
  }
};

}  // namespace mf::MF_ISA
