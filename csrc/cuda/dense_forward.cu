// ln P(j) for every label j: the transition product, or summed with weights, the loss for soft or smoothed
// targets.
//
// A group streams its row once for the softmax's sums. Its lanes then take a label each, and gather the
// sources from the cache, so the product needs no memory of its own.
#include "dense.h"
#include "losses.h"
#include "row_sums.h"

namespace mf::gpu {
namespace {

template <class T>
MF_KERNEL(72)
dense_forward_kernel(const __grid_constant__ Forward work) {
  const Elbo& elbo = work.elbo;
  const Model& model = elbo.model;
  const Support& support = model.transition.support;
  Group group(work.grid.lanes);
  Likelihoods likelihoods(work.saved, support);
  Losses losses(work);

  each_row(work.grid, model.rows, group, [&](Row row) {
    const T* logits = row_of<T>(model.logits, row.index);
    Stream<T> stream(logits, row.present ? int(support.classes) : 0, group, work.grid.depth);
    int32_t label = label_of(elbo, row, group.lane == 0);
    RowSums sums;
    if (label != kSkipped) sums = sum_row(stream, group, nullptr);
    sums.agree(group);
    sums.sum = group.sum(sums.sum);
    if (group.lane == 0 && row.present) {
      field(work.saved, model, Saved::kShift, row) = sums.shift;
      field(work.saved, model, Saved::kSum, row) = sums.sum;
    }

    Emissions<T> term{logits, support.source, log_s_of(work.saved, model.transition, row), sums.shift};
    LongSum total = 0;
    each_item(support, group, label != kSkipped, [&](Item j) {
      LogSum<float> emitted = sum_column(support, j, group, term);
      if (!j.live()) return;
      float log_likelihood = likelihoods.of(sums.sum, emitted).log;
      if (is_product(elbo)) {
        work.result[row.index * support.classes + j.index] = log_likelihood;
      } else {
        float target = given(elbo.target, row, label, j.index);
        total += weighted(label_weight(elbo.target, j.index, target, float(support.classes)), log_likelihood);
      }
    });
    if (!is_product(elbo)) losses.add(group, row, group.sum(float(total)), mass_of(elbo.target, label));
  });
  losses.finish();
}

}  // namespace

void dense_forward(Queue queue, const Forward& work) {
  with_type(work.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(dense_forward_kernel<decltype(t)>, queue, work); });
}

}  // namespace mf::gpu
