// A theta per sample for a dense tile, turned to one row per lane.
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

}  // namespace mf::MF_ISA
