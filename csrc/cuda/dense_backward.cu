// The gradients of any weighted sum of the ln P(j). With g[j] the gradient in ln P(j):
//
//   d / d z[y] = sum over y's cells [y, j] of g[j] kept[j] share[y, j]  -  softmax(z)[y] sum of g[j] kept[j]
//
// A group goes over its rows twice. By label, it leaves each one's factors in the scratch; by true class, it
// gathers them. So each gradient is written once and in a fixed order, and only the tallies are atomic.
#include "batch.h"
#include "stack.h"
#include "tallies.h"

namespace mf::gpu {
namespace {

MF_DEVICE float* scratch_of(const Pass& work, Group group) {
  int64_t slot = int64_t(blockIdx.y) * work.grid.height + group.index;
  return work.scratch + slot * work.planes * work.elbo.model.transition.support.classes;
}

// A stack of rows. The scratch is [classes, kStack], and holds each label's g[j] kept[j] / A[j].
template <class T>
class DenseStack {
  const Pass& work_;
  const Elbo& elbo_;
  const Layout& support_;
  Group group_;
  Stack<T> stack_;
  uint4* factors_;
  Stacked kept_;

 public:
  MF_DEVICE DenseStack(const Pass& work, Group group, int64_t first)
      : work_(work),
        elbo_(work.elbo),
        support_(elbo_.model.transition.support),
        group_(group),
        stack_(work, first),
        factors_(reinterpret_cast<uint4*>(scratch_of(work, group))) {}

  // False, with the totals as they were, if a likelihood was too faint for it.
  MF_DEVICE bool by_label(const Leak& leak, const Batch& batch, Tallies& tallies) {
    const Target& target = elbo_.target;
    bool product = is_product(elbo_), faint = false;
    Matrix dense = target.soft;
    if (product) dense = {const_cast<float*>(work_.grad_output), Dtype::kFloat32, work_.grad_output_stride};
    Stacked scale;  // from a label's weight, or a product's grad_output, to g[j]
    each_level([&](int level) { scale[level] = product ? 1.f : -batch.scale(stack_.row(level)); });
    float classes = float(int(support_.classes));
    LongSum kept[kStack] = {}, leak_slopes = 0;

    each_item(all_classes(support_), group_, true, [&](Item j) {
      Stacked given{}, factors;
      if (j.exists) given = stack_.given(target, dense, j.index);
      Stacked emitted = stack_.emitted(j, group_);
      if (!j.exists) return;
      Stacked grads = given, likelihoods;
      if (!product) grads = label_weights(target, j.index, given, classes);
      float leak_slope = 0.f;
      each_level([&](int level) {
        float likelihood = likelihoods[level] = leak.mixed(emitted[level]),
              inverse = fast_inverse(likelihood);
        float ratio = stack_.live(level) ? grads[level] * scale[level] * inverse : 0.f;
        faint |= is_faint(likelihood);
        factors[level] = ratio * leak.keep;
        kept[level] += factors[level] * emitted[level];
        leak_slope += ratio * (leak.uniform - emitted[level]);
      });
      if (work_.grad_target.data)
        each_level([&](int level) {
          if (stack_.live(level))
            write(work_.grad_target, stack_.row(level).index, j.index,
                  target_gradient(target, j.index, -scale[level], fast_log(likelihoods[level])));
        });
      leak_slopes += leak_slope;
      factors_[j.index] = bits_as<uint4>(factors);
    });
    each_level([&](int level) { kept_[level] = float(kept[level]); });
    kept_ = group_.sum(kept_);
    if (group_.any_nearby(faint)) return false;

    float structure = 0.f;
    each_level([&](int level) {
      if (stack_.live(level)) structure -= scale[level] * mass_of(target, stack_.label[level]);
    });
    tallies.add_totals(float(leak_slopes), group_.lane == 0 ? structure : 0.f);
    return true;
  }

  MF_DEVICE void by_class(float* tallies) const {
    struct Cell {
      int j;
      float log_s;
      uint4 factors;
    };
    auto fetch = [&](int, int cell) {
      int j = __ldg(support_.label_of + cell);
      return Cell{j, load(work_.saved.log_s + __ldg(support_.place + cell)), factors_[j]};
    };
    each_item(all_classes(support_), group_, true, [&](Item y) {
      auto true_class = [&](int index) {
        auto z = stack_.fetch(index);
        Stacked softmax;
        each_level([&](int level) {
          softmax[level] = stack_.live(level) ? stack_.term(z, level) * stack_.inverse[level] : 0.f;
        });
        return softmax;
      };
      auto use = [&](const Stacked& softmax, int cell, Cell c) {
        Stacked grads = bits_as<Stacked>(c.factors);
        float s = fast_exp(c.log_s), share = 0.f;
        each_level([&](int level) { share += softmax[level] * (grads[level] *= s); });
        if (tallies) atomicAdd(tallies + cell, share);
        return grads;
      };
      Stacked own = true_class(y.exists ? y.index : 0);
      Stacked grads = fold_with<Stacked, kCellsInFlight>(support_.row_start, y, group_, Add{}, own,
                                                         true_class, fetch, use);
      if (!work_.grad_logits.data || !y.exists) return;
      each_level([&](int level) {
        Row row = stack_.row(level);
        if (row.present)
          row_of<T>(work_.grad_logits, row.index)[y.index] = T(own[level] * (grads[level] - kept_[level]));
      });
    });
  }
};

// The scratch of a single row: [planes, classes].
struct Planes {
  float *column_shift, *share_scale;
};

template <class T>
class DenseRow {
  const Pass& work_;
  const Elbo& elbo_;
  const Layout& support_;
  Group group_;
  Row row_;
  int32_t label_;
  Planes planes_;
  Emissions<T> term_;
  float sum_;

 public:
  MF_DEVICE DenseRow(const Pass& work, Group group, Row row)
      : work_(work),
        elbo_(work.elbo),
        support_(elbo_.model.transition.support),
        group_(group),
        row_(row),
        label_(label_of(elbo_, row)) {
    const Model& model = elbo_.model;
    int64_t classes = support_.classes;
    float* own = scratch_of(work, group);
    planes_ = {own, own + classes};
    term_ = {row_of<T>(model.logits, row.index), support_.source, Cells(work, row).at,
             saved_shift(work, row)};
    sum_ = saved_sum(work, row);
  }

  // Returns the sum of g[j] kept[j].
  MF_DEVICE float by_label(const Likelihoods& likelihoods, float scale, Tallies& tallies) const {
    const Target& target = elbo_.target;
    LongSum kept = 0, leak = 0;
    each_item(all_classes(support_), group_, label_ != kSkipped, [&](Item j) {
      LogSum<float> emitted = sum_column(support_, j, group_, term_);
      if (!j.live()) return;
      Likelihood<float> l = likelihoods.of(sum_, emitted);
      float slope;
      if (is_product(elbo_)) {
        slope = load(work_.grad_output + row_.index * work_.grad_output_stride + j.index);
      } else {
        float t = given(target, row_, label_, j.index);
        slope = -scale * label_weight(target, j.index, t, float(support_.classes));
        if (work_.grad_target.data)
          write(work_.grad_target, row_.index, j.index, target_gradient(target, j.index, scale, l.log));
      }
      planes_.column_shift[j.index] = emitted.shift;
      planes_.share_scale[j.index] = slope * (l.kept * inverse_or_zero(emitted.sum));
      kept += slope * l.kept, leak += slope * l.leak_slope;
    });
    if (label_ != kSkipped)
      tallies.add_totals(float(leak), group_.lane == 0 ? scale * mass_of(target, label_) : 0.f);
    return group_.sum(float(kept));
  }

  MF_DEVICE void by_class(float kept, float* tallies) const {
    float inverse = 1.f / sum_;
    auto fetch = [&](int y, int cell) {
      int j = __ldg(support_.label_of + cell);
      float shifted = load(term_.logits + y) - term_.shift;
      float log_term = shifted + load(term_.log_s + __ldg(support_.place + cell));
      return scaled_exp(planes_.share_scale[j], log_term - planes_.column_shift[j]);
    };
    auto use = [&](int cell, float share) {
      if (tallies) atomicAdd(tallies + cell, share);
      return share;
    };
    each_item(all_classes(support_), group_, label_ != kSkipped, [&](Item y) {
      float posterior = fold<float>(support_.row_start, y, group_, Add{}, fetch, use);
      if (!work_.grad_logits.data || !y.exists || !row_.present) return;
      float gradient = 0.f;
      if (y.live())
        gradient = posterior - kept * inverse * fast_exp(load(term_.logits + y.index) - term_.shift);
      row_of<T>(work_.grad_logits, row_.index)[y.index] = T(gradient);
    });
  }
};

template <class T>
MF_KERNEL(128)
dense_backward_kernel(const __grid_constant__ Pass work) {
  const Model& model = work.elbo.model;
  Group group(work.grid.lanes);
  Likelihoods likelihoods(work);
  Batch batch(work);
  Tallies tallies(work);
  let_next_start();

  each_tile(work.grid.height * work.grid.stack, model.rows, [&](int64_t first) {
    first += group.index * work.grid.stack;
    if (work.grid.stack == kStack) {
      DenseStack<T> own(work, group, first);
      bool fits = own.by_label(likelihoods.leak(), batch, tallies);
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
      float kept = own.by_label(likelihoods, batch.scale(row), tallies);
      group.sync();
      own.by_class(kept, tallies.cells(row));
      group.sync();
      tallies.end_row(group, row);
    }
  });
  tallies.finish();
}

}  // namespace

void dense_backward(Queue queue, const Pass& work) {
  with_type(work.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(dense_backward_kernel<decltype(t)>, queue, work); });
}

}  // namespace mf::gpu
