// The extension. It knows nothing of torch: masking_fast/backends/cpu.py passes addresses and sizes as
// tuples in the order of the structs in problem.h, having checked the tensors that they come from.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/kernels.h"
#include "cpu/pages.h"

namespace py = pybind11;
using namespace mf;

namespace {

// Reads the items of a tuple in order.
class Fields {
  PyObject* tuple_;
  Py_ssize_t next_ = 0;

  PyObject* item() {
    PyObject* item = PyTuple_GetItem(tuple_, next_++);
    if (!item) throw py::error_already_set();
    return item;
  }

 public:
  explicit Fields(py::handle tuple) : tuple_(tuple.ptr()) {}

  int64_t integer() { return py::cast<int64_t>(item()); }
  bool flag() { return integer() != 0; }
  float real() { return py::cast<float>(item()); }
  template <class T>
  T* address() {
    return reinterpret_cast<T*>(integer());
  }

  Matrix matrix() {
    Fields f(item());
    return {f.address<void>(), Dtype(f.integer()), f.integer()};
  }
  Tempering tempering() { return {real(), real()}; }
  Support support() {
    Fields f(item());
    auto* layout = f.address<const int32_t>();
    int64_t classes = f.integer(), nnz = f.integer(), widest_row = f.integer(), widest_column = f.integer();
    return Support::unpack(layout, classes, nnz, widest_row, widest_column);
  }
  Transition transition() {
    Fields f(item());
    return {f.support(), f.matrix(), f.flag()};
  }
  Model model() {
    Fields f(item());
    return {f.integer(), f.matrix(), f.transition(), f.address<const float>()};
  }
  Elbo elbo() {
    Fields f(item());
    return {
        f.model(),
        {f.address<const int64_t>(), f.matrix(), f.address<const float>(), f.flag(), f.integer(), f.real()},
        {f.address<const uint8_t>(), f.tempering(), f.real()},
        Reduction(f.integer()),
        f.real(),
        f.flag()};
  }
  Estimate estimate() {
    return {address<float>(), address<float>(), address<float>(),
            address<float>(), address<float>(), address<float>()};
  }
  Gradients gradients() { return {matrix(), matrix(), matrix(), address<float>(), address<float>()}; }
};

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

  module.def("cpu_kernels", cpu_kernels, py::return_value_policy::reference);
  module.def("prefer_huge_pages",
             [](uintptr_t data, size_t bytes) { prefer_huge_pages(reinterpret_cast<void*>(data), bytes); });
  module.attr("SAVED_HEADER") = kSavedHeader;
  module.attr("SAVED_PER_ROW") = kSavedPerRow;
}
