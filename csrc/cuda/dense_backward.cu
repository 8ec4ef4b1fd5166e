// The gradients of any weighted sum of the ln P(j). With g[j] the gradient in ln P(j):
//
//   d / d z[y] = sum over y's cells [y, j] of g[j] kept[j] share[y, j]  -  softmax(z)[y] sum of g[j] kept[j]
//
// A group goes over its row twice. By label, it leaves each one's factors in the scratch; by true class, it
// gathers them. So each gradient is written once and in a fixed order, and only the tallies are atomic.
#include "dense.h"
#include "tallies.h"

namespace mf::gpu {
namespace {

// A group's scratch: [planes, classes].
struct Planes {
  float *column_shift, *share_scale, *vote_weight;
};

template <class T>
class DenseRow {
  const Backward& work_;
  const Elbo& elbo_;
  const Support& support_;
  Group group_;
  Row row_;
  int32_t label_;
  Planes planes_;
  Emissions<T> term_;
  float sum_;

  // One over the sum of the targets, so that an unnormalised target still counts as one sample.
  MF_DEVICE float sample_unit() const {
    if (!elbo_.learns || elbo_.target.labels) return 1.f;
    LongSum own = 0;
    for (int j = group_.lane; j < support_.classes; j += group_.lanes)
      own += max(0.f, read(elbo_.target.soft, row_.index, j));
    float sum = group_.sum(float(own));
    return sum < kInfinity ? inverse_or_zero(sum) : 0.f;
  }

 public:
  MF_DEVICE DenseRow(const Backward& work, Group group, Row row)
      : work_(work),
        elbo_(work.elbo),
        support_(elbo_.model.transition.support),
        group_(group),
        row_(row),
        label_(label_of(elbo_, row)) {
    const Model& model = elbo_.model;
    int64_t classes = support_.classes, slot = int64_t(blockIdx.x) * work.grid.height + group.index;
    float* own = work.scratch + slot * work.planes * classes;
    planes_ = {own, own + classes, own + 2 * classes};
    term_ = {row_of<T>(model.logits, row.index), support_.source, log_s_of(work.saved, model.transition, row),
             field(work.saved, model, Saved::kShift, row)};
    sum_ = field(work.saved, model, Saved::kSum, row);
  }

  // Returns the sum of g[j] kept[j].
  MF_DEVICE float by_label(const Likelihoods& likelihoods, float scale,
                           Floats<kEvidenceTotals>& totals) const {
    const Target& target = elbo_.target;
    float unit = sample_unit();
    LongSum kept = 0, leak = 0;
    each_item(support_, group_, label_ != kSkipped, [&](Item j) {
      LogSum<float> emitted = sum_column(support_, j, group_, term_);
      if (!j.live()) return;
      Likelihood<float> l = likelihoods.of(sum_, emitted);
      float slope;
      if (is_product(elbo_)) {
        slope = load(work_.upstream + row_.index * work_.upstream_stride + j.index);
      } else {
        float t = given(target, row_, label_, j.index);
        slope = -scale * label_weight(target, j.index, t, float(support_.classes));
        if (elbo_.learns)
          planes_.vote_weight[j.index] = t > 0 ? count_samples(weighted(unit, t), sum_, l, totals) : 0.f;
        if (work_.target_gradient.data)
          write(work_.target_gradient, row_.index, j.index, target_gradient(target, j.index, scale, l.log));
      }
      planes_.column_shift[j.index] = emitted.shift;
      planes_.share_scale[j.index] = slope * (l.kept * inverse_or_zero(emitted.sum));
      kept += slope * l.kept, leak += slope * l.leak_slope;
    });
    if (!elbo_.learns && label_ != kSkipped) {
      totals[kLeakGradient] += float(leak);
      if (group_.lane == 0) totals[kStructureGradient] += scale * mass_of(target, label_);
    }
    return group_.sum(float(kept));
  }

  MF_DEVICE void by_class(float kept, float* tallies) const {
    struct Cell {
      float shifted, share, vote_weight;
    };
    float inverse = 1.f / sum_;
    auto fetch = [&](int y, int cell) {
      int j = __ldg(support_.label_of + cell);
      float shifted = load(term_.logits + y) - term_.shift;
      float log_term = shifted + load(term_.log_s + __ldg(support_.place + cell));
      return Cell{shifted, scaled_exp(planes_.share_scale[j], log_term - planes_.column_shift[j]),
                  elbo_.learns ? planes_.vote_weight[j] : 0.f};
    };
    auto use = [&](int cell, Cell c) {
      float part = elbo_.learns ? c.vote_weight * vote(fast_exp(c.shifted) * inverse) : c.share;
      tally(tallies, elbo_.learns, part, [&] { return cell; });
      return c.share;
    };
    each_item(support_, group_, label_ != kSkipped, [&](Item y) {
      float posterior = fold<float>(support_.row_start, y, group_, Add{}, fetch, use);
      if (!work_.logits_gradient.data || !y.exists || !row_.present) return;
      float gradient = 0.f;
      if (y.live())
        gradient = posterior - kept * inverse * fast_exp(load(term_.logits + y.index) - term_.shift);
      row_of<T>(work_.logits_gradient, row_.index)[y.index] = T(gradient);
    });
  }
};

template <class T>
MF_KERNEL(96)
dense_backward_kernel(const __grid_constant__ Backward work) {
  const Model& model = work.elbo.model;
  Group group(work.grid.lanes);
  Likelihoods likelihoods(work.saved, model.transition.support);
  Upstream upstream(work);
  Tallies tallies(work);

  each_row(work.grid, model.rows, group, [&](Row row) {
    DenseRow<T> own(work, group, row);
    float kept = own.by_label(likelihoods, upstream.of(row), tallies.totals);
    group.sync();
    own.by_class(kept, tallies.cells(row));
    group.sync();  // the next row has the same scratch
    tallies.end_row(group, row);
  });
  tallies.finish();
}

}  // namespace

void dense_backward(Queue queue, const Backward& work) {
  with_type(work.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(dense_backward_kernel<decltype(t)>, queue, work); });
}

}  // namespace mf::gpu
