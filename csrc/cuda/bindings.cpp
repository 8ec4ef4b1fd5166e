// The extension masking_fast._cuda, which masking_fast/backends/cuda.py calls.
#include "../fields.h"
#include "work.h"

namespace py = pybind11;

namespace mf::gpu {
namespace {

int small(Fields& f) { return int(f.integer()); }
Grid grid(Fields f) { return {small(f), small(f), small(f), small(f), small(f), small(f), small(f)}; }
Sweep sweep(Fields f) { return {small(f), small(f), small(f), small(f), small(f)}; }

// These two turn a plan's offsets into addresses.
Saved saved(float* base, Fields offsets) {
  return {base, base + offsets.integer(), base + offsets.integer()};
}
Scratch scratch(float* base, Fields offsets) {
  return {base, base + offsets.integer(), base + offsets.integer(), base + offsets.integer()};
}

// Braces read the fields from left to right.
Forward forward(Fields& f) {
  Fields plan = f.tuple();
  return {f.elbo(),
          grid(plan.tuple()),
          sweep(plan.tuple()),
          saved(f.address<float>(), plan.tuple()),
          scratch(f.address<float>(), plan.tuple()),
          f.address<float>(),
          f.address<float>(),
          f.real(),
          f.address<float>()};
}

Backward backward(Fields& f) {
  Fields plan = f.tuple();
  Grid tiles = grid(plan.tuple());
  plan.tuple();  // the sweep is for theta_gradient
  return {f.elbo(),
          tiles,
          saved(f.address<float>(), plan.tuple()),
          small(plan),
          small(plan),
          f.address<float>(),
          f.address<float>(),
          f.integer(),
          f.matrix(),
          f.matrix(),
          f.address<float>()};
}

// Binds a launch. It may wait for room in the stream, so it runs without the interpreter's lock.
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
  bind(module, "hard_forward", hard_forward, forward);
  bind(module, "dense_forward", dense_forward, forward);
  bind(module, "hard_backward", hard_backward, backward);
  bind(module, "dense_backward", dense_backward, backward);
  bind(module, "theta_gradient", theta_gradient,
       [](Fields& f) { return ThetaGradient{f.elbo(), sweep(f.tuple()), f.address<float>(), f.matrix()}; });
  bind(module, "structure", structure, [](Fields& f) {
    return Structure{f.transition(), f.integer(), f.tempering(), sweep(f.tuple()), f.matrix(), f.matrix()};
  });
  bind(module, "tempered_sigmoid", tempered_sigmoid,
       [](Fields& f) { return Sigmoid{f.matrix(), f.integer(), f.tempering(), f.matrix(), f.matrix()}; });
  bind(module, "update", update, [](Fields& f) {
    return Update{f.support(),      f.estimate(),       f.address<float>(),
                  sweep(f.tuple()), f.address<float>(), small(f)};
  });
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
