// The loss, votes and gradient of a normalised job with soft or smoothed targets, in one pass. A backward
// pass runs the same kernel. The leak bounds every likelihood below, so all is in linear space.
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
  const Elbo& elbo_;
  const Layout& support_;
  const float* s_;
  const Outputs& out_;
  Leak leak_;
  int64_t classes_;
  bool full_;
  Scratch<Vec> exps_, ratios_;  // [classes]; the second is r

  // What a sweep over the labels gives, with one row in each lane.
  struct Swept {
    Vec log_likelihood, kept;  // the sums of c ln P and of r A
    Ints label;                // the one that votes
    Vec emitted, weight;       // its A, and the weight of its vote
  };

  // out[i] = the sum over k of s[(begin + i) * out_step + k * in_step] x[k], for a full support.
  void full_product(int64_t begin, int width, int64_t out_step, int64_t in_step, const Vec* x,
                    Vec* out) const {
    constexpr int kAtOnce = std::min(kLanes, 8);
    for (int first = 0; first < width; first += kAtOnce) {
      const float* cells[kAtOnce];
      Vec sums[kAtOnce];
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; ++i)
        cells[i] = s_ + (begin + std::min(first + i, width - 1)) * out_step, sums[i] = 0.f;
      for (int64_t k = 0; k < classes_; ++k)
#pragma GCC unroll 8
        for (int i = 0; i < kAtOnce; ++i) sums[i] += cells[i][k * in_step] * x[k];
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; ++i) out[first + i] = sums[i];
    }
  }

  // For each label of a square, the sum of s e over its column.
  MF_INLINE void emit(int64_t begin, int width, Vec* out) const {
    const Vec* exps = exps_;
    if (full_) return full_product(begin, width, classes_, 1, exps, out);
    const int32_t *start = support_.column_start + begin, *source = support_.source;
    for (int i = 0; i < width; ++i)
      out[i] = sum_over(start[i], start[i + 1],
                        [=, s = s_](int64_t place) MF_LAMBDA { return s[place] * exps[source[place]]; });
  }

  // For each true class of a square, the sum of s r over its row of the support.
  MF_INLINE void pull_back(int64_t begin, int width, Vec* out) const {
    const Vec* ratios = ratios_;
    if (full_) return full_product(begin, width, 1, classes_, ratios, out);
    const int32_t *start = support_.row_start + begin, *place = support_.place, *label = support_.label_of;
    for (int i = 0; i < width; ++i)
      out[i] = sum_over(start[i], start[i + 1],
                        [=, s = s_](int64_t cell) MF_LAMBDA { return s[place[cell]] * ratios[label[cell]]; });
  }

  // Calls weigh(first label, labels, their A) for each square. That returns their r, through `ratios_`.
  template <class Weigh>
  MF_INLINE Vec each_label_square(Vec inverse_sum, Weigh weigh) {
    Total kept;
    each_square(classes_, [&](int64_t begin, int width) MF_LAMBDA {
      Vec sums[kLanes], kept_here = 0.f;
      emit(begin, width, sums);
      weigh(begin, width, [&](int i, auto weight_of) MF_LAMBDA {
        Vec emitted = sums[i] * inverse_sum, likelihood = leak_.mixed(emitted);
        Vec ratio = weight_of(emitted, likelihood) * leak_.keep / likelihood;
        ratios_[begin + i] = ratio;
        kept_here += ratio * emitted;
      });
      kept += kept_here;
    });
    return kept.lanes();
  }

  // With no class weights, all labels but one weigh the same, and their logarithms are taken as one.
  template <bool kWeighted>
  Swept sweep_smoothed(const TileTargets& targets, Vec inverse_sum) {
    const Target target = elbo_.target;
    float classes = float(classes_), other = target.smoothing / classes;
    Vec own = targets.mass * (1.f - target.smoothing), at_label = 0.f;
    Ints ahead = targets.labels;
    SumOfLogs logs;
    Total weighted_logs;
    Vec kept = each_label_square(inverse_sum, [&](int64_t begin, int width, auto take) MF_LAMBDA {
      Vec sum = 0.f;
      for (int i = 0; i < width; ++i, ahead -= 1)
        take(i, [&](Vec emitted, Vec likelihood) MF_LAMBDA {
          Vec weight = kWeighted ? other * target.weight[begin + i] : other;
          if constexpr (kWeighted) sum += weight * log(likelihood);
          else logs.add(likelihood);
          at_label = ahead == 0 ? emitted.v : at_label.v;
          return Vec(ahead == 0 ? (weight + own).v : weight.v);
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
        ratios_(classes_) {}

  // Returns each row's weighted sum of ln P.
  Vec run(const TileTargets& targets) {
    const Rows& rows = targets.rows;
    Vec* exps = exps_;
    each_square(classes_, [&](int64_t begin, int width) {
      read_square(elbo_.model.logits, rows, begin, width, exps + begin);
    });
    LaneSoftmax softmax = exponentiate_lanes(exps, classes_, [](int64_t) {});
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
        pull_back(begin, width, square);
        for (int i = 0; i < width; ++i) square[i] = scale * exps[begin + i] * (swept.kept - square[i]);
        write_square(out_.grad_logits, rows, begin, width, square);
      });
    }
    return weighted(targets.per_row([](int64_t) { return 1.f; }), swept.log_likelihood);
  }
};

inline std::vector<Sums> sweep_soft(Team team, const Elbo& elbo, const Saved& saved, const Outputs& out) {
  const Model& model = elbo.model;
  const Layout& support = model.transition.support;
  int parts =
      team.parts(model.rows * (3 * support.classes + support.nnz / 4), (model.rows + kLanes - 1) / kLanes);
  std::vector<Sums> sums(parts);
  team.run(parts, [&](int part) {
    std::optional<SoftTile> dense;
    std::optional<MixedRows> mixed;
    each_tile(share(model.rows, part, parts), [&](int64_t first, int size) {
      TileTargets targets(elbo.target, support.classes, first, size);
      FewLabels labels[kLanes];
      bool few = elbo.target.soft && elbo.target.smoothing == 0;
      for (int lane = 0; few && lane < size; ++lane)
        few = labels[lane].read(elbo.target.soft, first + lane, support.classes);
      Vec log_likelihood = 0.f;
      if (few) {
        if (!mixed) mixed.emplace(elbo, saved, out);
        with_type(model.logits.dtype, [&](auto t) {
          for (int lane = 0; lane < size; ++lane)
            set_lane(log_likelihood, lane, mixed->run<decltype(t)>(first + lane, labels[lane]));
        });
      } else {
        if (!dense) dense.emplace(elbo, saved, out);
        log_likelihood = dense->run(targets);
      }
      out.add_losses(elbo, first, size, row_loss(elbo, log_likelihood, targets.mass, Vec(0.f)), sums[part]);
    });
  });
  return sums;
}

}  // namespace mf::MF_ISA
