// What a forward pass must know of the whole batch before it can write any gradient: the mean's denominator,
// and of a soft target whether every row is a mix of two labels at most. It also readies split rows.
#include <algorithm>

#include "batch.h"

namespace mf::gpu {
namespace {

constexpr int kThreads = 256, kRowsPerThread = 8, kMostBlocks = 1024;

// What is known of some of a soft row's cells.
struct Labels {
  float heaviest = 0.f, sum = 0.f;  // of those above 0
  uint32_t label = 0;               // the heaviest
  uint32_t count = 0, all = 0;      // how many are not 0, and the sum of their labels

  MF_DEVICE void include(int j, float t) {
    if (t == 0) return;
    *this = *this +
            Labels{t > 0 ? t : 0.f, t < 0 ? 0.f : t, t > 0 ? uint32_t(j) : 0, t > 0 ? 1u : 3u, uint32_t(j)};
  }

  MF_DEVICE Labels operator+(const Labels& other) const {
    bool own = heaviest > other.heaviest || (heaviest == other.heaviest && label < other.label);
    return {own ? heaviest : other.heaviest, sum + other.sum, own ? label : other.label, count + other.count,
            all + other.all};
  }
};

// Saves each row's labels, and returns how many of this thread's rows have more than two.
template <class T>
MF_DEVICE float survey_soft_rows(const Pass& pass) {
  const Model& model = pass.elbo.model;
  Group group(pass.grid.lanes);
  float dense_rows = 0.f;
  each_row(pass.grid, model.rows, group, [&](Row row) {
    int classes = row.present ? int(model.transition.support.classes) : 0;
    Stream<T> target(row_of<T>(pass.elbo.target.soft, row.index), classes, group, pass.grid.depth);
    Labels labels;
    auto include = [&](int first, auto t) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < t.kCount; ++i) bits |= bits_as<uint32_t>(t[i]);
      if (bits == 0) return;
#pragma unroll
      for (int i = 0; i < t.kCount; ++i) labels.include(first + i, t[i]);
    };
    target.each_step([&] { target.each_vector(include); });
    target.each_edge(include);
    labels = group.sum(labels);
    if (group.lane != 0 || !row.present) return;
    int32_t other = labels.count == 2 ? int32_t(labels.all - labels.label) : kSkipped;
    pass.saved.soft_rows[row.index] = {int32_t(labels.label), other, labels.heaviest / labels.sum};
    dense_rows += labels.count > 2;
  });
  return dense_rows;
}

// T is the dtype of a soft target.
template <class T>
MF_KERNEL(96)
survey_kernel(const __grid_constant__ Pass pass) {
  const Elbo& elbo = pass.elbo;
  let_next_start();
  Group block = Group::block();
  int64_t thread = int64_t(blockIdx.y) * block.lanes + block.lane, threads = int64_t(gridDim.y) * block.lanes;
  if (pass.grid.splits > 1)
#pragma unroll 1
    for (int64_t i = thread; i < elbo.model.rows * pass.grid.splits * kPerStretch; i += threads)
      pass.saved.stretches[i] = kNotYet;

  bool soft = elbo.target.soft.data && elbo.model.transition.normalised;
  float sum = block.sum(soft                  ? survey_soft_rows<T>(pass)
                        : weighs_labels(elbo) ? own_mass(elbo, thread, threads)
                                              : 0.f);
  Header& header = *pass.saved.header;
  if (gridDim.y > 1) {
    if (block.lane == 0) pass.saved.totals[blockIdx.y] = sum;
    if (!takes_last_ticket(&header.ticket, gridDim.y)) return;
    sum = block.sum(pass.saved.totals, gridDim.y);
  }
  if (block.lane != 0) return;
  header.denominator = denominator_of(elbo, sum), header.assumed = assumed_of(pass), header.dense_rows = sum;
}

}  // namespace

void survey(Queue queue, const Pass& pass) {
  const Elbo& elbo = pass.elbo;
  if (elbo.target.soft && elbo.model.transition.normalised)
    return with_type(elbo.target.soft.dtype, [&](auto t) {
      const Grid& grid = pass.grid;
      launch(survey_kernel<decltype(t)>, queue, 1, grid.blocks, grid.lanes * grid.height, pass, kInTurn,
             grid.depth);
    });
  int64_t words = elbo.model.rows * (pass.grid.splits > 1 ? pass.grid.splits * kPerStretch : 1);
  int64_t blocks = std::min<int64_t>({1 + words / (kThreads * kRowsPerThread), elbo.model.rows, kMostBlocks});
  launch(survey_kernel<float>, queue, 1, int(blocks), kThreads, pass);
}

}  // namespace mf::gpu
