// What the passes over every label share: each lane takes a label, or a true class, and adds up its cells.
//
// A mask may have a few very long columns or rows among short ones. A short one is left to its lane, and a
// long one is spread over the lanes of the warp, which needs no list of them and no barrier.
#pragma once

#include "rows.h"

namespace mf::gpu {

constexpr int kShortSpan = 48;

// A lane's label or true class. Past the last class, or in a skipped row, there is nothing to add.
struct Item {
  int index;
  bool exists, in_live_row;

  MF_DEVICE bool live() const { return exists && in_live_row; }
};

template <class Body>
MF_DEVICE void each_item(Range classes, Group group, bool live, Body body) {
#pragma unroll 1
  for (int first = classes.begin; first < classes.end; first += group.lanes)
    body(Item{first + group.lane, first + group.lane < classes.end, live});
}

MF_DEVICE Range all_classes(const Layout& support) { return {0, int(support.classes)}; }

// Reduces use(context, i, fetch(item, i)) over i from start[item] to start[item + 1]. The context is `own`
// for the lane's own item, and context_of(item) for another's. For all threads of a warp.
template <class V, int kBatch, class Op, class Context, class ContextOf, class Fetch, class Use>
MF_DEVICE V fold_with(const int32_t* start, Item item, Group group, Op op, Context own, ContextOf context_of,
                      Fetch fetch, Use use) {
  Range span = item.exists ? range_of(start, item.index) : Range{};
  bool is_long = span.size() > kShortSpan;
  V result{};
  if (item.live() && !is_long)
    each_of_few<kBatch>(
        span.begin, span.end, [&](int i) { return fetch(item.index, i); },
        [&](int i, auto fetched) { result = op(result, use(own, i, fetched)); });

  // The groups of a warp are all at the same items, so the first one's bits serve them all.
  int width = min(group.lanes, kWarp), lane = group.lane % kWarp;
  unsigned owners = __ballot_sync(kAllLanes, is_long) & (kAllLanes >> (kWarp - width));
#pragma unroll 1
  for (; owners; owners &= owners - 1) {
    int owner = __ffs(owners) - 1, index = item.index - lane + owner;
    span = item.in_live_row ? range_of(start, index) : Range{};
    Context context = context_of(index);
    V part{};
    each_fetched<kBatch>(
        span.begin + lane, span.end, width, [&](int i) { return fetch(index, i); },
        [&](int i, auto fetched) { part = op(part, use(context, i, fetched)); });
    part = butterfly(part, width, op);
    if (lane == owner) result = part;
  }
  return result;
}

template <class V, int kBatch = 2, class Op, class Fetch, class Use>
MF_DEVICE V fold(const int32_t* start, Item item, Group group, Op op, Fetch fetch, Use use) {
  return fold_with<V, kBatch>(
      start, item, group, op, 0, [](int) { return 0; }, fetch,
      [&](int, int i, auto fetched) { return use(i, fetched); });
}

// The sum of a label's column.
template <class T>
MF_DEVICE LogSum<float> sum_column(const Layout& support, Item label, Group group, const Emissions<T>& term) {
  auto fetch = [&](int, int place) { return term(place); };
  float sum =
      fold<float>(support.column_start, label, group, Add{}, fetch, [](int, float x) { return fast_exp(x); });
  bool faint = label.live() && sum < kLinearLimit;
  if (!__any_sync(kAllLanes, faint)) return {0.f, sum};
  auto exact = fold<LogSum<float>>(support.column_start, label, group, Merge{}, fetch,
                                   [](int, float x) { return log_term(x); });
  return faint ? exact : LogSum<float>{0.f, sum};
}

MF_DEVICE bool is_product(const Elbo& elbo) { return !elbo.target.labels && !elbo.target.soft.data; }

// A row's target for label j, before smoothing.
MF_DEVICE float given(const Target& target, Row row, int32_t label, int j) {
  return target.labels ? float(j == label) : read(target.soft, row.index, j);
}

// A lane's sum over its labels, where one large term would round away the many small ones of smoothing.
using LongSum = double;

}  // namespace mf::gpu
