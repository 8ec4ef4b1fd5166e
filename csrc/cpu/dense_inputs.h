// What a dense tile reads beside its logits, turned to one row per lane: targets, and a theta per sample.
#pragma once

#include "dense_tile.h"

namespace mf::MF_ISA {

// A thread's theta per sample, for one tile.
class TileDraws {
  const Layout& support_;
  Chunk chunk_;
  Scratch<Vec> log_s_, tallies_;

 public:
  TileDraws(const Transition& transition, bool tallied)
      : support_(transition.support),
        chunk_(transition),
        log_s_(support_.nnz),
        tallies_(tallied ? support_.nnz : 0) {
    log_s_.clear();
  }

  SampleCells cells() const { return {log_s_, tallies_}; }

  // Normalises the rows' draws, and returns their K.
  Vec load_rows(Rows rows, const StructureTerm& term) {
    Vec structure = 0.f;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!rows.live(lane)) continue;
      double sum = 0;
      chunk_.each<true>(rows.first + lane, {0, support_.nnz}, [&] {
        const int32_t* place = support_.place + chunk_.cells.begin;
        for (int64_t i = 0; i < chunk_.cells.size(); ++i) log_s_[place[i]].v[lane] = chunk_.log_s[i];
        sum += chunk_.structure(term);
      });
      structure.v[lane] = float(sum);
    }
    return structure;
  }

  void write_gradient(const Matrix& gradient, Rows rows, const StructureTerm& term, Vec scale) {
    for (int lane = 0; lane < rows.size; ++lane) {
      int64_t row = rows.first + lane;
      if (!rows.live(lane)) {
        clear(gradient, row, support_.nnz);
        continue;
      }
      chunk_.each<false>(row, {0, support_.nnz}, [&] {
        const int32_t* place = support_.place + chunk_.cells.begin;
        for (int64_t i = 0; i < chunk_.cells.size(); ++i) chunk_.work[i] = tallies_[place[i]].v[lane];
        chunk_.add_structure_gradient(term, scale.v[lane] * term.weight);
        chunk_.write_gradient(gradient, row);
      });
    }
  }
};

// The targets of a tile. With neither labels nor soft targets, it only says that every row is live.
class TileTargets {
  const Target& target_;
  int64_t classes_;
  int32_t labels_[kLanes];

 public:
  Rows rows;
  Vec mass = 0.f;

  TileTargets(const Target& target, int64_t classes, int64_t first, int size)
      : target_(target), classes_(classes), rows{first, size} {
    for (int lane = 0; lane < size; ++lane) {
      labels_[lane] = target.labels ? label_of(target, first + lane, classes) : 0;
      rows.skipped |= uint32_t(labels_[lane] == kSkipped) << lane;
      mass.v[lane] = mass_of(target, labels_[lane]);
    }
  }

  // x in the lanes of live rows, and 0 in the others.
  template <class Value>
  Vec per_row(Value x) const {
    Vec lanes = 0.f;
    for (int lane = 0; lane < rows.size; ++lane)
      if (rows.live(lane)) lanes.v[lane] = x(rows.first + lane);
    return lanes;
  }

  // The targets as given, before smoothing.
  void read(int64_t begin, int width, Vec* square) const {
    if (target_.soft) return read_square(target_.soft, rows, begin, width, square);
    std::fill_n(square, kLanes, Vec(0.f));
    for (int lane = 0; lane < rows.size; ++lane)
      if (uint64_t(labels_[lane] - begin) < uint64_t(width)) square[labels_[lane] - begin].v[lane] = 1.f;
  }

  // One over each row's sum, so that an unnormalised target still counts as one sample.
  Vec inverse_sum() const {
    if (!target_.soft) return 1.f;
    Total total;
    each_square(classes_, [&](int64_t begin, int width) {
      Vec square[kLanes];
      read(begin, width, square);
      for (int i = 0; i < width; ++i) total += max(0.f, square[i]);
    });
    Vec sum = total.lanes();
    return select(sum < kInfinity, inverse_or_zero(sum), 0.f);
  }
};

}  // namespace mf::MF_ISA
