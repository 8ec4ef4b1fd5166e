// A pass over the rows of the support, in one draw of theta or in many.
//
// Rows are mostly short, so each has only a few lanes, and neighbouring groups take neighbouring rows: a
// warp then reads one run of cells. A lane holds its first few in registers, and asks for them all at once.
#pragma once

#include "rows.h"

namespace mf::gpu {

constexpr int kHeld = 4;  // `cells` of the Grain in masking_fast/backends/cuda.py

// One of a lane's cells. `slot` is known when compiling, and is kHeld for all past the first few.
struct Cell {
  int index, slot;
};

// A function of a lane's cells, worked out once for the first few and at each call for the rest.
template <class V, class Function>
struct Held {
  Function function;
  V at[kHeld];

  MF_DEVICE V operator()(Cell cell) const {
    return cell.slot < kHeld ? at[cell.slot % kHeld] : function(cell);
  }
};

// A true class and its cells, as one lane sees them. There are none for a group that has no row.
struct SupportRow {
  int index;
  Range cells;
  Group group;

  MF_DEVICE bool leads() const { return group.lane == 0 && cells.size() > 0; }

  MF_DEVICE int cell_in(int slot) const { return cells.begin + group.lane + slot * group.lanes; }

  template <class Body>
  MF_DEVICE void each_held_cell(Body body) const {
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot)
      if (cell_in(slot) < cells.end) body(Cell{cell_in(slot), slot});
  }

  template <class Body>
  MF_DEVICE void each_cell(Body body) const {
    each_held_cell(body);
#pragma unroll 1
    for (int cell = cell_in(kHeld); cell < cells.end; cell += group.lanes) body(Cell{cell, kHeld});
  }

  template <class Function>
  MF_DEVICE auto hold(Function function) const {
    Held<decltype(function(Cell{})), Function> held{function, {}};
    each_held_cell([&](Cell cell) { held.at[cell.slot] = function(cell); });
    return held;
  }

  template <class Term>
  MF_DEVICE float sum(Term term) const {
    float own = 0.f;
    each_cell([&](Cell cell) { own += term(cell); });
    return group.sum(own);
  }
};

struct Sweeper {
  const Layout& support;
  const Sweep& sweep;
  Group on_draw;  // all the threads on this draw
  Row draw;

  MF_DEVICE Sweeper(const Layout& support, const Sweep& sweep, int64_t draws)
      : support(support), sweep(sweep), on_draw(sweep.lanes * sweep.height) {
    draw = row_at(int64_t(blockIdx.x) * sweep.stack + on_draw.index, draws);
  }

  template <class Body>
  MF_DEVICE void each_row(Body body) const {
    Group group(sweep.lanes);
    int classes = int(support.classes), step = sweep.parts * sweep.height;
#pragma unroll 1
    for (int first = blockIdx.y * sweep.height; first < classes; first += step) {
      int y = first + (group.index & (sweep.height - 1));
      body(SupportRow{y, draw.present && y < classes ? range_of(support.row_start, y) : Range{}, group});
    }
  }
};

template <class Work>
void launch_sweep(void (*kernel)(Work), Queue queue, const Work& work, Start start = kInTurn) {
  const Sweep& sweep = work.sweep;
  launch(kernel, queue, sweep.blocks, sweep.parts, sweep.lanes * sweep.height * sweep.stack, work, start);
}

}  // namespace mf::gpu
