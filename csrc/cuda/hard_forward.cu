// The loss for hard targets:  ln P(j) from  sum over j's sources of s[y, j] exp(z[y])  /  sum of exp(z).
//
// A group of lanes streams each row, and then gathers the few sources of its label from the cache. A column
// that spans the row is summed in the stream instead. Where rows are too few to fill the card each is split
// over several blocks, and the last of them to finish takes the row on from there.
#include "losses.h"
#include "row_sums.h"

namespace mf::gpu {
namespace {

// Hands in the sums of this block's stretch. The last block of the row gets all of them, spread over its
// lanes, and the others get false.
MF_DEVICE bool join_stretches(const Forward& work, Group block, Row row, RowSums& sums) {
  int splits = work.grid.splits;
  float* stretches = stretches_of(work, row.index);
  sums.agree(block), sums.add_up(block);
  if (block.lane == 0) {
    float* own = stretches + blockIdx.y;
    own[0] = sums.shift, own[splits] = sums.sum, own[2 * splits] = sums.emitted;
  }
  if (!takes_last_ticket(work.scratch.tickets + 1 + row.index, splits)) return false;
  sums = {};
#pragma unroll 1
  for (int i = block.lane; i < splits; i += block.lanes)
    sums.absorb({__ldcg(stretches + i), __ldcg(stretches + splits + i), __ldcg(stretches + 2 * splits + i)});
  block.sync();  // Losses writes here next
  return true;
}

// kSpanning is whether any column has every class. Without it the stream needs fewer registers.
template <class T, bool kSpanning>
MF_KERNEL(kSpanning ? 80 : 64)
hard_forward_kernel(const __grid_constant__ Forward work) {
  const Model& model = work.elbo.model;
  const Layout& support = model.transition.support;
  Group group(work.grid.lanes);
  Range stretch = own_stretch(work.grid, support);
  Losses losses(work);
  if (kSpanning) await_previous();

  each_row(work.grid, model.rows, group, [&](Row row) {
    const T* logits = row_of<T>(model.logits, row.index);
    Stream<T> stream(logits + stretch.begin, row.present ? stretch.size() : 0, group, work.grid.depth);
    int32_t label = label_of(work.elbo, row, group.lane + blockIdx.y == 0);
    bool live = label != kSkipped;
    Range column = live ? range_of(support.column_start, label) : Range{};
    float mass = mass_of(work.elbo.target, label);
    const float* log_s = log_s_of(work.saved, model.transition, row);
    bool spans = kSpanning && column.size() == support.classes;

    RowSums sums;
    if (live) sums = sum_row(stream, group, spans ? log_s + column.begin + stretch.begin : nullptr);
    await_previous();  // so far, only a spanning column needed the normalised transition
    Likelihoods likelihoods(work.saved, support);
    if (work.grid.splits > 1 && !join_stretches(work, group, row, sums)) return;
    sums.agree(group);
    Emissions<T> term{logits, support.source, log_s, sums.shift};
    if (!spans)
      each_fetched<4>(column.begin + group.lane, column.end, group.lanes, term,
                      [&](int, float x) { sums.emitted += fast_exp(x); });
    sums.add_up(group);

    LogSum<float> emitted{0.f, sums.emitted};
    if (bool faint = live && emitted.sum < kLinearLimit; group.any_nearby(faint)) {
      LogSum<float> exact;
#pragma unroll 1
      for (int place = column.begin + group.lane; faint && place < column.end; place += group.lanes)
        exact = merge(exact, log_term(term(place)));
      exact = group.reduce(exact, Merge{});
      if (faint) emitted = exact;
    }

    float log_likelihood = 0.f;
    if (group.lane == 0 && row.present) {
      if (live) log_likelihood = weighted(mass, likelihoods.of(sums.sum, emitted).log);
      field(work.saved, model, Saved::kShift, row) = sums.shift;
      field(work.saved, model, Saved::kSum, row) = sums.sum;
      field(work.saved, model, Saved::kColumnShift, row) = emitted.shift;
      field(work.saved, model, Saved::kColumnSum, row) = emitted.sum;
    }
    losses.add(group, row, log_likelihood, mass);
  });
  losses.finish();
}

}  // namespace

void hard_forward(Queue queue, const Forward& work) {
  const Layout& support = work.elbo.model.transition.support;
  normalise(queue, work);
  with_type(work.elbo.model.logits.dtype, [&](auto t) {
    using T = decltype(t);
    bool spanning = support.widest_column == support.classes;
    launch_tiles(spanning ? hard_forward_kernel<T, true> : hard_forward_kernel<T, false>, queue, work,
                 kEarly);
  });
}

}  // namespace mf::gpu
