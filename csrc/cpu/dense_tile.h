// ln P(j | x) for every label j of a tile of rows, and the gradient of any weighted sum of them.
//
// The tile is transposed to one row per lane. The sparse product is then a multiply-add of whole vectors
// for each cell, whatever the mask. It runs in linear space, and a label whose P is too small for that
// in some lane is done again in log space.
#pragma once

#include "lanes.h"

namespace mf::MF_ISA {

// A shared theta, by place in label order.
struct SharedCells {
  const float *linear, *logs;
  float* tallies;

  MF_INLINE Vec s(int64_t place) const { return linear[place]; }
  MF_INLINE Vec log_s(int64_t place) const { return logs[place]; }
  MF_INLINE void tally(int64_t place, Vec x) const {
    if (tallies) tallies[place] += sum_of(x);
  }
};

// A theta per sample, by place in label order, one sample per lane.
struct SampleCells {
  const Vec* logs;
  Vec* tallies;

  MF_INLINE Vec s(int64_t place) const { return exp(logs[place]); }
  MF_INLINE Vec log_s(int64_t place) const { return logs[place]; }
  MF_INLINE void tally(int64_t place, Vec x) const {
    if (tallies) tallies[place] = x;
  }
};

template <class Cells>
class DenseTile {
  const Layout& support_;
  Matrix logits_;
  Leak leak_;
  Cells cells_;
  Scratch<Vec> shifted_, softmax_, posterior_;  // [classes]
  Vec sum_;

  // Adds up term(place) over a label's column.
  template <class Term>
  MF_INLINE Vec over_column(int64_t label, Term term) const {
    return sum_over(support_.column_start[label], support_.column_start[label + 1], term);
  }

  MF_INLINE Vec emitted(int64_t place) const { return cells_.s(place) * softmax_[support_.source[place]]; }
  MF_INLINE Vec log_emitted(int64_t place) const {
    return shifted_[support_.source[place]] + cells_.log_s(place);
  }
  MF_INLINE bool underflows(Vec emitted) const {
    return any(leak_.keep * emitted + leak_.floor < kLinearLimit);
  }

  LogSum<Vec> log_column(int64_t label) const {
    LogSum<Vec> column;
    for (int64_t place = support_.column_start[label]; place < support_.column_start[label + 1]; ++place)
      column.shift = max(log_emitted(place), column.shift);
    column.sum = over_column(label, [&](int64_t place) { return exp(log_emitted(place) - column.shift); });
    return column;
  }

  // Gives each source of a label its `part` of the posterior.
  template <class Part>
  MF_INLINE void distribute(int64_t label, Part part) {
    for (int64_t place = support_.column_start[label], end = support_.column_start[label + 1]; place < end;
         ++place) {
      Vec x = part(place);
      posterior_[support_.source[place]] += x;
      cells_.tally(place, x);
    }
  }

 public:
  DenseTile(const Model& model, Cells cells, bool backward)
      : support_(model.transition.support),
        logits_(model.logits),
        leak_(leak_of(model)),
        cells_(cells),
        shifted_(support_.classes + kLanes),
        softmax_(support_.classes),
        posterior_(backward ? support_.classes : 0) {}

  void load_rows(Rows rows) {
    int64_t classes = support_.classes;
    Vec shift = kLowest;
    each_square(classes, [&](int64_t begin, int width) {
      read_square(logits_, rows, begin, width, shifted_ + begin);
      for (int i = 0; i < width; ++i) shift = max(shifted_[begin + i], shift);
    });
    Total sum;
    each_square(classes, [&](int64_t begin, int width) {
      Vec here = 0.f;
      for (int64_t y = begin; y < begin + width; ++y)
        here += softmax_[y] = exp(shifted_[y] = shifted_[y] - shift);
      sum += here;
    });
    sum_ = sum.lanes();
    Vec inverse = 1.f / sum_;
    for (int64_t y = 0; y < classes; ++y) softmax_[y] = softmax_[y] * inverse;
    posterior_.clear();
  }

  MF_INLINE Vec log_likelihood(int64_t label) const {
    Vec all = over_column(label, [&](int64_t place) MF_LAMBDA { return emitted(place); });
    return underflows(all) ? likelihood({0.f, sum_}, log_column(label), leak_).log
                           : likelihood(all, leak_).log;
  }

  // Adds the gradient of `weight * ln P(label)` to the posterior and the tallies.
  MF_INLINE Likelihood<Vec> differentiate(int64_t label, Vec weight) {
    Vec all = over_column(label, [&](int64_t place) MF_LAMBDA { return emitted(place); });
    if (!underflows(all)) {
      Vec scale = weight * leak_.keep / (leak_.keep * all + leak_.floor);
      distribute(label, [&](int64_t place) MF_LAMBDA { return scale * emitted(place); });
      return likelihood(all, leak_);
    }
    LogSum<Vec> column = log_column(label);
    Likelihood<Vec> l = likelihood({0.f, sum_}, column, leak_);
    Vec scale = weight * l.kept * inverse_or_zero(column.sum);
    distribute(label, [&](int64_t place) { return scale * exp(log_emitted(place) - column.shift); });
    return l;
  }

  // `kept` is the sum of weight * kept over all labels.
  void write_gradient(const Matrix& gradient, Rows rows, Vec kept) const {
    each_square(support_.classes, [&](int64_t begin, int width) {
      Vec square[kLanes];
      for (int i = 0; i < width; ++i) square[i] = posterior_[begin + i] - kept * softmax_[begin + i];
      write_square(gradient, rows, begin, width, square);
    });
  }
};

}  // namespace mf::MF_ISA
