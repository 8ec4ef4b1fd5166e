// The gradients for hard targets:  d loss / d z[y] = kept (softmax(z)[y] - share[y]),  times the row's scale.
//
// The share is 0 but for the label's few sources. So a group streams a multiple of the softmax over its
// stretch of the row, and then writes the sources again in full, so that each is rounded once.
#include "tallies.h"

namespace mf::gpu {
namespace {

// A row's saved numbers, with its `grad_output` folded into the two scales.
struct Slopes {
  float shift, softmax_scale, column_shift, share_scale;
  float vote_scale;  // 0 for a row that is no evidence

  MF_DEVICE float softmax(float z) const { return softmax_scale * fast_exp(z - shift); }

  template <int kSize>
  MF_DEVICE Floats<kSize> softmax(Floats<kSize> z) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) z[i] = softmax(z[i]);
    return z;
  }
};

template <class T>
MF_DEVICE void write_zeros(T* gradient, int size, Group group) {
  constexpr int kSize = Vector<T>::kSize;
  Cut<T> cut(gradient, size);
  for (int i = group.lane * kSize; i < cut.body; i += group.lanes * kSize)
    store_vector(gradient + cut.head + i, uint4{});
  cut.each_edge(group, [&](int i) { gradient[i] = T(0.f); });
}

// Where the gradient's row is congruent with the stream's.
template <class T>
MF_DEVICE void write_streamed(Stream<T>& logits, T* gradient, Group group, const Slopes& row) {
  logits.each_step([&] {
    logits.each_vector([&](int first, auto z) { Vector<T>::store(gradient + first, row.softmax(z)); });
  });
}

// Where it is not, as when the logits are a slice. The cut is the gradient's, and the loads straddle.
template <class T>
MF_DEVICE void write_straddled(const T* logits, T* gradient, Cut<T> cut, Group group, const Slopes& row) {
  constexpr int kSize = Vector<T>::kSize;
  each_fetched<2>(
      cut.head + group.lane * kSize, cut.head + cut.body, group.lanes * kSize,
      [&](int i) { return Straddle<T>::load(logits + i); },
      [&](int i, Straddle<T> z) { Vector<T>::store(gradient + i, row.softmax(z.decode())); });
}

// `stream` holds the logits if the rows are congruent, and is empty otherwise.
template <class T>
MF_DEVICE void write_softmax(Stream<T>& stream, T* gradient, int size, Group group, const Slopes& row) {
  Cut<T> cut = stream.cut;
  if (congruent(stream.data, gradient)) write_streamed(stream, gradient, group, row);
  else write_straddled(stream.data, gradient, cut = Cut<T>(gradient, size).inset(), group, row);
  cut.each_edge(group, [&](int i) { gradient[i] = T(row.softmax(load(stream.data + i))); });
}

// The first place of a column whose source is at least `y`.
MF_DEVICE int first_from(const Layout& support, Range column, int y) {
  if (column.size() == support.classes) return column.begin + y;
  while (column.size() > 0) {
    int middle = column.begin + column.size() / 2;
    if (__ldg(support.source + middle) < y) column.begin = middle + 1;
    else column.end = middle;
  }
  return column.begin;
}

struct Source {
  int y;
  float z, log_s;
};

template <class T>
MF_KERNEL(80)
hard_backward_kernel(const __grid_constant__ Backward work) {
  const Elbo& elbo = work.elbo;
  const Model& model = elbo.model;
  const Layout& support = model.transition.support;
  Group group(work.grid.lanes);
  Range stretch = own_stretch(work.grid, support);
  Likelihoods likelihoods(work.saved, support);
  GradOutput grad_output(work);
  Tallies tallies(work);
  let_next_start();

  each_row(work.grid, model.rows, group, [&](Row row) {
    row.index = model.rows - 1 - row.index;  // the forward pass left the last rows in the cache
    const T* logits = row_of<T>(model.logits, row.index);
    T* gradient = work.logits_gradient.data ? row_of<T>(work.logits_gradient, row.index) : nullptr;
    bool writes = gradient && row.present, streams = writes && congruent(logits, gradient);
    Stream<T> stream(logits + stretch.begin, streams ? stretch.size() : 0, group, work.grid.depth);
    auto saved = [&](Saved::Field name) { return load(&field(work.saved, model, name, row)); };
    LogSum<float> sums{saved(Saved::kShift), saved(Saved::kSum)};
    LogSum<float> emitted{saved(Saved::kColumnShift), saved(Saved::kColumnSum)};
    float scale = grad_output.of(row);
    int32_t label = label_of(elbo, row);
    // Outside the branch, or its loads would wait for the label's.
    Likelihood<float> l = likelihoods.of(sums.sum, emitted);
    float inverse = 1.f / sums.sum;

    Range column{};
    Slopes slopes{};
    if (label != kSkipped) {
      column = range_of(support.column_start, label);
      scale *= mass_of(elbo.target, label);
      slopes = {sums.shift, scale * (l.kept * inverse), emitted.shift,
                scale * (l.kept * inverse_or_zero(emitted.sum)), 0.f};
      Floats<kEvidenceTotals> totals{};
      if (elbo.learns) slopes.vote_scale = weighted(count_samples(1.f, sums.sum, l, totals), inverse);
      else totals[kLeakGradient] = -scale * l.leak_slope, totals[kStructureGradient] = scale;
      if (group.lane + blockIdx.y == 0) tallies.totals = tallies.totals + totals;
    }

    bool spans = column.size() == support.classes;  // then the sources are the whole row
    if (writes && label == kSkipped) write_zeros(gradient + stretch.begin, stretch.size(), group);
    else if (writes && !spans) write_softmax(stream, gradient + stretch.begin, stretch.size(), group, slopes);
    group.sync();

    int origin = column.begin;
    if (work.grid.splits > 1)
      column = {first_from(support, column, stretch.begin), first_from(support, column, stretch.end)};
    const float* log_s = log_s_of(work.saved, model.transition, row);
    float* cells = tallies.cells(row);
    auto fetch = [&](int place) {
      int y = spans ? place - origin : __ldg(support.source + place);
      return Source{y, load(logits + y), load(log_s + place)};
    };
    each_fetched<4>(column.begin + group.lane, column.end, group.lanes, fetch, [&](int place, Source source) {
      float shifted = source.z - slopes.shift, unscaled = fast_exp(shifted);
      float share = scaled_exp(slopes.share_scale, (shifted + source.log_s) - slopes.column_shift);
      if (gradient) gradient[source.y] = T(slopes.softmax_scale * unscaled - share);
      float part = elbo.learns ? vote(slopes.vote_scale * unscaled) : -share;
      tally(cells, elbo.learns, part, [&] { return __ldg(support.cell + place); });
    });
    tallies.end_row(group, row);
  });
  tallies.finish();
}

}  // namespace

void hard_backward(Queue queue, const Backward& work) {
  with_type(work.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(hard_backward_kernel<decltype(t)>, queue, work); });
}

}  // namespace mf::gpu
