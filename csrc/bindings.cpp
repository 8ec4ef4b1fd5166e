// The extension masking_fast._kernels, which masking_fast/backends/cpu.py calls.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "fields.h"

namespace py = pybind11;
using namespace mf;

namespace {

// Binds a job. `read` takes its arguments from the call's; it runs without the interpreter's lock.
template <class Job, class Read>
void bind(py::class_<CpuKernels>& kernels, const char* name, Job CpuKernels::* job, Read read) {
  kernels.def(name, [=](const CpuKernels& table, int threads, py::args args) {
    Fields fields(args);
    auto arguments = read(fields);
    py::gil_scoped_release unlocked;
    std::apply([&](auto&... argument) { (table.*job)(threads, argument...); }, arguments);
  });
}

Linear linear(Fields f) {
  return {f.integer(), f.integer(), f.integer(), f.address<float>(), f.address<float>(), f.address<float>()};
}

// The builds that this CPU can run, best first.
std::vector<std::pair<const char*, const CpuKernels*>> cpu_kernels() {
  std::vector<std::pair<const char*, const CpuKernels*>> tables;
#if defined(__x86_64__)
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C is older than both
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    tables.emplace_back("avx512", &avx512::kKernels);
  if (has_avx2) tables.emplace_back("avx2", &avx2::kKernels);
#endif
  tables.emplace_back("portable", &portable::kKernels);
  return tables;
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  py::class_<CpuKernels> kernels(module, "CpuKernels");
  // Braces read the fields from left to right.
  bind(kernels, "elbo_forward", &CpuKernels::elbo_forward,
       [](Fields& f) { return std::tuple{f.elbo(), f.address<float>(), f.address<float>()}; });
  bind(kernels, "elbo_backward", &CpuKernels::elbo_backward,
       [](Fields& f) { return std::tuple{f.elbo(), f.address<float>(), f.matrix(), f.gradients()}; });
  bind(kernels, "product_forward", &CpuKernels::product_forward,
       [](Fields& f) { return std::tuple{f.model(), f.matrix(), f.address<float>()}; });
  bind(kernels, "product_backward", &CpuKernels::product_backward,
       [](Fields& f) { return std::tuple{f.model(), f.address<float>(), f.matrix(), f.gradients()}; });
  bind(kernels, "structure", &CpuKernels::structure, [](Fields& f) {
    return std::tuple{f.transition(), f.integer(), f.tempering(), f.matrix(), f.matrix()};
  });
  bind(kernels, "tempered_sigmoid", &CpuKernels::tempered_sigmoid,
       [](Fields& f) { return std::tuple{f.matrix(), f.integer(), f.tempering(), f.matrix(), f.matrix()}; });
  bind(kernels, "update", &CpuKernels::update,
       [](Fields& f) { return std::tuple{f.support(), f.estimate(), f.address<float>()}; });
  bind(kernels, "head_logits", &CpuKernels::head_logits,
       [](Fields& f) { return std::tuple{linear(f.tuple()), f.address<float>()}; });
  bind(kernels, "head_gradients", &CpuKernels::head_gradients, [](Fields& f) {
    return std::tuple{linear(f.tuple()), f.address<float>(),
                      LinearGradients{f.address<float>(), f.address<float>(), f.address<float>(), f.flag()}};
  });
  bind(kernels, "transpose", &CpuKernels::transpose, [](Fields& f) { return std::tuple{f.matrices()}; });

  module.def("cpu_kernels", cpu_kernels, py::return_value_policy::reference);
  module.def("prefer_huge_pages",
             [](uintptr_t data, size_t bytes) { prefer_huge_pages(reinterpret_cast<void*>(data), bytes); });
  module.attr("SAVED_HEADER") = kSavedHeader;
  module.attr("SAVED_PER_ROW") = kSavedPerRow;
}
