// The loss, votes and gradient of a normalised job with hard targets, with one sample in each lane. That
// suits pixels, which lie so already, and very short rows, which are transposed. A backward pass runs it all
// again.
#pragma once

#include "column.h"
#include "lanes.h"

namespace mf::MF_ISA {

class HardLanes {
  const Elbo& elbo_;
  const Saved& saved_;
  const Outputs& out_;
  Leak leak_;
  int64_t classes_;
  bool full_;
  Scratch<Vec> columns_;  // [classes]: s[y, label], for the label of each lane
  Scratch<float> zeros_;  // [classes]

  MF_INLINE Column column_of_lane(const TileTargets& targets, int lane) const {
    return column_of(elbo_.model.transition, saved_, 0, targets.labels[lane]);
  }

  // Columns that span the row are transposed together, and the others are scattered among zeros.
  MF_INLINE void load_columns(const TileTargets& targets) const {
    const float* spanning[kLanes];
    uint32_t sparse = full_ ? 0 : targets.rows.live_lanes(), live = sparse;
    unrolled<kLanes>([&](int lane) MF_LAMBDA {
      spanning[lane] = full_ ? saved_.s + std::max(targets.labels[lane], 0) * classes_ : zeros_;
    });
    if (elbo_.model.transition.support.widest_column == classes_)
      for (uint32_t lanes = live; lanes; lanes &= lanes - 1) {
        int lane = __builtin_ctz(lanes);
        Column column = column_of_lane(targets, lane);
        spanning[lane] = column.size == classes_ ? column.s : zeros_;
        sparse ^= uint32_t(column.size == classes_) << lane;
      }

    Vec* columns = columns_;
    if (sparse == live && !full_) std::fill_n(columns, classes_, Vec(0.f));
    else
      each_overlapping_vector(classes_, [&](int64_t y, auto n) MF_LAMBDA {
        Vec square[kLanes];
        unrolled<kLanes>([&](int lane) MF_LAMBDA { square[lane] = load(spanning[lane] + y, n); });
        transpose(square);
        unrolled<kLanes>([&](int i) MF_LAMBDA { columns[y + i] = square[i]; });
      });
    for (; sparse; sparse &= sparse - 1) {
      int lane = __builtin_ctz(sparse);
      Column column = column_of_lane(targets, lane);
      for (int64_t i = 0; i < column.size; ++i) set_lane(columns[column.source[i]], lane, column.s[i]);
    }
  }

 public:
  // Where a tile's logits lie in memory, for the rare row that needs log space.
  struct Place {
    int64_t offset, lane_step, class_step;
  };

  HardLanes(const Elbo& elbo, const Saved& saved, const Outputs& out)
      : elbo_(elbo),
        saved_(saved),
        out_(out),
        leak_(leak_of(elbo.model)),
        classes_(elbo.model.transition.support.classes),
        full_(elbo.model.transition.support.nnz == classes_ * classes_),
        columns_(classes_ + kLanes),
        zeros_(full_ ? 0 : classes_) {
    zeros_.clear();
  }

  // `x` holds a vector of logits for each class, and gets their gradients. It calls ahead(class), to
  // prefetch.
  template <class Ahead>
  MF_INLINE void run(Vec* x, const TileTargets& targets, Place place, Ahead ahead, Sums& sums) const {
    const Rows& rows = targets.rows;
    int64_t classes = classes_;
    const Vec* columns = columns_;
    load_columns(targets);
    Vec emitted = 0.f;
    LaneSoftmax softmax = exponentiate_lanes(
        x, classes, [&](int64_t y, Vec e) MF_LAMBDA { ahead(y), emitted += e * columns[y]; });
    RowSums row_sums{softmax.sum, emitted};
    auto [state, l] = in_linear_space(softmax.shift, row_sums, leak_);
    auto log_column = [&](int lane) {
      return LogColumn{elbo_.model.logits, place.offset + lane * place.lane_step, place.class_step,
                       column_of_lane(targets, lane), softmax.shift.v[lane]};
    };
    uint32_t in_log_space = needs_log_space(row_sums, leak_) & rows.live_lanes();
    for (uint32_t lanes = in_log_space; lanes; lanes &= lanes - 1) {
      int lane = __builtin_ctz(lanes);
      log_column(lane).redo(lane, softmax.sum.v[lane], leak_, state, l);
    }

    if (out_.grad_logits) {
      Vec scale = targets.mass * targets.grad_outputs(out_.grad_output);
      Vec softmax_scale = state.softmax_scale = scale * state.softmax_scale;
      Vec share_scale = state.share_scale = scale * state.share_scale;
      Flags counted = targets.counted();
      for (int64_t y = 0; y < classes; ++y)
        x[y] = select(counted, x[y] * (softmax_scale - share_scale * columns[y]), 0.f);
      for (; in_log_space; in_log_space &= in_log_space - 1) {
        int lane = __builtin_ctz(in_log_space);
        LogColumn own = log_column(lane);
        own.differentiate(lane_of(state, lane), [&](int64_t i, float in_logit, float) {
          set_lane(x[own.column.source[i]], lane, in_logit);
        });
      }
    }
    Vec loss = row_loss(elbo_, weighted(targets.mass, l.log), targets.mass, Vec(0.f));
    out_.add_losses(elbo_, rows.first, rows.size, loss, sums);
    out_.each_voter(elbo_, rows.first, rows.size, [&, &l = l](int lane, Vote& vote) MF_LAMBDA {
      vote = vote_of(targets.labels[lane], softmax.top[lane], rows.live(lane), softmax.sum.v[lane],
                     lane_of(l, lane));
    });
  }
};

constexpr int64_t kLaneWork = 24;  // what a sample costs beside its logits, in logits

inline std::vector<Sums> sweep_short_rows(Team team, const Elbo& elbo, const Saved& saved,
                                          const Outputs& out) {
  const Matrix& logits = elbo.model.logits;
  int64_t classes = elbo.model.transition.support.classes;
  int parts = team.parts(elbo.model.rows * (classes + kLaneWork));
  std::vector<Sums> sums(parts);
  team.run(parts, [&](int part) {
    HardLanes kernel(elbo, saved, out);
    each_tile(share(elbo.model.rows, part, parts), [&](int64_t first, int size) {
      Vec x[kShortRow + kLanes];
      Rows rows{first, size};
      read_rows(logits, rows, classes, x);
      kernel.run(
          x, TileTargets(elbo.target, classes, first, size), {first * logits.stride, logits.stride, 1},
          [](int64_t) {}, sums[part]);
      if (out.grad_logits)
        each_overlapping_vector(
            classes, [&](int64_t y, auto n) { write_square(out.grad_logits, rows, y, lanes_in(n), x + y); });
    });
  });
  return sums;
}

}  // namespace mf::MF_ISA
