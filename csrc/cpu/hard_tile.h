// A tile of rows with hard targets, and its gradient, which both passes write through the same function.
//
// A tile has one row per lane, so that what is done once per row is vector work too.
#pragma once

#include "column.h"

namespace mf::MF_ISA {

// Threads for a pass over the logits.
inline int hard_parts(Team team, const Model& model) {
  constexpr int64_t kRowWork = 48;
  const Layout& support = model.transition.support;
  int64_t draw = model.transition.per_sample ? support.nnz * kCellWork : 0;
  return team.parts(model.rows * (support.classes + kRowWork + draw));
}

// A few very long rows are cut up, since whole rows would leave threads idle.
inline bool splits_rows(Team team, const Model& model) {
  int parts = hard_parts(team, model);
  return parts > 1 && model.rows < 4 * parts && model.rows % parts != 0;
}

// Calls body(place in the column, cell in the chunk) for the cells of a label's column that a chunk holds.
template <class Body>
MF_INLINE void each_cell_in_chunk(const Layout& support, int32_t label, const Chunk& chunk, Body body) {
  const int32_t *first = support.cell + support.column_start[label],
                *last = support.cell + support.column_start[label + 1];
  const int32_t* cell = chunk.cells.begin ? std::lower_bound(first, last, chunk.cells.begin) : first;
  for (; cell < last && *cell < chunk.cells.end; ++cell) body(cell - first, *cell - chunk.cells.begin);
}

// Up to kLanes rows that are not ignored. They need not be neighbours.
template <class T>
struct HardTile {
  const Elbo& elbo;
  const Saved& saved;
  int64_t classes;
  int size = 0;
  int64_t row[kLanes];
  int32_t label[kLanes];
  const T* logits[kLanes];
  Column column[kLanes];
  float* exps[kLanes] = {};   // each row's exponentials, where the forward pass keeps them
  float* tally[kLanes] = {};  // where to add the gradient in each column's ln s, if it is wanted
  alignas(64) float mass[kLanes];
  ShortColumns<T> short_columns;
  RowState<Vec> state{};

  HardTile(const Elbo& elbo, const Saved& saved)
      : elbo(elbo), saved(saved), classes(elbo.model.transition.support.classes) {
    clear();
  }

  MF_INLINE void clear() {
    size = 0;
    store(mass, 0.f);
    short_columns.clear();
  }

  MF_INLINE void add(int64_t next, int32_t its_label) {
    row[size] = next;
    label[size] = its_label;
    logits[size] = row_of<T>(elbo.model.logits, next);
    column[size] = column_of(elbo.model.transition, saved, next, its_label);
    mass[size++] = mass_of(elbo.target, its_label);
  }

  MF_INLINE bool spans(int lane) const { return column[lane].size == classes; }
  MF_INLINE bool is_short(int lane) const { return column[lane].size <= kShortColumn && !spans(lane); }
  MF_INLINE LogColumn log_column(int lane) const {
    return {elbo.model.logits, row[lane] * elbo.model.logits.stride, 1, column[lane], state.shift.v[lane]};
  }

  // Each row gets a multiple of its softmax, unless that is there already. Then its label's sources are
  // written again with their share of the posterior taken off, so that each is rounded once.
  //
  // It needs `state`, and the short columns exponentiated. Returns the gradient in each row's -ln P.
  __attribute__((noinline)) Vec write_gradient(const GradOutput& grad_output, const Matrix& grad_logits,
                                               bool with_softmax) {
    alignas(64) float given[kLanes];
    if (grad_output.stride)
      for (int lane = 0; lane < kLanes; ++lane) given[lane] = lane < size ? grad_output[row[lane]] : 0.f;
    Vec scale = padded(load(mass) * (grad_output.stride ? load(given) : grad_output[0]), size, 0.f);
    RowState<Vec> scaled = state;
    scaled.softmax_scale = with_plain_nan(scale * state.softmax_scale);
    scaled.share_scale = with_plain_nan(scale * state.share_scale);
    short_columns.differentiate(scaled);

    for (int lane = 0; lane < size; ++lane) {
      T* out = grad_logits ? row_of<T>(grad_logits, row[lane]) : nullptr;
      RowState<float> own = lane_of(scaled, lane);
      Vec softmax_scale = own.softmax_scale, share_scale = own.share_scale;
      auto write = [&](auto factor)
                       MF_LAMBDA { write_scaled(logits[lane], exps[lane], out, classes, own.shift, factor); };
      if (out && with_softmax && !spans(lane)) write([&](int64_t, auto) MF_LAMBDA { return softmax_scale; });

      if (own.column_shift != 0) {
        log_column(lane).differentiate(own, [&](int64_t i, float in_logit, float in_log_s) {
          if (out) store(out + column[lane].source[i], in_logit, 1);
          if (tally[lane]) tally[lane][i] += in_log_s;
        });
      } else if (is_short(lane)) {
        short_columns.scatter(lane, column[lane], out, tally[lane]);
      } else if (spans(lane) && out && !tally[lane]) {
        write([&, s = column[lane].s](int64_t i, auto n)
                  MF_LAMBDA { return softmax_scale - share_scale * load(s + i, n); });
      } else {
        long_column_gradient(logits[lane], column[lane], own, out, tally[lane]);
      }
    }
    return scale;
  }
};

}  // namespace mf::MF_ISA
