// The two ways in which a row of logits may lie, each with the gradient that goes with it.
#pragma once

#include "rows.h"

namespace mf::gpu {

// A lane's share of a stretch of a row whose classes lie side by side.
template <class T>
class Stretch : public Stream<T> {
  using Stream<T>::data_, Stream<T>::cut_, Stream<T>::group_;
  static constexpr int kSize = Vector<T>::kSize;

  MF_DEVICE int size() const { return cut_.body + cut_.edges; }

 public:
  using Element = T;
  static constexpr bool kSplits = true;

  MF_DEVICE Stretch(const Pass& pass, Row row, Range stretch, Group group)
      : Stream<T>(row_of<T>(pass.elbo.model.logits, row.index) + stretch.begin,
                  row.present ? stretch.size() : 0, group, pass.grid.depth) {}

  static MF_DEVICE T* gradient(const Pass& pass, Row row, Range stretch) {
    return row_of<T>(pass.grad_logits, row.index) + stretch.begin;
  }

  MF_DEVICE int offset(int i) const { return i; }
  MF_DEVICE float at(int i) const { return load(data_ + i); }

  // Writes map(first, logits) over the stretch. It follows `each_step`, and starts with what that left.
  template <class Map>
  MF_DEVICE void write(T* gradient, Map map) {
    auto write_edge = [&](int i, Floats<1> z) { gradient[i] = T(map(i, z)[0]); };
    if (congruent(data_, gradient)) {
      this->each_step_back([&] {
        this->each_vector([&](int first, auto z) { Vector<T>::store(gradient + first, map(first, z)); });
      });
      return this->each_edge(write_edge);
    }
    // The logits are a slice. They are read again from the cache, across the gradient's vectors.
    Cut<T> cut = Cut<T>(gradient, size()).inset();
    each_fetched<2>(
        cut.head + group_.lane * kSize, cut.head + cut.body, group_.lanes * kSize,
        [&](int i) { return Straddle<T>::load(data_ + i); },
        [&](int i, Straddle<T> z) { Vector<T>::store(gradient + i, map(i, z.decode())); });
    cut.each_edge(group_, [&](int i) { write_edge(i, {at(i)}); });
  }

  MF_DEVICE void write_zeros(T* gradient) const {
    Cut<T> cut(gradient, size());
    for (int i = group_.lane * kSize; i < cut.body; i += group_.lanes * kSize)
      store_vector(gradient + cut.head + i, uint4{});
    cut.each_edge(group_, [&](int i) { gradient[i] = T(0.f); });
  }
};

// A pixel of [B, C, ...] logits. It has one thread, so that a warp reads neighbouring pixels of one class.
template <class T>
class Pixel {
  static constexpr int kHeld = 20;
  const T* data_;
  int64_t pixels_;
  int classes_, first_ = 0;
  T held_[kHeld];

  static MF_DEVICE int64_t origin(const Model& model, Row row) {
    int64_t image = quotient(row.index, model.pixels);
    return row.index + image * model.pixels * (model.transition.support.classes - 1);
  }

  MF_DEVICE void fetch() {
    const T* from = data_ + offset(first_);
#pragma unroll
    for (int i = 0; i < kHeld; ++i, from += pixels_)
      held_[i] = first_ + i < classes_ ? __ldg(from) : T(-kInfinity);
  }

 public:
  using Element = T;
  static constexpr bool kSplits = false;

  MF_DEVICE Pixel(const Pass& pass, Row row, Range stretch, Group)
      : data_(static_cast<const T*>(pass.elbo.model.logits.data) + origin(pass.elbo.model, row)),
        pixels_(pass.elbo.model.pixels),
        classes_(stretch.end) {
    fetch();
  }

  static MF_DEVICE T* gradient(const Pass& pass, Row row, Range) {
    return static_cast<T*>(pass.grad_logits.data) + origin(pass.elbo.model, row);
  }

  MF_DEVICE int64_t offset(int i) const { return i * pixels_; }
  MF_DEVICE float at(int i) const { return load(data_ + offset(i)); }

  MF_DEVICE void skip() const {}

  MF_DEVICE float largest() const {
    float top = -kInfinity;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) top = fmaxf(top, float(held_[i]));
    return top;
  }

  template <class Body>
  MF_DEVICE void each_step(Body body) {
#pragma unroll 1
    for (; body(), first_ + kHeld < classes_; fetch()) first_ += kHeld;
  }

  template <class Body>
  MF_DEVICE void each_vector(Body body) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (first_ + i < classes_) body(first_ + i, Floats<1>{float(held_[i])});
  }

  template <class Body>
  MF_DEVICE void each_edge(Body) const {}

  template <class Map>
  MF_DEVICE void write(T* gradient, Map map) {
#pragma unroll 1
    for (;; first_ -= kHeld, fetch()) {
      T* to = gradient + offset(first_);
      each_vector([&](int y, Floats<1> z) { *to = T(map(y, z)[0]), to += pixels_; });
      if (first_ == 0) return;
    }
  }

  MF_DEVICE void write_zeros(T* gradient) const {
    for (int y = 0; y < classes_; ++y) gradient[offset(y)] = T(0.f);
  }
};

}  // namespace mf::gpu
