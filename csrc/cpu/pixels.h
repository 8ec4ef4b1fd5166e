// The loss, votes and gradient for contiguous [B, C, ...] logits, in one pass and with no transpose. Those of
// neighbouring pixels lie side by side, so each lane takes a pixel. A backward pass runs the same kernel.
//
// The classes of a pixel lie a whole plane apart, often a power of two, and would evict each other from the
// cache. So a strip of pixels is copied in a plane at a time, worked on in place, and copied out.
#pragma once

#include "column.h"
#include "lanes.h"

namespace mf::MF_ISA {

template <class T>
class PixelStrip {
  const Elbo& elbo_;
  const Saved& saved_;
  const Outputs& out_;
  Leak leak_;
  int64_t classes_, pixels_, width_, pitch_;
  Scratch<Vec> strip_;    // [width / kLanes, pitch]: logits, then exponentials, then gradients
  Scratch<Vec> columns_;  // [classes]: s[y, label], for the label of each lane

 public:
  static int64_t width_for(const Model& model) {
    constexpr int64_t kStripLogits = 32768, kWidest = 512, kLine = 32;
    int64_t width = std::min({kStripLogits / model.transition.support.classes, kWidest, model.pixels});
    return (std::max<int64_t>(width, 1) + kLine - 1) & -kLine;
  }

  PixelStrip(const Elbo& elbo, const Saved& saved, const Outputs& out)
      : elbo_(elbo),
        saved_(saved),
        out_(out),
        leak_(leak_of(elbo.model)),
        classes_(elbo.model.transition.support.classes),
        pixels_(elbo.model.pixels),
        width_(width_for(elbo.model)),
        pitch_(classes_ | 1),
        strip_(width_ / kLanes * pitch_),
        columns_(classes_ + kLanes) {}

  void run(int64_t image, int64_t first, Sums& sums) {
    int64_t size = std::min(width_, pixels_ - first), origin = image * classes_ * pixels_ + first;
    const T* logits = static_cast<const T*>(elbo_.model.logits.data) + origin;
    T* grad_logits = out_.grad_logits ? static_cast<T*>(out_.grad_logits.data) + origin : nullptr;
    each_element(size, [&](Vec& x, int64_t at, auto n) MF_LAMBDA { x = load(logits + at, n); });
    // From the end of an image, the next strip opens the next image.
    int64_t next = (first + size < pixels_ ? width_ : classes_ * pixels_ - first) * sizeof(T);
    for (int64_t i = 0; i < size; i += kLanes) {
      TileTargets targets(elbo_.target, classes_, image * pixels_ + first + i,
                          int(std::min<int64_t>(kLanes, size - i)));
      work(strip_ + i / kLanes * pitch_, targets, logits + i, next, grad_logits ? grad_logits + i : logits,
           sums);
    }
    if (grad_logits)
      each_element(size, [&](Vec& x, int64_t at, auto n) MF_LAMBDA { store(grad_logits + at, x, n); });
  }

 private:
  // Calls body(a vector of the strip, its offset from the strip's first logit, lanes), a plane at a time.
  template <class Body>
  MF_INLINE void each_element(int64_t size, Body body) const {
    int64_t pitch = pitch_, pixels = pixels_;
    for (int64_t y = 0; y < classes_; ++y) {
      Vec* x = strip_ + y;
      each_vector(size, [&](int64_t i, auto n)
                            MF_LAMBDA { body(x[uint64_t(i) / kLanes * pitch], y * pixels + i, n); });
    }
  }

  MF_INLINE Column column_of_lane(const TileTargets& targets, int lane) const {
    return column_of(elbo_.model.transition, saved_, 0, targets.labels[lane]);
  }

  // Columns that span the row are transposed together, and the others are scattered among zeros.
  MF_INLINE void load_columns(const TileTargets& targets) {
    const float* spanning[kLanes] = {};
    uint32_t sparse = 0;
    bool any_spans = false;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!targets.rows.live(lane)) continue;
      Column column = column_of_lane(targets, lane);
      if (column.size == classes_) spanning[lane] = column.s, any_spans = true;
      else sparse |= 1u << lane;
    }
    Vec* columns = columns_;
    if (!any_spans) std::fill_n(columns, classes_, Vec(0.f));
    else
      each_overlapping_vector(classes_, [&](int64_t y, auto n) MF_LAMBDA {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane)
          square[lane] = spanning[lane] ? load(spanning[lane] + y, n) : 0.f;
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) columns[y + i] = square[i];
      });
    for (; sparse; sparse &= sparse - 1) {
      int lane = __builtin_ctz(sparse);
      Column column = column_of_lane(targets, lane);
      for (int64_t i = 0; i < column.size; ++i) set_lane(columns[column.source[i]], lane, column.s[i]);
    }
  }

  // One vector of pixels. `next` is how many bytes lie between `logits` and the same pixels of the next
  // strip.
  void work(Vec* x, const TileTargets& targets, const T* logits, int64_t next, const void* writes,
            Sums& sums) {
    const Rows& rows = targets.rows;
    int64_t classes = classes_, plane = pixels_ * sizeof(T);
    const Vec* columns = columns_;
    load_columns(targets);
    LaneSoftmax softmax = exponentiate_lanes(x, classes, [=](int64_t y) MF_LAMBDA {
      prefetch(logits, y * plane + next), prefetch(writes, y * plane);
    });
    RowSums row_sums{softmax.sum,
                     sum_over(0, classes, [=](int64_t y) MF_LAMBDA { return x[y] * columns[y]; })};
    auto [state, l] = in_linear_space(softmax.shift, row_sums, leak_);
    auto log_column = [&](int lane) {
      return LogColumn<T>{logits + lane, pixels_, column_of_lane(targets, lane), softmax.shift.v[lane]};
    };
    uint32_t in_log_space = needs_log_space(row_sums, leak_) & rows.live_lanes();
    for (uint32_t lanes = in_log_space; lanes; lanes &= lanes - 1)
      log_column(__builtin_ctz(lanes))
          .redo(__builtin_ctz(lanes), softmax.sum.v[__builtin_ctz(lanes)], leak_, state, l);

    Vec loss = row_loss(elbo_, weighted(targets.mass, l.log), targets.mass, Vec(0.f));
    out_.add_losses(elbo_, rows.first, rows.size, loss, sums);
    out_.each_voter(elbo_, rows.first, rows.size, [&, &l = l](int lane, Vote& vote) {
      vote = vote_of(targets.labels[lane], softmax.top[lane], rows.live(lane), softmax.sum.v[lane],
                     lane_of(l, lane));
    });
    if (!out_.grad_logits) return;

    Vec scale = targets.mass * targets.grad_outputs(out_.grad_output);
    Vec softmax_scale = state.softmax_scale = scale * state.softmax_scale;
    Vec share_scale = state.share_scale = scale * state.share_scale;
    Flags ignored = (Vec(__builtin_convertvector(targets.labels, Floats)) < 0.f);
    for (int64_t y = 0; y < classes; ++y)
      x[y] = select(ignored, 0.f, x[y] * (softmax_scale - share_scale * columns[y]));
    for (; in_log_space; in_log_space &= in_log_space - 1) {
      int lane = __builtin_ctz(in_log_space);
      LogColumn<T> own = log_column(lane);
      own.differentiate(lane_of(state, lane), [&](int64_t i, float in_logit, float) {
        set_lane(x[own.column.source[i]], lane, in_logit);
      });
    }
  }
};

inline std::vector<Sums> sweep_pixels(Team team, const Elbo& elbo, const Saved& saved, const Outputs& out) {
  constexpr int64_t kPixelWork = 16;
  const Model& model = elbo.model;
  std::vector<Sums> sums;
  with_type(model.logits.dtype, [&](auto t) {
    using Strip = PixelStrip<decltype(t)>;
    int64_t width = Strip::width_for(model), per_image = (model.pixels + width - 1) / width;
    int64_t strips = model.rows / model.pixels * per_image;
    int parts = team.parts(model.rows * (model.transition.support.classes + kPixelWork), strips);
    sums.resize(parts);
    team.run(parts, [&](int part) {
      Strip strip(elbo, saved, out);
      for (auto [i, end] = share(strips, part, parts); i < end; ++i)
        strip.run(i / per_image, i % per_image * width, sums[part]);
    });
  });
  return sums;
}

}  // namespace mf::MF_ISA
