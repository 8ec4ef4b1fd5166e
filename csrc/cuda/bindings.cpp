// The extension masking_fast._cuda, which masking_fast/backends/cuda.py calls.
#include <algorithm>

#include "../fields.h"
#include "work.h"

namespace py = pybind11;

namespace mf::gpu {
namespace {

constexpr int64_t kFewRows = 2048;  // up to here, each block finds the mean's denominator by itself
constexpr int kIdleBlocks = 1024;   // at most, in a backward pass that expects to have nothing to do

// Braces read the fields from left to right.
int small(Fields& f) { return int(f.integer()); }
Grid grid(Fields f) { return {small(f), small(f), small(f), small(f), small(f), small(f), small(f)}; }
Sweep sweep(Fields f) { return {small(f), small(f), small(f), small(f), small(f)}; }

// A plan, with its parts of `saved` as offsets.
struct Plan {
  Grid forward, backward, labels;
  Sweep sweep;
  struct Offsets {
    int64_t header, totals, stretches, row_sums, soft_rows, log_s, costs;
  } saved;
  int copies, planes;
};

Plan plan(Fields f) {
  auto offsets = [](Fields f) {
    return Plan::Offsets{f.integer(), f.integer(), f.integer(), f.integer(),
                         f.integer(), f.integer(), f.integer()};
  };
  return {grid(f.tuple()),    grid(f.tuple()), grid(f.tuple()), sweep(f.tuple()),
          offsets(f.tuple()), small(f),        small(f)};
}

// The launches of one job. They may wait for space in the stream, so they run without the interpreter's lock.
class Loss {
  int device_;
  Elbo elbo_;
  Plan plan_;
  float fixed_leak_;
  int sharpness_;

  bool normalised() const { return elbo_.model.transition.normalised; }
  bool dense() const { return !elbo_.target.labels || elbo_.target.smoothing != 0; }

  // Reads the arguments that both passes have.
  Pass start(Fields& f) const {
    Pass pass{};
    void *logits = f.address<void>(), *target = f.address<void>();
    if (!logits) throw std::invalid_argument("the logits have no memory");
    pass.elbo = elbo_.on(logits, target), pass.sweep = plan_.sweep, pass.fixed_leak = fixed_leak_;
    float* saved = f.address<float>();
    const Plan::Offsets& at = plan_.saved;
    pass.saved = {reinterpret_cast<Vote*>(saved),
                  reinterpret_cast<Header*>(saved + at.header),
                  saved + at.totals,
                  reinterpret_cast<uint32_t*>(saved + at.stretches),
                  saved + at.row_sums,
                  reinterpret_cast<SoftRow*>(saved + at.soft_rows),
                  saved + at.log_s,
                  saved + at.costs};
    pass.scratch = f.address<float>();
    pass.grad_logits = {f.address<void>(), elbo_.model.logits.dtype, elbo_.model.transition.support.classes};
    pass.guess = f.address<Guess>();
    return pass;
  }

  static Grid on(Grid grid, const Pass& pass) {
    if (pass.guess && !pass.result)
      grid.blocks = std::min(grid.blocks, std::max(kIdleBlocks / grid.splits, 1));
    return grid;
  }

  void run(Queue queue, Pass& pass, Grid rows) const {
    pass.grid = on(rows, pass);
    if (dense() && !normalised()) return (pass.result ? dense_forward : dense_backward)(queue, pass);
    hard(queue, pass);
    if (!dense() || !(pass.result || pass.grad_logits)) return;
    pass.grid = on(plan_.labels, pass);
    by_label(queue, pass), by_class(queue, pass);
  }

 public:
  Loss(int device, py::tuple elbo, py::tuple planned, float fixed_leak, int sharpness)
      : device_(device),
        elbo_(Fields(py::make_tuple(elbo)).elbo()),
        plan_(plan(Fields(planned))),
        fixed_leak_(fixed_leak),
        sharpness_(sharpness) {}

  void forward(py::args args) const {
    Fields f(args);
    Queue queue{device_, f.address<void>()};
    Pass pass = start(f);
    pass.result = f.address<float>(), pass.grid = plan_.forward;
    bool many_labels =
        elbo_.target.labels && elbo_.reduction == Reduction::kMean && elbo_.model.rows > kFewRows;
    pass.surveyed = many_labels || plan_.forward.splits > 1 || (normalised() && elbo_.target.soft);

    py::gil_scoped_release unlocked;
    if (!normalised()) normalise(queue, pass);
    if (pass.surveyed) survey(queue, pass);
    run(queue, pass, plan_.forward);
  }

  void backward(py::args args) const {
    Fields f(args);
    Queue queue{device_, f.address<void>()};
    Pass pass = start(f);
    pass.surveyed = true, pass.copies = plan_.copies, pass.planes = plan_.planes;
    pass.grad_output = f.address<float>();
    pass.grad_target = {f.address<void>(), elbo_.target.soft.dtype, pass.grad_logits.stride};
    pass.tallies = f.address<float>();
    pass.evidence = {f.address<float>(), sharpness_};
    pass.grad_output_stride = f.integer();

    py::gil_scoped_release unlocked;
    run(queue, pass, plan_.backward);
  }
};

template <class Work, class Read>
void bind(py::module_& module, const char* name, void (*launch)(Queue, const Work&), Read read) {
  module.def(name, [=](py::args args) {
    Fields fields(args);
    Queue queue{small(fields), fields.address<void>()};
    Work work = read(fields);
    py::gil_scoped_release unlocked;
    launch(queue, work);
  });
}

void bind_all(py::module_& module) {
  py::class_<Loss>(module, "Loss", py::module_local())
      .def(py::init<int, py::tuple, py::tuple, float, int>())
      .def("forward", &Loss::forward)
      .def("backward", &Loss::backward);
  bind(module, "theta_gradient", theta_gradient,
       [](Fields& f) { return ThetaGradient{f.elbo(), sweep(f.tuple()), f.address<float>(), f.matrix()}; });
  bind(module, "structure", structure, [](Fields& f) {
    return Structure{f.transition(), f.integer(), f.tempering(), sweep(f.tuple()), f.matrix(), f.matrix()};
  });
  bind(module, "tempered_sigmoid", tempered_sigmoid,
       [](Fields& f) { return Sigmoid{f.matrix(), f.integer(), f.tempering(), f.matrix(), f.matrix()}; });
  bind(module, "transpose", transpose, [](Fields& f) { return f.matrices(); });
#ifdef MF_EMULATED
  module.attr("EMULATED") = true;
#else
  module.attr("EMULATED") = false;
#endif
}

}  // namespace
}  // namespace mf::gpu

PYBIND11_MODULE(_cuda, module) { mf::gpu::bind_all(module); }
