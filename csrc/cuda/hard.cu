// The loss for hard targets, its gradient and its votes, from one read of the logits. For a label j:
//
//   ln P(j) from  A = sum over j's sources of s[y, j] exp(z[y])  /  sum of exp(z)
//   d loss / d z[y] = kept (softmax(z)[y] - share[y]),  times the row's scale
//
// A group of lanes holds its row in shared memory, takes the sums, and writes a multiple of the softmax. The
// share is 0 but for the label's few sources, which are then written again in full, so that each is rounded
// once. A column that spans the row goes along with both sweeps instead. A longer row is split over blocks.
//
// The one kernel serves both passes. It also takes soft targets that mix two labels, as mixup's do. For any
// other soft or smoothed target of a loss module it only saves the sums and the votes, for smoothed.cu.
#include "../maths/learning.h"
#include "batch.h"
#include "logits.h"
#include "stretches.h"
#include "tallies.h"

namespace mf::gpu {
namespace {

template <int kCount, class Body>
MF_DEVICE void each_of(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

struct Source {
  int y;
  float z, cell;
};

// One of a row's labels.
struct Label {
  Range column{};  // empty where there is no label
  Range places{};  // the part of it whose sources lie in the stretch at hand
  bool spans = false;
  Source first{};  // this lane's, fetched while the row is on its way
  float weight = 0.f;
  float column_shift = 0.f, share_scale = 0.f;
};

// kSpanning is whether any column may have every class. Without it the sweeps need fewer registers.
template <class Logits, bool kSpanning, int kLabels>
class HardRow {
  using T = typename Logits::Element;

  const Pass& pass_;
  const Elbo& elbo_;
  const Layout& support_;
  Group group_;
  Row row_;
  Range stretch_;
  Logits logits_;
  Cells cells_;
  Label labels_[kLabels];
  RowSums<kLabels> sums_;

  MF_DEVICE Source fetch(int place) const {
    int y = __ldg(support_.source + place);
    return {y, logits_.at(y - stretch_.begin), cells_.at[place]};
  }

  template <class Body>
  MF_DEVICE void each_source(const Label& label, Body body) const {
    int place = label.places.begin + group_.lane;
    if (place < label.places.end) body(place, label.first);
    each_fetched<2>(
        place + group_.lanes, label.places.end, group_.lanes, [&](int i) { return fetch(i); }, body);
  }

  template <int kCount>
  MF_DEVICE Floats<kCount> spanning_cells(const Label& label, int first) const {
    return cells_.template run<kCount>(label.places.begin + first);
  }

  MF_DEVICE void sum_stretch(bool live, bool votes) {
    each_of<kLabels>([&](int i) {
      Label& label = labels_[i];
      auto from = [&](int y) { return first_from(support_, label.column.begin, label.column.end, y); };
      label.places = pass_.grid.splits > 1 ? Range{from(stretch_.begin), from(stretch_.end)} : label.column;
      int place = label.places.begin + group_.lane;
      if (place < label.places.end && (!label.spans || pass_.tallies)) label.first = fetch(place);
    });
    sums_ = {};
    if (live)
      sums_ = sum_row<kLabels>(logits_, stretch_.begin, votes, [&](int first, auto terms, auto& emitted) {
        each_of<kLabels>([&](int i) {
          if (!kSpanning || !labels_[i].spans) return;
          auto s = spanning_cells<terms.kCount>(labels_[i], first);
          each_of<terms.kCount>([&](int k) { emitted[i] += s[k] * terms[k]; });
        });
      });
    else logits_.skip();
    sums_.agree(group_);
    each_of<kLabels>([&](int i) {
      if (labels_[i].spans) return;
      each_source(labels_[i], [&](int, Source source) {
        sums_.emitted[i] += cells_.s(source.cell) * fast_exp(source.z - sums_.shift);
      });
    });
    sums_.add_up(group_);
  }

  MF_DEVICE void sum_whole_row(bool live, bool votes) {
    Stretches<kLabels> stretches(pass_, row_);
#pragma unroll 1
    for (int split = own_split();;) {
      sum_stretch(live, votes);
      if (!Logits::kSplits || pass_.grid.splits == 1 || !live) return;
      stretches.publish(split, sums_);
      RowSums<kLabels> whole;
      int missing = stretches.gather(whole);
      if (missing == kNoClass && split == own_split()) return void(sums_ = whole);
      split = missing == kNoClass ? own_split() : missing;
      stretch_ = stretch_of(pass_.grid, support_, split);
      logits_ = Logits(pass_, row_, stretch_, group_);
    }
  }

  // A column's sum. One too small for float32 is taken again, over the whole column and in log space.
  MF_DEVICE LogSum<float> column_sum(Label& label, float emitted) {
    bool faint = label.column.size() > 0 && emitted < kLinearLimit;
    if (!group_.any_nearby(faint)) return {0.f, emitted};
    LogSum<float> exact;
#pragma unroll 1
    for (int place = label.column.begin + group_.lane; faint && place < label.column.end;
         place += group_.lanes) {
      Source source = fetch(place);
      exact = merge(exact, log_term((source.z - sums_.shift) + cells_.log_s(source.cell)));
    }
    exact = group_.reduce(exact, Merge{});
    if (!faint) return {0.f, emitted};
    if (int place = label.places.begin + group_.lane; label.spans && place < label.places.end)
      label.first = fetch(place);
    label.spans = false;
    return exact;
  }

  MF_DEVICE float share_of(const Label& label, float shifted, float cell) const {
    if (label.column_shift == 0) return scaled_exp(label.share_scale * cells_.s(cell), shifted);
    return scaled_exp(label.share_scale, (shifted + cells_.log_s(cell)) - label.column_shift);
  }

  // The root of exp(z - shift) is taken twice, since a large share_scale may make up for a tiny term.
  MF_DEVICE void write_row(T* gradient, float softmax_scale) {
    logits_.write(gradient, [&](int first, auto z) {
      decltype(z) factor;
      each_of<z.kCount>([&](int k) { factor[k] = softmax_scale; });
      each_of<kLabels>([&](int i) {
        if (!kSpanning || !labels_[i].spans) return;
        auto s = spanning_cells<z.kCount>(labels_[i], first);
        each_of<z.kCount>([&](int k) { factor[k] -= labels_[i].share_scale * s[k]; });
      });
      each_of<z.kCount>([&](int k) {
        float shifted = z[k] - sums_.shift;
        z[k] = kSpanning ? scaled_exp(factor[k], shifted) : factor[k] * fast_exp(shifted);
      });
      return z;
    });
  }

  MF_DEVICE void write_sources(T* gradient, float softmax_scale, float* tallies) const {
    each_of<kLabels>([&](int i) {
      const Label &label = labels_[i], &other = labels_[kLabels - 1 - i];
      if (label.spans && !tallies) return;
      each_source(label, [&](int place, Source source) {
        float shifted = source.z - sums_.shift, share = share_of(label, shifted, source.cell);
        if (tallies) atomicAdd(tallies + __ldg(support_.cell + place), -share);
        if (!gradient || label.spans) return;
        if (kLabels == 2) {
          int there = first_from(support_, other.column.begin, other.column.end, source.y);
          if (there < other.column.end && __ldg(support_.source + there) == source.y) {
            if (i == 1 && !other.spans) return;  // the first label has written it
            share += share_of(other, shifted, cells_.at[there]);
          }
        }
        gradient[logits_.offset(source.y - stretch_.begin)] = T(softmax_scale * fast_exp(shifted) - share);
      });
    });
  }

 public:
  MF_DEVICE HardRow(const Pass& pass, Group group, Row row)
      : pass_(pass),
        elbo_(pass.elbo),
        support_(elbo_.model.transition.support),
        group_(group),
        row_(row),
        stretch_(stretch_of(pass.grid, support_, own_split())),
        logits_(pass, row, stretch_, group),
        cells_(pass, row) {}

  MF_DEVICE void run(const Batch& batch, Losses& losses, Tallies& tallies) {
    const Target& target = elbo_.target;
    bool leads = group_.lane == 0 && own_split() == 0 && row_.present;
    SoftRow given{label_of(elbo_, row_, leads && pass_.result), kSkipped, 1.f};
    await_previous();
    if (kLabels == 2 && row_.present) given = pass_.saved.soft_rows[row_.index];
    bool live = given.heaviest != kSkipped, sums_only = is_smoothed(pass_);
    each_of<kLabels>([&](int i) {
      int32_t j = i == 0 ? given.heaviest : given.other;
      if (j == kSkipped) return;
      Label& label = labels_[i];
      label.column = range_of(support_.column_start, j);
      label.spans = kSpanning && label.column.size() == support_.classes;
      label.weight = class_weight(target, j) * (kLabels == 2 ? read(target.soft, row_.index, j) : 1.f);
    });
    int64_t voter = pass_.result && row_.present ? voter_of(elbo_, row_) : -1;
    sum_whole_row(live, voter >= 0);

    Likelihoods likelihoods(pass_);
    bool writes = !sums_only && row_.present && batch.writes_gradient();
    float scale = live && (writes || pass_.tallies) ? batch.scale(row_) : 0.f;
    float log_likelihood = 0.f, kept = 0.f;
    each_of<kLabels>([&](int i) {
      Label& label = labels_[i];
      LogSum<float> emitted = column_sum(label, sums_.emitted[i]);
      Likelihood<float> l{};
      if (label.column.size() > 0) l = likelihoods.of(sums_.sum, emitted);
      if (i == 0 && leads && voter >= 0)
        pass_.saved.votes[voter] =
            live ? vote_of(given.heaviest, sums_.top, given.share, sums_.sum, l) : Vote{};
      log_likelihood += weighted(label.weight, l.log), kept += label.weight * l.kept;
      label.column_shift = emitted.shift;
      label.share_scale = scale * label.weight * (l.kept * inverse_or_zero(emitted.sum));
      if (kLabels == 1 && leads)
        tallies.add_totals(-scale * label.weight * l.leak_slope, scale * label.weight);
    });
    if (sums_only) {
      if (leads) saved_shift(pass_, row_) = sums_.shift, saved_sum(pass_, row_) = sums_.sum;
      return;
    }
    losses.add(group_, row_, log_likelihood, mass_of(target, given.heaviest));

    T* gradient = writes ? Logits::gradient(pass_, row_, stretch_) : nullptr;
    float softmax_scale = live ? scale * (kept / sums_.sum) : 0.f;
    if (writes && live) write_row(gradient, softmax_scale);
    else if (writes) logits_.write_zeros(gradient);
    group_.sync();
    float* cells = kLabels == 1 ? tallies.cells(row_) : nullptr;
    if (gradient || cells) write_sources(gradient, softmax_scale, cells);
    tallies.end_row(group_, row_);
  }
};

// What every backward pass does, even one that was guessed right.
MF_DEVICE void learn(const Pass& pass) {
  const Layout& support = pass.elbo.model.transition.support;
  int64_t thread = (int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread == 0 && pass.guess) pass.guess->update(load(pass.grad_output));
  if (!pass.evidence.sums) return;
  Floats<kTotals> totals{};
#pragma unroll 1
  for (int64_t i = thread; i * pass.elbo.voter_stride < pass.elbo.model.rows;
       i += int64_t(gridDim.x) * gridDim.y * blockDim.x)
    count(
        Vote(pass.saved.votes[i]), support, pass.evidence, [](float* sum, float x) { atomicAdd(sum, x); },
        totals);
  Group warp(kWarp);
  totals = warp.sum(totals);
  if (warp.lane != 0) return;
  each_of<kTotals>([&](int i) {
    if (totals[i] != 0) atomicAdd(totals_of(pass.evidence, support) + i, totals[i]);
  });
}

template <class Logits, bool kSpanning, int kLabels>
MF_KERNEL(kLabels == 2 || !Logits::kSplits ? 96
          : kSpanning                      ? 80
                                           : 72)
hard_kernel(const __grid_constant__ Pass pass) {
  if (!pass.result) {
    learn(pass);
    if (guessed_right(pass) || is_smoothed(pass) || !(pass.grad_logits.data || pass.tallies)) return;
    let_next_start();
  }
  Group group(pass.grid.lanes);
  Batch batch(pass);
  Losses losses(pass);
  Tallies tallies(pass);
  each_row(pass.grid, pass.elbo.model.rows, group, [&](Row row) {
    HardRow<Logits, kSpanning, kLabels>(pass, group, row).run(batch, losses, tallies);
  });
  if (is_smoothed(pass)) return batch.save();
  losses.finish(batch), tallies.finish();
}

}  // namespace

void hard(Queue queue, const Pass& pass) {
  const Model& model = pass.elbo.model;
  const Layout& support = model.transition.support;
  with_type(model.logits.dtype, [&](auto t) {
    using T = decltype(t);
    auto* kernel = model.pixels > 1                           ? hard_kernel<Pixel<T>, true, 1>
                   : pass.elbo.target.soft                    ? hard_kernel<Stretch<T>, true, 2>
                   : support.widest_column == support.classes ? hard_kernel<Stretch<T>, true, 1>
                                                              : hard_kernel<Stretch<T>, false, 1>;
    // It starts early only after a launch of ours, which has waited for whatever wrote the inputs.
    launch_tiles(kernel, queue, pass,
                 pass.result && (pass.surveyed || !model.transition.normalised) ? kEarly : kInTurn,
                 model.pixels == 1);
  });
}

}  // namespace mf::gpu
