// The backward pass for hard targets, from the state that the forward pass saved for each row. It runs where
// the forward pass could not write the gradient: after a wrong guess, with a grad_output for each row, or
// when theta or the leak take a gradient.
#pragma once

#include <optional>

#include "hard_tile.h"

namespace mf::MF_ISA {

template <class T>
class HardBackward {
  const Elbo& elbo_;
  const Model& model_;
  const Layout& support_;
  const Saved& saved_;
  GradOutput grad_output_;
  const Gradients& out_;

  // What a thread needs for the gradient in a theta per sample.
  struct Draws {
    Chunk chunk;
    Scratch<float> tallies;  // [kLanes, widest_column]
  };

 public:
  HardBackward(const Elbo& elbo, const Saved& saved, GradOutput grad_output, const Gradients& out)
      : elbo_(elbo),
        model_(elbo.model),
        support_(model_.transition.support),
        saved_(saved),
        grad_output_(grad_output),
        out_(out) {}

  // Each thread takes whole rows and keeps a tally of its own. Where rows are too few for that, or
  // tallies would rival the logits in size, the softmax goes first; then each thread takes some labels.
  std::vector<Sums> run(Team team, Tallies& tallies) const {
    int parts = hard_parts(team, model_);
    bool per_sample = model_.transition.per_sample;
    bool tallied = out_.theta && !per_sample;
    bool large_tallies = tallied && parts > 1 && 8 * parts * support_.nnz > model_.rows * support_.classes;
    bool by_label = !per_sample && (large_tallies || splits_rows(team, model_));
    if (tallied) tallies.resize(by_label ? 1 : parts);
    if (by_label && out_.logits) team.run(parts, [&](int part) { softmax_stretch(part, parts); });
    float* one_tally = by_label && tallied ? tallies.start(0) : nullptr;

    std::vector<Sums> sums(parts);
    team.run(parts, [&](int part) {
      float* tally = tallied && !by_label ? tallies.start(part) : one_tally;
      std::optional<Draws> draws;
      if (per_sample && out_.theta)
        draws.emplace(Draws{Chunk(model_.transition), Scratch<float>(kLanes * support_.widest_column)});
      HardTile<T> tile(elbo_, saved_);
      auto flush = [&] {
        work(tile, !by_label, tally, draws ? &*draws : nullptr, sums[part]);
        if (tallied && !by_label) tallies.added(part, tile.size);
        tile.clear();
      };
      Range rows = by_label ? Range{0, model_.rows} : share(model_.rows, part, parts);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        int32_t label = label_of(elbo_.target, row, support_.classes);
        if (by_label && (label == kSkipped || owner(label, parts) != part)) continue;
        if (label == kSkipped) {
          clear(out_.logits, row, support_.classes);
          if (draws) clear(out_.theta, row, support_.nnz);
          continue;
        }
        tile.add(row, label);
        if (tile.size == kLanes) flush();
      }
      if (tile.size) flush();
    });
    return sums;
  }

 private:
  // Scatters labels over the threads, whatever their pattern.
  static int owner(int32_t label, int parts) { return int((uint64_t(label * 0x9e3779b1u) * parts) >> 32); }

  void softmax_stretch(int part, int parts) const {
    int64_t classes = support_.classes;
    Range mine = share(model_.rows * classes, part, parts);
    for (int64_t row = mine.begin / classes; row * classes < mine.end; ++row) {
      int64_t begin = std::max<int64_t>(mine.begin - row * classes, 0);
      int64_t size = std::min(mine.end - row * classes, classes) - begin;
      T* out = row_of<T>(out_.logits, row) + begin;
      int32_t label = label_of(elbo_.target, row, classes);
      if (label == kSkipped) {
        std::fill_n(out, size, T{});
        continue;
      }
      const RowState<float>& state = saved_.rows[row];
      Vec scale = with_plain_nan((mass_of(elbo_.target, label) * grad_output_[row]) * state.softmax_scale);
      write_scaled(row_of<T>(model_.logits, row) + begin, nullptr, out, size, state.shift,
                   [&](int64_t, auto) MF_LAMBDA { return scale; });
    }
  }

  void work(HardTile<T>& tile, bool with_softmax, float* tally, Draws* draws, Sums& sums) const {
    if (draws) draws->tallies.clear();
    for (int lane = 0; lane < tile.size; ++lane) {
      const Column& column = tile.column[lane];
      set_lane(tile.state, lane, saved_.rows[tile.row[lane]]);
      if (tile.is_short(lane)) tile.short_columns.gather(lane, tile.logits[lane], column);
      if (draws) tile.tally[lane] = draws->tallies + lane * support_.widest_column;
      else if (tally) tile.tally[lane] = tally + (column.source - support_.source);
    }
    tile.short_columns.exponentiate(tile.state.shift);
    Vec scale = tile.write_gradient(grad_output_, out_.logits, with_softmax);
    for (int lane = 0; draws && lane < tile.size; ++lane)
      draw(tile.row[lane], tile.label[lane], scale.v[lane], tile.tally[lane], draws->chunk);
    sums.grad_leak += padded(-scale * tile.state.grad_leak, tile.size, 0.f);
    sums.grad_structure += scale;
  }

  // The gradient in a row's own theta, from that in ln s over its label's column.
  void draw(int64_t row, int32_t label, float scale, const float* tally, Chunk& chunk) const {
    chunk.each<false>(row, {0, support_.nnz}, [&] {
      chunk.flat([&](int64_t i) MF_LAMBDA { store(chunk.work + i, 0.f); });
      each_cell_in_chunk(support_, label, chunk,
                         [&](int64_t i, int64_t cell) { chunk.work[cell] = tally[i]; });
      chunk.add_structure_gradient(elbo_.structure, scale * elbo_.structure.weight);
      chunk.write_gradient(out_.theta, row);
    });
  }
};

}  // namespace mf::MF_ISA
