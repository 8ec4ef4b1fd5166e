// A loss module's soft or smoothed targets, once hard.cu has saved each row's sums. With c[j] the weight of
// the label j, and r[j] = c[j] (1 - leak) / P(j):
//
//   loss = -sum of c[j] ln P(j)
//   d loss / d z[y] = softmax(z)[y] (sum of r[j] A[j]  -  sum over y's cells of s[y, j] r[j])
//
// A launch by label leaves r in the scratch, and one by class gathers it. Rows go in stacks, and each is
// split over as many blocks as it takes to fill the GPU. The leak is above 0, so linear space will do.
#include "batch.h"
#include "stack.h"

namespace mf::gpu {
namespace {

// The scratch: r as [stacks, classes, kStack], and then each stretch's two sums.
class Scratch {
  const Pass& pass_;
  int64_t stack_, classes_;

 public:
  MF_DEVICE Scratch(const Pass& pass, int64_t first)
      : pass_(pass), stack_(first / kStack), classes_(pass.elbo.model.transition.support.classes) {}

  MF_DEVICE uint4* ratios() const { return reinterpret_cast<uint4*>(pass_.scratch) + stack_ * classes_; }

  // [splits, 2]: the rows' sums of c ln P, and of r A.
  MF_DEVICE uint4* sums() const {
    int64_t stacks = (pass_.elbo.model.rows + kStack - 1) / kStack;
    return reinterpret_cast<uint4*>(pass_.scratch) + stacks * classes_ + stack_ * pass_.grid.splits * 2;
  }
};

MF_DEVICE bool is_needed(const Pass& pass) { return is_smoothed(pass) && !guessed_right(pass); }

// Calls body(its first row) for each of a group's stacks. Past the last row, the stack has none that counts.
template <class Body>
MF_DEVICE void each_stack(const Pass& pass, Group group, Body body) {
  each_tile(pass.grid.height * kStack, pass.elbo.model.rows,
            [&](int64_t first) { body(first + group.index * kStack); });
}

template <class T>
MF_KERNEL(80)
by_label_kernel(const __grid_constant__ Pass pass) {
  if (!is_needed(pass)) return;
  const Elbo& elbo = pass.elbo;
  const Layout& support = elbo.model.transition.support;
  Group group(pass.grid.lanes);
  Leak leak = Likelihoods(pass).leak();
  each_stack(pass, group, [&](int64_t first) {
    Stack<T> stack(pass, first);
    Scratch scratch(pass, first);
    bool present = stack.row(0).present;
    Stacked logs{}, kept{};
    each_item(stretch_of(pass.grid, support, own_split()), group, true, [&](Item j) {
      Stacked ratios{};
      if (j.exists) ratios = stack.given(elbo.target, elbo.target.soft, j.index);
      Stacked emitted = stack.emitted(j, group);
      if (!j.exists || !present) return;
      ratios = label_weights(elbo.target, j.index, ratios, float(int(support.classes)));
      each_level([&](int level) {
        float likelihood = max(kLinearLimit, leak.mixed(emitted[level]));
        logs[level] += ratios[level] * fast_log(likelihood);
        ratios[level] *= leak.keep * fast_inverse(likelihood);
        kept[level] += ratios[level] * emitted[level];
      });
      if (pass.grad_logits.data) scratch.ratios()[j.index] = bits_as<uint4>(ratios);
    });
    logs = group.sum(logs), kept = group.sum(kept);
    if (group.lane != 0 || !present) return;
    uint4* sums = scratch.sums() + 2 * own_split();
    sums[0] = bits_as<uint4>(logs), sums[1] = bits_as<uint4>(kept);
  });
}

template <class T>
MF_KERNEL(80)
by_class_kernel(const __grid_constant__ Pass pass) {
  if (!is_needed(pass)) return;
  const Elbo& elbo = pass.elbo;
  const Layout& support = elbo.model.transition.support;
  Group group(pass.grid.lanes);
  Batch batch(pass);
  Losses losses(pass);
  each_stack(pass, group, [&](int64_t first) {
    Stack<T> stack(pass, first);
    Scratch scratch(pass, first);
    bool present = stack.row(0).present;
    auto sum_of_stretches = [&](int which) {
      Stacked sum{};
      for (int split = group.lane; present && split < pass.grid.splits; split += group.lanes)
        sum = sum + bits_as<Stacked>(scratch.sums()[2 * split + which]);
      return group.sum(sum);
    };
    if (pass.result && own_split() == 0) {
      Stacked logs = sum_of_stretches(0);
      each_level([&](int level) {
        losses.add(group, stack.row(level), stack.live(level) ? logs[level] : 0.f,
                   mass_of(elbo.target, stack.label[level]));
      });
    }
    if (!batch.writes_gradient()) return;

    Stacked kept = sum_of_stretches(1), scale;
    each_level([&](int level) { scale[level] = batch.scale(stack.row(level)) * stack.inverse[level]; });
    const uint4* ratios = scratch.ratios();
    Cells cells(pass, stack.row(0));
    struct Cell {
      float s;
      uint4 ratios;
    };
    auto fetch = [&](int, int cell) {
      return Cell{cells.at[__ldg(support.place + cell)], ratios[__ldg(support.label_of + cell)]};
    };
    each_item(stretch_of(pass.grid, support, own_split()), group, present, [&](Item y) {
      auto z = stack.fetch(y.exists ? y.index : 0);
      Stacked pulled =
          fold<Stacked, kCellsInFlight>(support.row_start, y, group, Add{}, fetch, [](int, Cell cell) {
            Stacked terms = bits_as<Stacked>(cell.ratios);
            each_level([&](int level) { terms[level] *= cell.s; });
            return terms;
          });
      each_level([&](int level) {
        if (!y.exists || !stack.row(level).present) return;
        float gradient = scale[level] * stack.term(z, level) * (kept[level] - pulled[level]);
        row_of<T>(pass.grad_logits, first + level)[y.index] = T(stack.live(level) ? gradient : 0.f);
      });
    });
  });
  losses.finish(batch);
}

// By now the header is filled, whether by the survey or by hard.cu.
Pass with_header(Pass pass) { return pass.surveyed = true, pass; }

}  // namespace

void by_label(Queue queue, const Pass& pass) {
  with_type(pass.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(by_label_kernel<decltype(t)>, queue, pass); });
}

void by_class(Queue queue, const Pass& pass) {
  with_type(pass.elbo.model.logits.dtype,
            [&](auto t) { launch_tiles(by_class_kernel<decltype(t)>, queue, with_header(pass)); });
}

}  // namespace mf::gpu
