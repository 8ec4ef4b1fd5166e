// The forward pass for hard targets. From one read of the logits it gives the loss, the votes and, while a
// tile's exponentials are still in cache, the gradient for a guessed grad_output.
#pragma once

#include <optional>

#include "hard_tile.h"

namespace mf::MF_ISA {

template <class T>
class HardForward {
  static constexpr int64_t kTileLogits = 4096;      // a tile of long rows has fewer, to stay in cache
  static constexpr int64_t kLongestKept = 1 << 19;  // past this, an exponential is quicker made again

  const Elbo& elbo_;
  const Model& model_;
  const Layout& support_;
  const Saved& saved_;
  const Outputs& out_;
  Leak leak_;
  float shared_structure_;
  int tile_rows_;
  Scratch<RowSoftmax> stretches_;  // [rows, stretches per row], where rows are split
  int stretches_per_row_ = 0;

  // What the sweeps find, with one row in each lane.
  struct Swept {
    Vec shift;
    RowSums sums;
    int32_t top[kLanes];
  };

 public:
  HardForward(const Elbo& elbo, const Saved& saved, const Outputs& out, float shared_structure)
      : elbo_(elbo),
        model_(elbo.model),
        support_(model_.transition.support),
        saved_(saved),
        out_(out),
        leak_(leak_of(model_)),
        shared_structure_(shared_structure),
        tile_rows_(int(std::clamp<int64_t>(kTileLogits / support_.classes, 1, kLanes))) {}

  std::vector<Sums> run(Team team) {
    int parts = hard_parts(team, model_);
    if (splits_rows(team, model_) && support_.classes >= parts) sweep_stretches(team, parts);
    std::vector<Sums> sums(parts);
    team.run(parts, [&](int part) {
      std::optional<Chunk> chunk;
      if (model_.transition.per_sample) chunk.emplace(model_.transition);
      HardTile<T> tile(elbo_, saved_);
      int64_t pitch = (support_.classes + kLanes - 1) & -kLanes;
      Scratch<float> exps(out_.grad_logits && pitch <= kLongestKept ? tile_rows_ * pitch : 0);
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
    Vec structure = shared_structure_;
    for (int lane = 0; chunk && lane < tile.size; ++lane)
      structure.v[lane] = draw(tile.row[lane], tile.label[lane], *chunk);

    Swept swept;
    if (stretches_per_row_) join_stretches(tile, swept);
    else sweep(tile, swept);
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

  // The rows share their reductions across lanes.
  MF_INLINE void sweep(HardTile<T>& tile, Swept& swept) const {
    int64_t classes = support_.classes;
    Vec largest[kLanes], blocks[kLanes], all[kLanes], emitted[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      Peak peak = lane < tile.size ? find_peak(tile.logits[lane], classes) : Peak{};
      largest[lane] = peak.largest, blocks[lane] = peak.block;
    }
    swept.shift = across_each<Max>(largest);
    if (out_.votes) find_tops(tile, largest, blocks, swept);

    int64_t next_tile = tile_rows_ * model_.logits.stride * sizeof(T);
    for (int lane = tile.size; lane < kLanes; ++lane) all[lane] = emitted[lane] = 1.f;
    for (int lane = 0; lane < tile.size; ++lane) {
      const T* logits = tile.logits[lane];
      Ahead ahead{reinterpret_cast<const void*>(uintptr_t(logits) + next_tile),
                  out_.grad_logits ? row_of<T>(out_.grad_logits, tile.row[lane]) : nullptr};
      Vec shift = swept.shift.v[lane];
      const float* spanning = tile.spans(lane) ? tile.column[lane].s : nullptr;
      RowSums sums = exponentiate(logits, classes, shift, spanning, tile.exps[lane], ahead);
      all[lane] = sums.all;
      emitted[lane] = spanning ? sums.emitted : take_column(tile, lane, shift);
    }
    swept.sums = {across_each<Add>(all), across_each<Add>(emitted)};
  }

  MF_INLINE void find_tops(const HardTile<T>& tile, const Vec* largest, Vec* blocks, Swept& swept) const {
    int64_t classes = support_.classes;
    Vec block = 0.f, places[kLanes];
    if (classes > kBlock) {
      for (int lane = 0; lane < tile.size; ++lane)
        blocks[lane] = Peak{largest[lane], blocks[lane]}.first_block(swept.shift.v[lane]);
      block = across_each<Min>(blocks);
    }
    for (int lane = tile.size; lane < kLanes; ++lane) places[lane] = 0.f;
    for (int lane = 0; lane < tile.size; ++lane) {
      swept.top[lane] = int32_t(block_start(int64_t(block.v[lane]), classes));
      places[lane] = first_place(tile.logits[lane] + swept.top[lane], classes, swept.shift.v[lane]);
    }
    Ints place = __builtin_convertvector(across_each<Min>(places).v, Ints);
    for (int lane = 0; lane < tile.size; ++lane) swept.top[lane] += place[lane];
  }

  // Each lane's sum of s e over a long column. A short one is left to the tile's `short_columns`.
  static MF_INLINE Vec take_column(HardTile<T>& tile, int lane, Vec shift) {
    if (!tile.is_short(lane)) return long_column_sum(tile.logits[lane], tile.column[lane], shift);
    tile.short_columns.gather(lane, tile.logits[lane], tile.column[lane]);
    return 0.f;
  }

  void sweep_stretches(Team team, int parts) {
    stretches_per_row_ = parts;
    stretches_ = Scratch<RowSoftmax>(model_.rows * parts);
    team.run(parts, [&](int part) {
      Range mine = share(support_.classes, part, parts);
      for (int64_t row = 0; row < model_.rows; ++row) {
        const T* logits = row_of<T>(model_.logits, row) + mine.begin;
        RowSoftmax& stretch = stretches_[row * parts + part];
        stretch = softmax_of_row(logits, mine.size(), nullptr, {logits, logits});
        stretch.top += mine.begin;
      }
    });
  }

  void join_stretches(HardTile<T>& tile, Swept& swept) const {
    swept = {0.f, {1.f, 1.f}, {}};
    for (int lane = 0; lane < tile.size; ++lane) {
      LogSum<Vec> row;
      for (int i = 0; i < stretches_per_row_; ++i) {
        const RowSoftmax& stretch = stretches_[tile.row[lane] * stretches_per_row_ + i];
        if (any(row.shift < stretch.shift)) swept.top[lane] = int32_t(stretch.top);
        row = merge(row, {stretch.shift, stretch.sum});
      }
      swept.shift.v[lane] = row.shift.v[0];
      swept.sums.all.v[lane] = row.sum.v[0];
      swept.sums.emitted.v[lane] = sum_of(take_column(tile, lane, row.shift));
    }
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
