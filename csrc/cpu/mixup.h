// Soft targets with few labels, as mixup and CutMix make them. Only those labels' likelihoods are needed, so
// a row costs little more than one with a hard target.
#pragma once

#include "column.h"
#include "lanes.h"

namespace mf::MF_ISA {

// The cells of a soft target that are not zero, in order.
struct FewLabels {
  static constexpr int kMost = 4;
  int size;
  int32_t label[kMost];
  float given[kMost];

  // Which label is the heaviest, and its share of the positive part.
  MF_INLINE std::pair<int, float> heaviest() const {
    int best = 0;
    float positive = 0.f;
    for (int i = 0; i < size; ++i)
      best = given[i] > given[best] ? i : best, positive += mf::max(0.f, given[i]);
    return {best, positive > 0 ? given[best] / positive : 0.f};
  }

  // False if the row has too many.
  bool read(const Matrix& target, int64_t row, int64_t classes) {
    bool fits = true;
    size = 0;
    with_type(target.dtype, [&](auto t) MF_LAMBDA {
      const auto* cells = row_of<decltype(t)>(target, row);
      // A word of bits at a time, since a branch for each vector would be mispredicted for each label.
      for (int64_t begin = 0; fits && begin < classes; begin += 64) {
        uint64_t found = 0;
        prefetch(cells + begin, 2048);
        auto look = [&](int64_t i, auto n) MF_LAMBDA {
          found |= uint64_t(bits_of(load(cells + begin + i, n) == 0.f) ^ kAllLanes) << i;
        };
        if (begin + 64 <= classes) unrolled<64 / kLanes>([&](int i) MF_LAMBDA { look(i * kLanes, Whole{}); });
        else each_vector(classes - begin, look);
        for (; found && (fits = size < kMost); found &= found - 1) {
          label[size] = int32_t(begin + __builtin_ctzll(found));
          given[size] = load_one(cells + label[size]);
          ++size;
        }
      }
    });
    return fits;
  }
};

template <class T>
class MixedRows {
  const Elbo& elbo_;
  const Saved& saved_;
  const Outputs& out_;
  Leak leak_;
  int64_t classes_, pitch_;
  int tile_rows_;
  // Both are padded with zeros, so that a column may end in a whole vector.
  Scratch<float> exps_;    // [tile rows, pitch]
  Scratch<float> shares_;  // [pitch]: the sum of share_scale s over one row's labels, and zeros between rows

  MF_INLINE Column column(int32_t label) const { return column_of(elbo_.model.transition, saved_, 0, label); }

  // Calls vectors(first source, s) for each vector of a long column with no gaps, and otherwise
  // singles(source, s).
  template <class Vectors, class Singles>
  static MF_INLINE void each_source(const Column& column, Vectors vectors, Singles singles) {
    if (column.size > kShortColumn && column.contiguous())
      return each_vector(column.size, [&, first = column.source[0]](int64_t i, auto n)
                                          MF_LAMBDA { vectors(first + i, load(column.s + i, n)); });
    for (int64_t i = 0; i < column.size; ++i) singles(column.source[i], column.s[i]);
  }

  // Each row's sum of s e over the column of its i-th label, and that label's weight in the loss.
  MF_INLINE std::pair<Vec, Vec> emit(const FewLabels* labels, int rows, int i) const {
    Vec sums[kLanes], weight = 0.f;
    for (int lane = 0; lane < kLanes; ++lane) {
      Vec sum = 0.f;
      if (lane < rows && i < labels[lane].size) {
        const float* exps = exps_ + lane * pitch_;
        int32_t label = labels[lane].label[i];
        float singles = 0.f;
        each_source(
            column(label), [&](int64_t y, Vec s) MF_LAMBDA { sum += s * load(exps + y); },
            [&](int64_t y, float s) MF_LAMBDA { singles += s * exps[y]; });
        sum += padded(singles, 1, 0.f);
        set_lane(weight, lane, label_weight(elbo_.target, label, labels[lane].given[i], float(classes_)));
      }
      sums[lane] = sum;
    }
    return {across_each<Add>(sums), weight};
  }

  MF_INLINE void write_gradient(int64_t row, int lane, const FewLabels& labels, Vec softmax_scale,
                                const Vec* share_scales) const {
    float* shares = shares_;
    for (int i = 0; i < labels.size; ++i) {
      float scale = share_scales[i].v[lane];
      each_source(
          column(labels.label[i]),
          [&](int64_t y, Vec s) MF_LAMBDA { store(shares + y, load(shares + y) + scale * s); },
          [&](int64_t y, float s) MF_LAMBDA { shares[y] += scale * s; });
    }
    write_scaled(row_of<T>(elbo_.model.logits, row), exps_ + lane * pitch_, row_of<T>(out_.grad_logits, row),
                 classes_, 0.f,
                 [&](int64_t i, auto n) MF_LAMBDA { return softmax_scale - load(shares + i, n); });
    for (int i = 0; i < labels.size; ++i)
      each_source(
          column(labels.label[i]), [&](int64_t y, Vec) MF_LAMBDA { store(shares + y, 0.f); },
          [&](int64_t y, float) MF_LAMBDA { shares[y] = 0.f; });
  }

  void work(int64_t first, int rows, const FewLabels* labels, Sums& sums) const {
    const T* logits[kLanes];
    int most = 0;
    for (int lane = 0; lane < rows; ++lane) {
      logits[lane] = row_of<T>(elbo_.model.logits, first + lane);
      most = std::max(most, labels[lane].size);
    }
    TileSoftmax softmax =
        softmax_of_rows(logits, rows, classes_, out_.votes, [&](int lane, Vec shift) MF_LAMBDA {
          Ahead ahead = ahead_of<T>(elbo_.model, first + lane, tile_rows_, out_.grad_logits);
          return exponentiate<false, true>(logits[lane], classes_, shift, nullptr, exps_ + lane * pitch_,
                                           ahead);
        });

    TileTargets targets(elbo_.target, classes_, first, rows);
    Vec grad_output = out_.grad_logits ? targets.grad_outputs(out_.grad_output) : 0.f;
    Vec log_likelihood = 0.f, softmax_scale = 0.f, share_scales[FewLabels::kMost];
    Likelihood<Vec> likelihoods[FewLabels::kMost];
    for (int i = 0; i < most; ++i) {
      auto [emitted, weight] = emit(labels, rows, i);
      auto [state, l] = in_linear_space(softmax.shift, {softmax.sums.all, emitted}, leak_);
      log_likelihood += weighted(weight, l.log);
      softmax_scale += grad_output * weight * state.softmax_scale;
      share_scales[i] = with_plain_nan(grad_output * weight * state.share_scale);
      likelihoods[i] = l;
    }
    softmax_scale = with_plain_nan(softmax_scale);
    for (int lane = 0; out_.grad_logits && lane < rows; ++lane)
      write_gradient(first + lane, lane, labels[lane], softmax_scale.v[lane], share_scales);

    out_.add_losses(elbo_, first, rows, row_loss(elbo_, log_likelihood, targets.mass, Vec(out_.structure)),
                    sums);
    out_.each_voter(elbo_, first, rows, [&](int lane, Vote& vote) {
      auto [i, share] = labels[lane].heaviest();
      vote = share > 0 ? vote_of(labels[lane].label[i], softmax.top[lane], share, softmax.sums.all.v[lane],
                                 lane_of(likelihoods[i], lane))
                       : Vote{};
    });
  }

 public:
  MixedRows(const Elbo& elbo, const Saved& saved, const Outputs& out)
      : elbo_(elbo),
        saved_(saved),
        out_(out),
        leak_(leak_of(elbo.model)),
        classes_(elbo.model.transition.support.classes),
        pitch_((classes_ + 2 * kLanes - 1) & -kLanes),
        tile_rows_(rows_in_cache(classes_)),
        exps_(tile_rows_ * pitch_),
        shares_(out.grad_logits ? pitch_ : 0) {
    exps_.clear(), shares_.clear();
  }

  void run(int64_t first, int rows, const FewLabels* labels, Sums& sums) const {
    for (int top = 0; top < rows; top += tile_rows_)
      work(first + top, std::min(tile_rows_, rows - top), labels + top, sums);
  }
};

}  // namespace mf::MF_ISA
