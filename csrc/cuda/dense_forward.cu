// ln P(j) for every label j: the transition product, or summed with weights, the loss for soft or smoothed
// targets under a theta.
//
// A group streams its rows once for the softmax's sums. Its lanes then take a label each, and gather the
// sources from the cache, so the product needs no memory of its own.
#include "batch.h"
#include "row_sums.h"
#include "stack.h"

namespace mf::gpu {
namespace {

template <class T>
MF_DEVICE void save_sums(const Pass& work, Group group, Row row) {
  const Model& model = work.elbo.model;
  int size = row.present ? int(model.transition.support.classes) : 0;
  Stream<T> stream(row_of<T>(model.logits, row.index), size, group, work.grid.depth);
  RowSums<1> sums;
  if (label_of(work.elbo, row, group.lane == 0) != kSkipped)
    sums = sum_row<1>(stream, 0, false, [](int, auto, auto&) {});
  else stream.skip();
  sums.agree(group);
  sums.sum = group.sum(sums.sum);
  await_previous();
  if (group.lane != 0 || !row.present) return;
  saved_shift(work, row) = sums.shift;
  saved_sum(work, row) = sums.sum;
}

// Each row's weighted sum of ln P(j). False if a likelihood was too faint for it.
template <class T>
MF_DEVICE bool sum_stack(const Pass& work, Group group, int64_t first, Stacked& sums) {
  const Elbo& elbo = work.elbo;
  const Layout& support = elbo.model.transition.support;
  Stack<T> stack(work, first);
  Leak leak = Likelihoods(work).leak();
  LongSum totals[kStack] = {};
  float classes = float(int(support.classes));
  bool faint = false;
  each_item(all_classes(support), group, true, [&](Item j) {
    Stacked targets{};
    if (j.exists && !is_product(elbo)) targets = stack.given(elbo.target, elbo.target.soft, j.index);
    Stacked emitted = stack.emitted(j, group);
    if (!j.exists) return;
    Stacked logs;
    each_level([&](int level) {
      float likelihood = leak.mixed(emitted[level]);
      faint |= is_faint(likelihood), logs[level] = fast_log(likelihood);
    });
    if (is_product(elbo))
      return each_level([&](int level) {
        if (stack.live(level)) work.result[(first + level) * support.classes + j.index] = logs[level];
      });
    Stacked weights = label_weights(elbo.target, j.index, targets, classes);
    each_level([&](int level) { totals[level] += weights[level] * logs[level]; });
  });
  each_level([&](int level) { sums[level] = stack.live(level) ? float(totals[level]) : 0.f; });
  sums = group.sum(sums);
  return !group.any_nearby(faint);
}

template <class T>
MF_DEVICE float sum_one_row(const Pass& work, Group group, Row row, int32_t label) {
  const Elbo& elbo = work.elbo;
  const Model& model = elbo.model;
  const Layout& support = model.transition.support;
  Likelihoods likelihoods(work);
  bool live = label != kSkipped;
  float sum = live ? saved_sum(work, row) : 0.f;
  Emissions<T> term{row_of<T>(model.logits, row.index), support.source, Cells(work, row).at,
                    live ? saved_shift(work, row) : 0.f};
  LongSum total = 0;
  each_item(all_classes(support), group, live, [&](Item j) {
    LogSum<float> emitted = sum_column(support, j, group, term);
    if (!j.live()) return;
    float log_likelihood = likelihoods.of(sum, emitted).log;
    if (is_product(elbo)) {
      work.result[row.index * support.classes + j.index] = log_likelihood;
    } else {
      float target = given(elbo.target, row, label, j.index);
      total += weighted(label_weight(elbo.target, j.index, target, float(support.classes)), log_likelihood);
    }
  });
  return group.sum(float(total));
}

template <class T>
MF_KERNEL(128)
dense_forward_kernel(const __grid_constant__ Pass work) {
  const Grid& grid = work.grid;
  int64_t rows = work.elbo.model.rows;
  Group group(grid.lanes), on_row(grid.lanes / grid.stack);
  Batch batch(work);
  Losses losses(work);

  each_tile(grid.height * grid.stack, rows, [&](int64_t first) {
    save_sums<T>(work, on_row, row_at(first + on_row.index, rows));
    group.sync();
    first += group.index * grid.stack;
    Stacked sums{};
    bool summed = grid.stack == kStack && sum_stack<T>(work, group, first, sums);
#pragma unroll 1
    for (int level = 0; level < grid.stack; ++level) {
      Row row = row_at(first + level, rows);
      int32_t label = label_of(work.elbo, row);
      float sum = summed ? sums[0] : sum_one_row<T>(work, group, row, label);
      sums = {sums[1], sums[2], sums[3]};  // registers cannot be indexed
      if (!is_product(work.elbo)) losses.add(group, row, sum, mass_of(work.elbo.target, label));
    }
  });
  losses.finish(batch);
}

}  // namespace

void dense_forward(Queue queue, const Pass& work) {
  with_type(work.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(dense_forward_kernel<decltype(t)>, queue, work, kEarly, true); });
}

}  // namespace mf::gpu
