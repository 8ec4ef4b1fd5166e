// The gradients for hard targets: a multiple of the softmax over each row, then its label's sources
// written again with their share of the posterior taken off, so that each is rounded once.
#pragma once

#include "hard_forward.h"

namespace mf::MF_ISA {

template <class T, Tally kTally>
class HardBackward {
  const Elbo& elbo_;
  const Model& model_;
  const Layout& support_;
  Saved saved_;
  Columns columns_;
  GradOutput grad_output_;
  const Gradients& out_;

  // Rows that are worked together; they need not be neighbours.
  struct Tile {
    int size = 0;
    int64_t row[kLanes];
    int32_t label[kLanes];
  };

  // What a thread needs for a theta per sample.
  struct Draws {
    Chunk chunk;
    Scratch<float> tallies;  // [kLanes, widest_column]
  };

 public:
  HardBackward(const Elbo& elbo, Saved saved, GradOutput grad_output, const Gradients& out)
      : elbo_(elbo),
        model_(elbo.model),
        support_(model_.transition.support),
        saved_(saved),
        columns_(model_, saved),
        grad_output_(grad_output),
        out_(out) {}

  // Each thread takes whole rows and keeps a tally of its own. Where rows are too few for that, or
  // tallies would rival the logits in size, the softmax goes first; then each thread takes some labels.
  std::vector<Sums> run(Team team, Tallies& tallies) const {
    int parts = hard_parts(team, model_);
    bool per_sample = model_.transition.per_sample;
    bool tallied = kTally != Tally::kNothing && !per_sample;
    bool large_tallies = tallied && parts > 1 && 8 * parts * support_.nnz > model_.rows * support_.classes;
    bool by_label = !per_sample && (large_tallies || splits_rows(model_, parts));
    if (tallied) tallies.resize(by_label ? 1 : parts);
    if (by_label && out_.logits) team.run(parts, [&](int part) { softmax_stretch(part, parts); });
    float* one_tally = by_label && tallied ? tallies.start(0) : nullptr;

    std::vector<Sums> sums(parts);
    team.run(parts, [&](int part) {
      float* tally = tallied && !by_label ? tallies.start(part) : one_tally;
      std::optional<Draws> draws;
      if (per_sample && kTally == Tally::kGradient)
        draws.emplace(Draws{Chunk(model_.transition), Scratch<float>(kLanes * support_.widest_column)});
      Tile tile;
      auto flush = [&] {
        work(tile, !by_label, tally, draws ? &*draws : nullptr, sums[part]);
        if (tallied && !by_label) tallies.added(part, tile.size);
        tile.size = 0;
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
        tile.row[tile.size] = row;
        tile.label[tile.size] = label;
        if (++tile.size == kLanes) flush();
      }
      if (tile.size) flush();
    });
    return sums;
  }

 private:
  // Scatters labels over the threads, whatever their pattern.
  static int owner(int32_t label, int parts) { return int((uint64_t(label * 0x9e3779b1u) * parts) >> 32); }

  MF_INLINE float scale_of(int64_t row, int32_t label) const {
    return grad_output_[row] * mass_of(elbo_.target, label);
  }

  void softmax_stretch(int part, int parts) const {
    int64_t classes = support_.classes;
    Range mine = share(model_.rows * classes, part, parts);
    for (int64_t row = mine.begin / classes; row * classes < mine.end; ++row) {
      int64_t begin = std::max<int64_t>(mine.begin - row * classes, 0);
      int64_t size = std::min(mine.end - row * classes, classes) - begin;
      T* gradient = row_of<T>(out_.logits, row) + begin;
      int32_t label = label_of(elbo_.target, row, classes);
      if (label == kSkipped) std::fill_n(gradient, size, T{});
      else
        write_softmax(row_of<T>(model_.logits, row) + begin, gradient, size, saved_[Saved::kShift][row],
                      scale_of(row, label) * saved_[Saved::kSoftmaxScale][row]);
    }
  }

  void work(const Tile& tile, bool with_softmax, float* tally, Draws* draws, Sums& sums) const {
    alignas(64) float scale[kLanes] = {}, fields[Saved::kFields][kLanes] = {};
    Column columns[kLanes];
    ShortColumns<T> short_columns(support_);
    if (draws) draws->tallies.clear();
    auto gradient_of = [&](int64_t row) { return out_.logits ? row_of<T>(out_.logits, row) : nullptr; };
    auto slopes = [](auto field, Vec scale) MF_LAMBDA {
      return Slopes{field(Saved::kShift), scale * field(Saved::kSoftmaxScale), field(Saved::kColumnShift),
                    scale * field(Saved::kShareScale), field(Saved::kVoteScale)};
    };

    for (int lane = 0; lane < tile.size; ++lane) {
      int64_t row = tile.row[lane];
      const T* logits = row_of<T>(model_.logits, row);
      T* gradient = gradient_of(row);
      Column& column = columns[lane] = columns_.of(row, tile.label[lane]);
      if (draws) column.tally = draws->tallies + lane * support_.widest_column;
      else if (tally) column.tally = tally + (column.source - support_.source);
      scale[lane] = scale_of(row, tile.label[lane]);
      for (int field = 0; field < Saved::kFields; ++field)
        fields[field][lane] = saved_[Saved::Field(field)][row];
      Slopes own = slopes([&](int field) { return Vec(fields[field][lane]); }, scale[lane]);

      bool is_short = column.size <= kShortColumn;
      if (is_short) short_columns.gather(lane, logits, column);
      if (gradient && with_softmax && (is_short || column.size < support_.classes))
        write_softmax(logits, gradient, support_.classes, own.shift, own.softmax_scale);
      if (column.s && fields[Saved::kColumnShift][lane] == 0)
        long_column_gradient<kTally, true>(logits, gradient, column, own);
      else if (!is_short) long_column_gradient<kTally, false>(logits, gradient, column, own);
    }

    short_columns.template differentiate<kTally>(
        slopes([&](int field) { return load(fields[field]); }, load(scale)));
    for (int lane = 0; lane < tile.size; ++lane) {
      if (columns[lane].size <= kShortColumn)
        short_columns.template scatter<kTally>(lane, gradient_of(tile.row[lane]), columns[lane]);
      if (draws) draw(tile.row[lane], tile.label[lane], scale[lane], columns[lane].tally, draws->chunk);
    }
    sums.leak += -load(scale) * load(fields[Saved::kLeakSlope]);
    sums.structure += load(scale);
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
