// The forward pass for hard targets. From one read of the logits it gives the loss, the votes and, while a
// tile's exponentials are still in cache, the gradient for a guessed grad_output.
#pragma once

#include <optional>

#include "hard_tile.h"

namespace mf::MF_ISA {

template <class T>
class HardForward {
  static constexpr bool kInPlace =
      std::is_same_v<T, float>;                     // a row of grad_logits can hold the exponentials
  static constexpr int64_t kLongestKept = 1 << 19;  // past this, an exponential is quicker made again

  const Elbo& elbo_;
  const Model& model_;
  const Layout& support_;
  const Saved& saved_;
  const Outputs& out_;
  Leak leak_;
  int tile_rows_;

  // Where rows are split, the softmax of one thread's stretch of a row.
  struct Stretch {
    LogSum<Vec> sum;
    int64_t top;
  };
  Scratch<Stretch> stretches_;  // [rows, stretches per row]
  int stretches_per_row_ = 0;

 public:
  HardForward(const Elbo& elbo, const Saved& saved, const Outputs& out)
      : elbo_(elbo),
        model_(elbo.model),
        support_(model_.transition.support),
        saved_(saved),
        out_(out),
        leak_(leak_of(model_)),
        tile_rows_(rows_in_cache(support_.classes)) {}

  std::vector<Sums> run(Team team) {
    int parts = hard_parts(team, model_);
    if (splits_rows(team, model_) && support_.classes >= parts) sweep_stretches(team, parts);
    std::vector<Sums> sums(parts);
    team.run(parts, [&](int part) {
      std::optional<Chunk> chunk;
      if (model_.transition.per_sample) chunk.emplace(model_.transition);
      HardTile<T> tile(elbo_, saved_);
      int64_t pitch = (support_.classes + kLanes - 1) & -kLanes;
      Scratch<float> exps(out_.grad_logits && !kInPlace && pitch <= kLongestKept ? tile_rows_ * pitch : 0);
      for (int lane = 0; exps && lane < tile_rows_; ++lane) tile.exps[lane] = exps + lane * pitch;

      for (auto [row, end] = share(model_.rows, part, parts); row < end; ++row) {
        int32_t label = label_of(elbo_.target, row, support_.classes);
        if (label == kSkipped) skip(row);
        else tile.add(row, label);
        if (tile.size == tile_rows_ || (tile.size && row + 1 == end)) {
          work(tile, chunk ? &*chunk : nullptr, sums[part]);
          tile.clear();
        }
      }
    });
    return sums;
  }

 private:
  void skip(int64_t row) const {
    if (elbo_.reduction == Reduction::kNone) out_.losses[row] = 0.f;
    if (Vote* vote = out_.vote_of_row(elbo_, row)) *vote = {};
    saved_.rows[row] = {};
    clear(out_.grad_logits, row, support_.classes);
  }

  void work(HardTile<T>& tile, Chunk* chunk, Sums& sums) const {
    Vec structure = out_.structure;
    for (int lane = 0; chunk && lane < tile.size; ++lane)
      structure.v[lane] = draw(tile.row[lane], tile.label[lane], *chunk);

    TileSoftmax swept = stretches_per_row_ ? join_stretches(tile) : sweep(tile);
    swept.sums.emitted += tile.short_columns.exponentiate(swept.shift);
    auto [state, l] = in_linear_space(swept.shift, swept.sums, leak_);
    tile.state = state;
    for (uint32_t lanes = needs_log_space(swept.sums, leak_); lanes; lanes &= lanes - 1)
      if (int lane = __builtin_ctz(lanes); lane < tile.size)
        tile.log_column(lane).redo(lane, swept.sums.all.v[lane], leak_, tile.state, l);
    if (out_.grad_logits) tile.write_gradient(out_.grad_output, out_.grad_logits, true);

    Vec mass = load(tile.mass), loss = row_loss(elbo_, weighted(mass, l.log), mass, structure);
    sums.loss += loss;
    for (int lane = 0; lane < tile.size; ++lane) {
      int64_t row = tile.row[lane];
      saved_.rows[row] = lane_of(tile.state, lane);
      if (elbo_.reduction == Reduction::kNone) out_.losses[row] = loss.v[lane];
      if (Vote* vote = out_.vote_of_row(elbo_, row))
        *vote = vote_of(tile.label[lane], swept.top[lane], 1.f, swept.sums.all.v[lane], lane_of(l, lane));
    }
  }

  MF_INLINE TileSoftmax sweep(HardTile<T>& tile) const {
    int64_t classes = support_.classes;
    return softmax_of_rows(tile.logits, tile.size, classes, out_.votes, [&](int lane, Vec shift) MF_LAMBDA {
      if (kInPlace && out_.grad_logits) tile.exps[lane] = row_of<float>(out_.grad_logits, tile.row[lane]);
      const float* spanning = tile.spans(lane) ? tile.column[lane].s : nullptr;
      Ahead ahead = ahead_of<T>(model_, tile.row[lane], tile_rows_, out_.grad_logits);
      RowSums sums = exponentiate(tile.logits[lane], classes, shift, spanning, tile.exps[lane], ahead);
      return spanning ? sums : RowSums{sums.all, take_column(tile, lane, shift)};
    });
  }

  // Each lane's sum of s e over a long column. A short one is left to the tile's `short_columns`.
  static MF_INLINE Vec take_column(HardTile<T>& tile, int lane, Vec shift) {
    if (!tile.is_short(lane)) return long_column_sum(tile.logits[lane], tile.column[lane], shift);
    tile.short_columns.gather(lane, tile.logits[lane], tile.column[lane]);
    return 0.f;
  }

  void sweep_stretches(Team team, int parts) {
    stretches_per_row_ = parts;
    stretches_ = Scratch<Stretch>(model_.rows * parts);
    team.run(parts, [&](int part) {
      Range mine = share(support_.classes, part, parts);
      for (int64_t row = 0; row < model_.rows; ++row) {
        const T* logits = row_of<T>(model_.logits, row) + mine.begin;
        TileSoftmax one = softmax_of_rows(&logits, 1, mine.size(), true, [&](int, Vec shift) {
          return exponentiate<false, false>(logits, mine.size(), shift, nullptr, nullptr, {logits, logits});
        });
        stretches_[row * parts + part] = {{one.shift.v[0], one.sums.all.v[0]}, mine.begin + one.top[0]};
      }
    });
  }

  TileSoftmax join_stretches(HardTile<T>& tile) const {
    TileSoftmax swept{0.f, {1.f, 1.f}, {}};
    for (int lane = 0; lane < tile.size; ++lane) {
      LogSum<Vec> row;
      for (int i = 0; i < stretches_per_row_; ++i) {
        const Stretch& stretch = stretches_[tile.row[lane] * stretches_per_row_ + i];
        if (any(row.shift < stretch.sum.shift)) swept.top[lane] = int32_t(stretch.top);
        row = merge(row, stretch.sum);
      }
      swept.shift.v[lane] = row.shift.v[0];
      swept.sums.all.v[lane] = row.sum.v[0];
      swept.sums.emitted.v[lane] = sum_of(take_column(tile, lane, row.shift));
    }
    return swept;
  }

  // Normalises a row's own theta, saves its label's column, and returns its K.
  float draw(int64_t row, int32_t label, Chunk& chunk) const {
    float *s = saved_.s + row * support_.widest_column, *log_s = saved_.log_s + row * support_.widest_column;
    double structure = 0;
    chunk.each<true>(row, {0, support_.nnz}, [&] {
      each_cell_in_chunk(support_, label, chunk, [&](int64_t i, int64_t cell) {
        s[i] = chunk.s[cell], log_s[i] = chunk.log_s[cell];
      });
      structure += chunk.structure(elbo_.structure);
    });
    return float(structure);
  }
};

}  // namespace mf::MF_ISA
