// Contiguous [B, C, ...] logits, with no transpose: those of neighbouring pixels lie side by side, so each
// lane takes a pixel.
//
// The classes of a pixel lie a whole plane apart, often a power of two, and would evict each other from the
// cache. So a strip of pixels is copied in a plane at a time, worked on in place, and copied out.
#pragma once

#include "hard_lanes.h"

namespace mf::MF_ISA {

class PixelStrip {
  const Elbo& elbo_;
  const Outputs& out_;
  HardLanes kernel_;
  int64_t classes_, pixels_, width_, pitch_;
  Scratch<Vec> strip_;  // [width / kLanes, pitch]

  // Calls body(a vector of the strip, its address in `planes`, lanes), a plane at a time.
  template <class Body>
  MF_INLINE void each_element(const Matrix& planes, int64_t origin, int64_t size, Body body) const {
    with_type(planes.dtype, [&, pitch = pitch_](auto t) MF_LAMBDA {
      for (int64_t y = 0; y < classes_; ++y) {
        Vec* x = strip_ + y;
        auto* plane = static_cast<decltype(t)*>(planes.data) + origin + y * pixels_;
        each_vector(
            size, [&](int64_t i, auto n) MF_LAMBDA { body(x[uint64_t(i) / kLanes * pitch], plane + i, n); });
      }
    });
  }

 public:
  static int64_t width_for(const Model& model) {
    constexpr int64_t kStripLogits = 32768, kWidest = 512, kLine = 32;
    int64_t width = std::min({kStripLogits / model.transition.support.classes, kWidest, model.pixels});
    return (std::max<int64_t>(width, 1) + kLine - 1) & -kLine;
  }

  PixelStrip(const Elbo& elbo, const Saved& saved, const Outputs& out)
      : elbo_(elbo),
        out_(out),
        kernel_(elbo, saved, out),
        classes_(elbo.model.transition.support.classes),
        pixels_(elbo.model.pixels),
        width_(width_for(elbo.model)),
        pitch_(classes_ | 1),
        strip_(width_ / kLanes * pitch_) {}

  void run(int64_t image, int64_t first, Sums& sums) {
    const Matrix &logits = elbo_.model.logits, &writes = out_.grad_logits ? out_.grad_logits : logits;
    int64_t size = std::min(width_, pixels_ - first), origin = image * classes_ * pixels_ + first;
    each_element(logits, origin, size, [](Vec& x, auto* from, auto n) MF_LAMBDA { x = load(from, n); });

    // While it computes, it prefetches this strip's gradient and the next strip's logits, a plane at a time.
    int64_t itemsize = logits.dtype == Dtype::kFloat32 ? 4 : 2;
    int64_t next = first + size < pixels_ ? width_ : classes_ * pixels_ - first;
    int64_t at = origin * itemsize, end = at + size * itemsize, planes_left = classes_;
    auto ahead = [&](int64_t y) MF_LAMBDA {
      if ((y * kLanes * itemsize) % 64 || !planes_left) return;
      prefetch(logits.data, at + next * itemsize), prefetch(writes.data, at);
      if ((at += 64) >= end) end += pixels_ * itemsize, at = end - size * itemsize, --planes_left;
    };
    for (int64_t i = 0; i < size; i += kLanes) {
      TileTargets targets(elbo_.target, classes_, image * pixels_ + first + i,
                          int(std::min<int64_t>(kLanes, size - i)));
      kernel_.run(strip_ + i / kLanes * pitch_, targets, {origin + i, 1, pixels_}, ahead, sums);
    }
    if (out_.grad_logits)
      each_element(writes, origin, size, [](Vec& x, auto* to, auto n) MF_LAMBDA { store(to, x, n); });
  }
};

inline std::vector<Sums> sweep_pixels(Team team, const Elbo& elbo, const Saved& saved, const Outputs& out) {
  const Model& model = elbo.model;
  int64_t width = PixelStrip::width_for(model), per_image = (model.pixels + width - 1) / width;
  int64_t strips = model.rows / model.pixels * per_image;
  int parts = team.parts(model.rows * (model.transition.support.classes + kLaneWork), strips);
  std::vector<Sums> sums(parts);
  team.run(parts, [&](int part) {
    PixelStrip strip(elbo, saved, out);
    for (auto [i, end] = share(strips, part, parts); i < end; ++i)
      strip.run(i / per_image, i % per_image * width, sums[part]);
  });
  return sums;
}

}  // namespace mf::MF_ISA
