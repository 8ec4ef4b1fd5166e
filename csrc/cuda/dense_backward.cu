// The gradients of any weighted sum of the ln P(j). With g[j] the gradient in ln P(j):
//
//   d / d z[y] = sum over y's cells [y, j] of g[j] kept[j] share[y, j]  -  softmax(z)[y] sum of g[j] kept[j]
//
// A group goes over its rows twice. By label, it leaves each one's factors in the scratch; by true class, it
// gathers them. So each gradient is written once and in a fixed order, and only the tallies are atomic.
#include "stack.h"
#include "tallies.h"

namespace mf::gpu {
namespace {

MF_DEVICE float* scratch_of(const Backward& work, Group group) {
  int64_t slot = int64_t(blockIdx.x) * work.grid.height + group.index;
  return work.scratch + slot * work.planes * work.elbo.model.transition.support.classes;
}

// One over the sum of a row's targets, so that an unnormalised target still counts as one sample.
MF_DEVICE float sample_unit(const Elbo& elbo, Group group, Row row) {
  if (!elbo.learns || elbo.target.labels) return 1.f;
  LongSum own = 0;
  each_fetched<4>(
      group.lane, int(elbo.model.transition.support.classes), group.lanes,
      [&](int j) { return read(elbo.target.soft, row.index, j); }, [&](int, float t) { own += max(0.f, t); });
  float sum = group.sum(float(own));
  return sum < kInfinity ? inverse_or_zero(sum) : 0.f;
}

// A stack of rows. The scratch is [classes, kStack], and holds each label's g[j] kept[j] / A[j].
template <class T>
class DenseStack {
  const Backward& work_;
  const Elbo& elbo_;
  const Layout& support_;
  Group group_;
  Stack<T> stack_;
  uint4* factors_;
  Stacked unit_, kept_;

  // The votes of the rows for a cell, from their softmax of its true class.
  MF_DEVICE float votes(Stacked softmax, int j) const {
    Stacked targets = stack_.given(elbo_.target, elbo_.target.soft, j);
    float sum = 0.f;
    each_level([&](int level) {
      if (targets[level] > 0) sum += weighted(unit_[level], targets[level]) * vote(softmax[level]);
    });
    return sum;
  }

 public:
  MF_DEVICE DenseStack(const Backward& work, Group group, int64_t first)
      : work_(work),
        elbo_(work.elbo),
        support_(elbo_.model.transition.support),
        group_(group),
        stack_(elbo_, work.saved, first),
        factors_(reinterpret_cast<uint4*>(scratch_of(work, group))) {
    each_level([&](int level) { unit_[level] = sample_unit(elbo_, group, stack_.row(level)); });
  }

  // False, with the totals as they were, if a likelihood was too faint for it.
  MF_DEVICE bool by_label(const Leak& leak, const GradOutput& grad_output, Floats<kEvidenceTotals>& totals) {
    const Target& target = elbo_.target;
    bool product = is_product(elbo_), faint = false;
    Matrix dense = target.soft;
    if (product) dense = {const_cast<float*>(work_.grad_output), Dtype::kFloat32, work_.grad_output_stride};
    Stacked scale;  // from a label's weight, or a product's grad_output, to g[j]
    each_level([&](int level) { scale[level] = product ? 1.f : -grad_output.of(stack_.row(level)); });
    float classes = float(int(support_.classes));
    LongSum kept[kStack] = {}, leak_slopes = 0;
    Floats<kEvidenceTotals> own{};

    each_item(support_, group_, true, [&](Item j) {
      Stacked given{}, factors;
      if (j.exists) given = stack_.given(target, dense, j.index);
      Stacked emitted = stack_.emitted(j, group_);
      if (!j.exists) return;
      Stacked slopes = given, likelihoods;
      if (!product) slopes = label_weights(target, j.index, given, classes);
      float leak_slope = 0.f, most_given = 0.f;
      each_level([&](int level) {
        float likelihood = likelihoods[level] = leak.mixed(emitted[level]),
              inverse = fast_inverse(likelihood);
        float ratio = stack_.live(level) ? slopes[level] * scale[level] * inverse : 0.f;
        faint |= is_faint(likelihood), most_given = fmaxf(most_given, given[level]);
        factors[level] = ratio * leak.keep;
        kept[level] += factors[level] * emitted[level];
        leak_slope += ratio * (leak.uniform - emitted[level]);
      });
      if (elbo_.learns && most_given > 0)
        each_level([&](int level) {
          float kept = leak.keep * emitted[level] * fast_inverse(likelihoods[level]);
          float weight = stack_.live(level) && given[level] > 0 ? weighted(unit_[level], given[level]) : 0.f;
          count_samples(weight, fast_inverse(stack_.inverse[level]), {0.f, kept, 0.f}, own);
        });
      if (work_.target_gradient.data)
        each_level([&](int level) {
          if (stack_.live(level))
            write(work_.target_gradient, stack_.row(level).index, j.index,
                  target_gradient(target, j.index, -scale[level], fast_log(likelihoods[level])));
        });
      leak_slopes += leak_slope;
      factors_[j.index] = bits_as<uint4>(factors);
    });
    each_level([&](int level) { kept_[level] = float(kept[level]); });
    kept_ = group_.sum(kept_);
    if (group_.any_nearby(faint)) return false;

    if (!elbo_.learns) {
      own[kLeakGradient] = float(leak_slopes);
      if (group_.lane == 0)
        each_level([&](int level) {
          if (stack_.live(level))
            own[kStructureGradient] -= scale[level] * mass_of(target, stack_.label[level]);
        });
    }
    totals = totals + own;
    return true;
  }

  MF_DEVICE void by_class(float* tallies) const {
    struct TrueClass {
      Stacked softmax;
      bool tallied;
    };
    struct Cell {
      int j;
      float log_s;
      uint4 factors;
    };
    auto fetch = [&](int, int cell) {
      int j = __ldg(support_.label_of + cell);
      return Cell{j, load(work_.saved.log_s + __ldg(support_.place + cell)), factors_[j]};
    };
    each_item(support_, group_, true, [&](Item y) {
      auto true_class = [&](int index) {
        auto z = stack_.fetch(index);
        TrueClass of;
        float top = 0.f;
        each_level([&](int level) {
          of.softmax[level] = stack_.live(level) ? stack_.term(z, level) * stack_.inverse[level] : 0.f;
          top = fmaxf(top, of.softmax[level]);
        });
        of.tallied = tallies && (!elbo_.learns || vote(top) > kTiny);
        return of;
      };
      auto use = [&](const TrueClass& of, int cell, Cell c) {
        Stacked slopes = bits_as<Stacked>(c.factors);
        float s = fast_exp(c.log_s), share = 0.f;
        each_level([&](int level) { share += of.softmax[level] * (slopes[level] *= s); });
        if (of.tallied)
          tally(tallies, elbo_.learns, elbo_.learns ? votes(of.softmax, c.j) : share, [&] { return cell; });
        return slopes;
      };
      TrueClass own = true_class(y.exists ? y.index : 0);
      Stacked slopes = fold_with<Stacked, kCellsInFlight>(support_.row_start, y, group_, Add{}, own,
                                                          true_class, fetch, use);
      if (!work_.logits_gradient.data || !y.exists) return;
      each_level([&](int level) {
        Row row = stack_.row(level);
        if (row.present)
          row_of<T>(work_.logits_gradient, row.index)[y.index] =
              T(own.softmax[level] * (slopes[level] - kept_[level]));
      });
    });
  }
};

// The scratch of a single row: [planes, classes].
struct Planes {
  float *column_shift, *share_scale, *vote_weight;
};

template <class T>
class DenseRow {
  const Backward& work_;
  const Elbo& elbo_;
  const Layout& support_;
  Group group_;
  Row row_;
  int32_t label_;
  Planes planes_;
  Emissions<T> term_;
  float sum_;

 public:
  MF_DEVICE DenseRow(const Backward& work, Group group, Row row)
      : work_(work),
        elbo_(work.elbo),
        support_(elbo_.model.transition.support),
        group_(group),
        row_(row),
        label_(label_of(elbo_, row)) {
    const Model& model = elbo_.model;
    int64_t classes = support_.classes;
    float* own = scratch_of(work, group);
    planes_ = {own, own + classes, own + 2 * classes};
    term_ = {row_of<T>(model.logits, row.index), support_.source, log_s_of(work.saved, model.transition, row),
             field(work.saved, model, Saved::kShift, row)};
    sum_ = field(work.saved, model, Saved::kSum, row);
  }

  // Returns the sum of g[j] kept[j].
  MF_DEVICE float by_label(const Likelihoods& likelihoods, float scale,
                           Floats<kEvidenceTotals>& totals) const {
    const Target& target = elbo_.target;
    float unit = sample_unit(elbo_, group_, row_);
    LongSum kept = 0, leak = 0;
    each_item(support_, group_, label_ != kSkipped, [&](Item j) {
      LogSum<float> emitted = sum_column(support_, j, group_, term_);
      if (!j.live()) return;
      Likelihood<float> l = likelihoods.of(sum_, emitted);
      float slope;
      if (is_product(elbo_)) {
        slope = load(work_.grad_output + row_.index * work_.grad_output_stride + j.index);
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
MF_KERNEL(128)
dense_backward_kernel(const __grid_constant__ Backward work) {
  const Model& model = work.elbo.model;
  Group group(work.grid.lanes);
  Likelihoods likelihoods(work.saved, model.transition.support);
  GradOutput grad_output(work);
  Tallies tallies(work);
  let_next_start();

  each_tile(work.grid.height * work.grid.stack, model.rows, [&](int64_t first) {
    first += group.index * work.grid.stack;
    if (work.grid.stack == kStack) {
      DenseStack<T> own(work, group, first);
      bool fits = own.by_label(likelihoods.leak(), grad_output, tallies.totals);
      group.sync();
      if (fits) {
        own.by_class(tallies.cells({first, true}));
        return group.sync();  // the next rows have the same scratch
      }
    }
#pragma unroll 1
    for (int level = 0; level < work.grid.stack; ++level) {
      Row row = row_at(first + level, model.rows);
      DenseRow<T> own(work, group, row);
      float kept = own.by_label(likelihoods, grad_output.of(row), tallies.totals);
      group.sync();
      own.by_class(kept, tallies.cells(row));
      group.sync();
      tallies.end_row(group, row);
    }
  });
  tallies.finish();
}

}  // namespace

void dense_backward(Queue queue, const Backward& work) {
  with_type(work.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(dense_backward_kernel<decltype(t)>, queue, work); });
}

}  // namespace mf::gpu
