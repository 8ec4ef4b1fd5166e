// Soft targets with few labels, as mixup and CutMix make them. Only those labels' likelihoods are needed, so
// a row costs little more than one with a hard target.
#pragma once

#include "column.h"

namespace mf::MF_ISA {

// The cells of a soft target that are not zero, in order.
struct FewLabels {
  static constexpr int kMost = 4;
  int size;
  int32_t label[kMost];
  float given[kMost];

  // False if the row has too many.
  bool read(const Matrix& target, int64_t row, int64_t classes) {
    bool fits = true;
    size = 0;
    with_type(target.dtype, [&](auto t) MF_LAMBDA {
      const auto* cells = row_of<decltype(t)>(target, row);
      auto take = [&](int64_t i, auto n) MF_LAMBDA {
        Vec x = load(cells + i, n);
        for (uint32_t lanes = bits_of(x == 0.f) ^ kAllLanes; lanes && (fits = size < kMost);
             lanes &= lanes - 1) {
          label[size] = int32_t(i + __builtin_ctz(lanes));
          given[size++] = x.v[__builtin_ctz(lanes)];
        }
      };
      constexpr int kStep = 8 * kLanes;
      int64_t i = 0;
      for (; fits && i + kStep <= classes; i += kStep) {
        Words bits{};
#pragma GCC unroll 8
        for (int j = 0; j < kStep; j += kLanes) bits |= (Words)load(cells + i + j).v;
        prefetch(cells + i, 2048);
        if (bits_of(Vec((Floats)bits) == 0.f) != kAllLanes)
          for (int j = 0; j < kStep; j += kLanes) take(i + j, Whole{});
      }
      if (fits) each_vector(classes - i, [&](int64_t j, auto n) MF_LAMBDA { take(i + j, n); });
    });
    return fits;
  }
};

class MixedRows {
  const Elbo& elbo_;
  const Saved& saved_;
  const Outputs& out_;
  Leak leak_;
  int64_t classes_;
  Scratch<float> exps_;
  Scratch<float> shares_;  // [classes]: the sum of share_scale s over a row's labels, and zeros between rows

  // Calls body(source, s, lanes) for each vector of a column that has no gaps, or else for each source.
  template <class Vectors, class Singles>
  static MF_INLINE void each_source(const Column& column, Vectors vectors, Singles singles) {
    int64_t i = 0;
    if (column.contiguous())
      for (; i + kLanes <= column.size; i += kLanes) vectors(column.source[0] + i, load(column.s + i));
    for (; i < column.size; ++i) singles(column.source[i], column.s[i]);
  }

 public:
  MixedRows(const Elbo& elbo, const Saved& saved, const Outputs& out)
      : elbo_(elbo),
        saved_(saved),
        out_(out),
        leak_(leak_of(elbo.model)),
        classes_(elbo.model.transition.support.classes),
        exps_(classes_),
        shares_(out.grad_logits ? classes_ : 0) {
    shares_.clear();
  }

  // Returns the row's weighted sum of ln P.
  template <class T>
  float run(int64_t row, const FewLabels& labels) {
    const T* logits = row_of<T>(elbo_.model.logits, row);
    T* grad_logits = out_.grad_logits ? row_of<T>(out_.grad_logits, row) : nullptr;
    float *exps = exps_, *shares = shares_;
    Ahead ahead{reinterpret_cast<const void*>(uintptr_t(logits) + elbo_.model.logits.stride * sizeof(T)),
                grad_logits ? grad_logits : logits};
    RowSoftmax softmax = softmax_of_row(logits, classes_, exps, ahead);

    // From here, each lane has one label.
    Column columns[FewLabels::kMost];
    RowSums sums{softmax.sum, 0.f};
    Vec weight = 0.f;
    int heaviest = 0;
    float positive = 0.f;
    for (int i = 0; i < labels.size; ++i) {
      columns[i] = column_of(elbo_.model.transition, saved_, row, labels.label[i]);
      Total vectors;
      double singles = 0;
      each_source(
          columns[i], [&](int64_t y, Vec s) MF_LAMBDA { vectors += s * load(exps + y); },
          [&](int64_t y, float s) MF_LAMBDA { singles += s * exps[y]; });
      Flags here = first(i + 1) ^ first(i);
      sums.emitted = select(here, across<Add>(vectors.lanes()) + float(singles), sums.emitted);
      weight =
          select(here, label_weight(elbo_.target, labels.label[i], labels.given[i], float(classes_)), weight);
      heaviest = labels.given[i] > labels.given[heaviest] ? i : heaviest;
      positive += mf::max(0.f, labels.given[i]);
    }
    auto [state, l] = in_linear_space(softmax.shift, sums, leak_);
    if (Vote* vote = out_.vote_of_row(elbo_, row))
      *vote = positive > 0
                  ? vote_of(labels.label[heaviest], int32_t(softmax.top), labels.given[heaviest] / positive,
                            softmax.sum.v[0], lane_of(l, heaviest))
                  : Vote{};

    if (grad_logits) {
      Vec scale = weight * out_.grad_output[row], softmax_scale = across<Add>(scale * state.softmax_scale);
      Vec share_scales = scale * state.share_scale;
      for (int i = 0; i < labels.size; ++i) {
        float share_scale = share_scales.v[i];
        each_source(
            columns[i],
            [&](int64_t y, Vec s) MF_LAMBDA { store(shares + y, load(shares + y) + share_scale * s); },
            [&](int64_t y, float s) MF_LAMBDA { shares[y] += share_scale * s; });
      }
      write_scaled(logits, exps, grad_logits, classes_, softmax.shift,
                   [&](int64_t i, auto n) MF_LAMBDA { return softmax_scale - load(shares + i, n); });
      for (int i = 0; i < labels.size; ++i)
        each_source(
            columns[i], [&](int64_t y, Vec) MF_LAMBDA { store(shares + y, 0.f); },
            [&](int64_t y, float) MF_LAMBDA { shares[y] = 0.f; });
    }
    return sum_of(weighted(weight, l.log));
  }
};

}  // namespace mf::MF_ISA
