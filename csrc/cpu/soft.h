// The loss, votes and gradient in the logits for soft or smoothed targets, in one pass. A backward pass runs
// the same kernel. The leak must bound every likelihood below, so that all can be in linear space.
//
// With p = softmax(z), c[j] the weight of label j in the loss, and r[j] = c[j] (1 - leak) / P(j):
//
//   A[j] = sum over y of s[y, j] p[y]
//   d loss / d z[y] = p[y] (sum over j of r[j] A[j] - sum over j of s[y, j] r[j])
//
// A tile is transposed to one row per lane. Both sparse products are then a multiply-add of whole vectors for
// each cell, whatever the mask.
#pragma once

#include <optional>
#include <utility>

#include "lanes.h"
#include "mixup.h"

namespace mf::MF_ISA {

class SoftTile {
  static constexpr int kAtOnce = 4, kFullAtOnce = std::min(kLanes, 8);  // labels

  const Elbo& elbo_;
  const Layout& support_;
  const float* s_;
  const Outputs& out_;
  Leak leak_;
  int64_t classes_;
  bool full_;
  Scratch<Vec> exps_, ratios_;  // [classes]; the second is r
  Scratch<Vec> pulled_;         // [classes] with a full support and a gradient: the sums of s r

  // What a sweep over the labels gives, with one row in each lane.
  struct Swept {
    Vec log_likelihood, kept;  // the sums of c ln P and of r A
    Ints label;                // the one that votes
    Vec emitted, weight;       // its A, and the weight of its vote
  };

  // out[i] = the sum of term(k) over [start[i], start[i + 1]), for i below `width`. As far as a whole
  // square's sums are equally long, they advance together, so that no multiply-add waits for the one before.
  template <class Term>
  static MF_INLINE void sum_square(const int32_t* start, int width, Term term, Vec* out) {
    constexpr int kLongest = 2048;  // of a sum in float32
    for (int first = 0; first < width; first += kAtOnce, start += kAtOnce, out += kAtOnce) {
      if (first + kAtOnce > width) {
        for (int i = 0; i < width - first; ++i) out[i] = sum_over(start[i], start[i + 1], term);
        return;
      }
      int64_t at[kAtOnce];
      int32_t shortest = kLongest;
      Vec sums[kAtOnce];
      unrolled<kAtOnce>([&](int i) MF_LAMBDA {
        at[i] = start[i], shortest = std::min(shortest, start[i + 1] - start[i]);
        sums[i] = term(at[i]);  // each has its diagonal
      });
      for (int64_t k = 1; k < shortest; ++k)
        unrolled<kAtOnce>([&](int i) MF_LAMBDA { sums[i] += term(at[i] + k); });
      unrolled<kAtOnce>([&](int i) MF_LAMBDA { out[i] = sums[i]; });
      if (start[kAtOnce] - start[0] == kAtOnce * shortest) continue;
      for (int i = 0; i < kAtOnce; ++i) out[i] += sum_over(start[i] + shortest, start[i + 1], term);
    }
  }

  // For each label of a square, the sum of s e over its column.
  MF_INLINE void emit(int64_t begin, int width, Vec* out) const {
    const Vec* exps = exps_;
    if (!full_) {
      auto term = [=, s = s_, source = support_.source](int64_t place)
                      MF_LAMBDA { return s[place] * exps[source[place]]; };
      return sum_square(support_.column_start + begin, width, term, out);
    }
    for (int first = 0; first < width; first += kFullAtOnce) {
      const float* columns[kFullAtOnce];
      Vec sums[kFullAtOnce];
      unrolled<kFullAtOnce>([&](int i) MF_LAMBDA {
        columns[i] = s_ + (begin + std::min(first + i, width - 1)) * classes_, sums[i] = 0.f;
      });
      for (int64_t y = 0; y < classes_; ++y)
        unrolled<kFullAtOnce>([&](int i) MF_LAMBDA { sums[i] += columns[i][y] * exps[y]; });
      unrolled<kFullAtOnce>([&](int i) MF_LAMBDA { out[first + i] = sums[i]; });
    }
  }

  // For each true class of a square, the sum of s r over its row of a sparse support.
  MF_INLINE void pull_back(int64_t begin, int width, Vec* out) const {
    const Vec* ratios = ratios_;
    const int32_t *place = support_.place, *label = support_.label_of;
    auto term = [=, s = s_](int64_t cell) MF_LAMBDA { return s[place[cell]] * ratios[label[cell]]; };
    sum_square(support_.row_start + begin, width, term, out);
  }

  // With a full support, adds a square of labels to those sums, while their columns are still in cache.
  void pull_back_full(int64_t begin, int width) const {
    Vec* pulled = pulled_;
    for (int first = 0; first < width; first += kFullAtOnce) {
      const float* columns[kFullAtOnce];
      Vec ratios[kFullAtOnce];
      unrolled<kFullAtOnce>([&](int i) MF_LAMBDA {
        columns[i] = s_ + (begin + std::min(first + i, width - 1)) * classes_;
        ratios[i] = first + i < width ? ratios_[begin + first + i] : 0.f;
      });
      for (int64_t y = 0; y < classes_; ++y) {
        Vec sums[] = {pulled[y], 0.f};
        unrolled<kFullAtOnce>([&](int i) MF_LAMBDA { sums[i % 2] += columns[i][y] * ratios[i]; });
        pulled[y] = sums[0] + sums[1];
      }
    }
  }

  // Fills `ratios_`, and returns the sum of r A. It calls square(first label, labels, take), which must call
  // take(i, weight_of) for each label, where weight_of(A, P) gives c.
  template <class Square>
  MF_INLINE Vec each_label_square(Vec inverse_sum, Square square) {
    const Leak leak = leak_;
    Vec* ratios = ratios_;
    Total kept;
    pulled_.clear();
    each_square(classes_, [&](int64_t begin, int width) MF_LAMBDA {
      Vec sums[kLanes], kept_here = 0.f;
      emit(begin, width, sums);
      square(begin, width, [&](int i, auto weight_of) MF_LAMBDA {
        Vec emitted = sums[i] * inverse_sum, likelihood = leak.mixed(emitted);
        Vec ratio = weight_of(emitted, likelihood) * leak.keep / likelihood;
        ratios[begin + i] = ratio;
        kept_here += ratio * emitted;
      });
      kept += kept_here;
      if (pulled_) pull_back_full(begin, width);
    });
    return kept.lanes();
  }

  // With no class weights, all labels but one weigh the same, and their logarithms are taken as one.
  template <bool kWeighted>
  Swept sweep_smoothed(const TileTargets& targets, Vec inverse_sum) {
    const Target target = elbo_.target;
    float classes = float(classes_), other = target.smoothing / classes;
    Vec own = targets.mass * (1.f - target.smoothing), at_label = 0.f;
    Ints to_label = targets.labels;
    SumOfLogs logs;
    Total weighted_logs;
    Vec kept = each_label_square(inverse_sum, [&](int64_t begin, int width, auto take) MF_LAMBDA {
      Vec sum = 0.f;
      for (int i = 0; i < width; ++i, to_label -= 1)
        take(i, [&](Vec emitted, Vec likelihood) MF_LAMBDA {
          Vec weight = kWeighted ? other * target.weight[begin + i] : other;
          if constexpr (kWeighted) sum += weight * log(likelihood);
          else logs.add(likelihood);
          at_label = to_label == 0 ? emitted.v : at_label.v;
          return Vec(to_label == 0 ? (weight + own).v : weight.v);
        });
      if (kWeighted) weighted_logs += sum;
      else if (begin % 65536 == 65536 - kLanes) weighted_logs += other * std::exchange(logs, {}).sum();
    });
    weighted_logs += other * logs.sum();
    return {weighted_logs.lanes() + own * log(leak_.mixed(at_label)), kept, targets.labels, at_label, 1.f};
  }

  Swept sweep_soft(const TileTargets& targets, Vec inverse_sum) {
    const Target target = elbo_.target;
    LaneMax heaviest;
    Ints here{};
    Vec at_label = 0.f;
    Total logs, positive;
    Vec kept = each_label_square(inverse_sum, [&](int64_t begin, int width, auto take) MF_LAMBDA {
      Vec given[kLanes], sum = 0.f, positive_here = 0.f;
      targets.read(begin, width, given);
      for (int i = 0; i < width; ++i, here += 1)
        take(i, [&](Vec emitted, Vec likelihood) MF_LAMBDA {
          at_label = select(heaviest.largest < given[i], emitted, at_label);
          heaviest.add(here, given[i]);
          positive_here += max(0.f, given[i]);
          Vec weight = label_weight(target, begin + i, given[i], float(classes_));
          sum += weighted(weight, log(likelihood));
          return weight;
        });
      logs += sum, positive += positive_here;
    });
    return {logs.lanes(), kept, heaviest.place, at_label,
            weighted(max(heaviest.largest, 0.f), 1.f / positive.lanes())};
  }

 public:
  SoftTile(const Elbo& elbo, const Saved& saved, const Outputs& out)
      : elbo_(elbo),
        support_(elbo.model.transition.support),
        s_(saved.s),
        out_(out),
        leak_(leak_of(elbo.model)),
        classes_(support_.classes),
        full_(support_.nnz == classes_ * classes_),
        exps_(classes_ + kLanes),
        ratios_(classes_),
        pulled_(full_ && out.grad_logits ? classes_ : 0) {}

  void run(int64_t first, int size, Sums& sums) {
    TileTargets targets(elbo_.target, classes_, first, size);
    const Rows& rows = targets.rows;
    Vec* exps = exps_;
    read_rows(elbo_.model.logits, rows, classes_, exps);
    LaneSoftmax softmax = exponentiate_lanes(exps, classes_, [](int64_t, Vec) {});
    Vec inverse_sum = 1.f / softmax.sum;
    Swept swept = elbo_.target.soft     ? sweep_soft(targets, inverse_sum)
                  : elbo_.target.weight ? sweep_smoothed<true>(targets, inverse_sum)
                                        : sweep_smoothed<false>(targets, inverse_sum);
    Likelihood<Vec> l = likelihood(swept.emitted, leak_);
    out_.each_voter(elbo_, rows.first, rows.size, [&](int lane, Vote& vote) {
      float weight = rows.live(lane) ? swept.weight.v[lane] : 0.f;
      vote = vote_of(swept.label[lane], softmax.top[lane], weight, softmax.sum.v[lane], lane_of(l, lane));
    });
    if (out_.grad_logits) {
      Vec scale = targets.grad_outputs(out_.grad_output) * inverse_sum;
      each_square(classes_, [&](int64_t begin, int width) {
        Vec square[kLanes];
        if (!full_) pull_back(begin, width, square);
        const Vec* pulled = full_ ? pulled_ + begin : square;
        for (int i = 0; i < width; ++i) square[i] = scale * exps[begin + i] * (swept.kept - pulled[i]);
        write_square(out_.grad_logits, rows, begin, width, square);
      });
    }
    Vec log_likelihood = select(targets.counted(), swept.log_likelihood, 0.f);
    out_.add_losses(elbo_, first, size, row_loss(elbo_, log_likelihood, targets.mass, Vec(out_.structure)),
                    sums);
  }
};

inline std::vector<Sums> sweep_soft(Team team, const Elbo& elbo, const Saved& saved, const Outputs& out) {
  const Model& model = elbo.model;
  const Layout& support = model.transition.support;
  int parts =
      team.parts(model.rows * (3 * support.classes + support.nnz / 4), (model.rows + kLanes - 1) / kLanes);
  std::vector<Sums> sums(parts);
  const Target& target = elbo.target;
  bool may_be_few = target.soft && target.smoothing == 0 && support.classes > kShortRow;
  with_type(model.logits.dtype, [&](auto t) {
    team.run(parts, [&](int part) {
      std::optional<SoftTile> dense;
      std::optional<MixedRows<decltype(t)>> mixed;
      each_tile(share(model.rows, part, parts), [&](int64_t first, int size) {
        FewLabels labels[kLanes];
        bool few = may_be_few;
        for (int lane = 0; few && lane < size; ++lane)
          few = labels[lane].read(target.soft, first + lane, support.classes);
        if (few) (mixed ? *mixed : mixed.emplace(elbo, saved, out)).run(first, size, labels, sums[part]);
        else (dense ? *dense : dense.emplace(elbo, saved, out)).run(first, size, sums[part]);
      });
    });
  });
  return sums;
}

}  // namespace mf::MF_ISA
