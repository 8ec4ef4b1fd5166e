// The extension masking_fast._kernels, which masking_fast/backends/cpu.py calls.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "fields.h"

namespace py = pybind11;
using namespace mf;

namespace {

// The builds that this CPU can run, best first.
std::vector<std::pair<const char*, const CpuKernels*>> builds() {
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

std::atomic<const CpuKernels*> in_use;

// Binds a job. `read` takes its arguments from the call's; the job runs without the GIL.
template <class Job, class Read>
void bind(py::module_& module, const char* name, Job CpuKernels::* job, Read read) {
  module.def(name, [=](int threads, py::args args) {
    Fields fields(args);
    auto arguments = read(fields);
    py::gil_scoped_release unlocked;
    std::apply([&](auto&... argument) { (in_use.load()->*job)(threads, argument...); }, arguments);
  });
}

Linear linear(Fields f) {
  return {f.integer(), f.integer(), f.integer(), f.address<float>(), f.address<float>(), f.address<float>()};
}

// An Elbo, read once for all the batches of its shape. Its passes run at every step, where pybind11's
// dispatch would take as long as a small batch, so they are plain CPython functions. They take tensors, or
// None.
class Plan {
  Elbo elbo_;
  int sharpness_;
  py::object thread_count_;  // a function, or None for a job that is too small for threads or to free the GIL
  py::object data_ptr_ = interned("data_ptr"), storage_offset_ = interned("storage_offset");

  static py::object interned(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  static int64_t call(PyObject* tensor, const py::object& method) {
    auto result = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor, method.ptr()));
    int64_t number = result ? PyLong_AsLongLong(result.ptr()) : -1;
    if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
    return number;
  }

  template <class T = void>
  T* address(PyObject* tensor) const {
    return tensor == Py_None ? nullptr : reinterpret_cast<T*>(call(tensor, data_ptr_));
  }

  // As `_require_memory` in packing.py: a view of freed memory has its offset for an address.
  void* input(PyObject* tensor, int64_t itemsize) const {
    constexpr int64_t kLikelyReal = int64_t(1) << 40;
    int64_t pointer = call(tensor, data_ptr_);
    if (pointer < kLikelyReal && elbo_.model.rows && pointer == call(tensor, storage_offset_) * itemsize)
      throw std::invalid_argument("the logits or the target have no memory, as a tensor that FSDP has freed");
    return reinterpret_cast<void*>(pointer);
  }

  Elbo on(PyObject* logits, PyObject* target) const {
    auto itemsize = [](const Matrix& matrix) { return matrix.dtype == Dtype::kFloat32 ? 4 : 2; };
    return elbo_.on(input(logits, itemsize(elbo_.model.logits)),
                    input(target, elbo_.target.labels ? 8 : itemsize(elbo_.target.soft)));
  }

  // A contiguous gradient in the dtype of `like`.
  Matrix gradient(PyObject* tensor, const Matrix& like, int64_t width) const {
    return {address(tensor), like.dtype, width};
  }

  template <class Pass>
  void run(Pass pass) const {
    if (thread_count_.is_none()) return pass(*in_use, 1);
    int threads = thread_count_().cast<int>();
    py::gil_scoped_release unlocked;
    pass(*in_use, threads);
  }

 public:
  Plan(py::tuple elbo, int sharpness, py::object thread_count)
      : elbo_(Fields(py::make_tuple(elbo)).elbo()), sharpness_(sharpness), thread_count_(thread_count) {}

  enum ForwardArgument { kLogits, kTarget, kSaved, kGuess, kGradLogits, kLoss, kForwardArguments };
  enum BackwardArgument {
    kGradOutput = kLoss,
    kStride,
    kEvidence,
    kGradTarget,
    kGradTheta,
    kGradLeak,
    kBackwardArguments
  };

  void forward(PyObject* const* args) const {
    Elbo elbo = on(args[kLogits], args[kTarget]);
    Matrix grad_logits =
        gradient(args[kGradLogits], elbo.model.logits, elbo.model.transition.support.classes);
    float *loss = address<float>(args[kLoss]), *saved = address<float>(args[kSaved]);
    const Guess* guess = address<Guess>(args[kGuess]);
    run([&](const CpuKernels& kernels, int threads) {
      kernels.elbo_forward(threads, elbo, loss, saved, guess, grad_logits);
    });
  }

  // The guess and the evidence outlast a step, so they are changed only under the GIL.
  void backward(PyObject* const* args) const {
    const Model& model = elbo_.model;
    const Layout& support = model.transition.support;
    Gradients out{gradient(args[kGradLogits], model.logits, support.classes),
                  gradient(args[kGradTarget], elbo_.target.soft, support.classes),
                  gradient(args[kGradTheta], model.transition.theta, support.nnz),
                  address<float>(args[kGradLeak])};
    float* saved = address<float>(args[kSaved]);
    if (out.logits || out.target || out.theta || out.leak) {
      Matrix grad_output{address(args[kGradOutput]), Dtype::kFloat32, py::cast<int64_t>(args[kStride])};
      bool written = false;
      if (Guess* guess = address<Guess>(args[kGuess])) {
        float seen = *static_cast<const float*>(grad_output.data);
        const SavedHeader& header = *SavedHeader::of(elbo_, saved);
        written = header.wrote && seen == header.assumed;
        guess->update(seen);
      }
      if (!written)
        run([&, elbo = on(args[kLogits], args[kTarget])](const CpuKernels& kernels, int threads) {
          kernels.elbo_backward(threads, elbo, saved, grad_output, out);
        });
    }
    if (float* evidence = address<float>(args[kEvidence]))
      in_use.load()->count_votes(elbo_, saved, {evidence, sharpness_});
  }
};

template <void (Plan::*kPass)(PyObject* const*) const, int kArguments>
py::object bind_pass(const py::capsule& plan) {
  auto pass = +[](PyObject* self, PyObject* const* args, Py_ssize_t count) -> PyObject* {
    try {
      if (count != kArguments) throw std::invalid_argument("wrong number of arguments for a pass");
      (static_cast<const Plan*>(PyCapsule_GetPointer(self, nullptr))->*kPass)(args);
      Py_RETURN_NONE;
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::out_of_range& error) {
      PyErr_SetString(PyExc_IndexError, error.what());
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef method{"elbo_pass", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(pass)),
                            METH_FASTCALL, nullptr};
  PyObject* function = PyCFunction_New(&method, plan.ptr());
  if (!function) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  py::class_<CpuKernels>(module, "CpuKernels");
  in_use = builds()[0].second;
  module.def("builds", builds, py::return_value_policy::reference);
  module.def("use", [](const CpuKernels* build) { in_use = build; });

  module.def("elbo_passes", [](py::tuple elbo, int sharpness, py::object thread_count) {
    py::capsule plan(new Plan(elbo, sharpness, thread_count),
                     [](void* own) { delete static_cast<Plan*>(own); });
    return py::make_tuple(bind_pass<&Plan::forward, Plan::kForwardArguments>(plan),
                          bind_pass<&Plan::backward, Plan::kBackwardArguments>(plan));
  });
  // Braces read the fields from left to right.
  bind(module, "product_forward", &CpuKernels::product_forward,
       [](Fields& f) { return std::tuple{f.model(), f.matrix(), f.address<float>()}; });
  bind(module, "product_backward", &CpuKernels::product_backward,
       [](Fields& f) { return std::tuple{f.model(), f.address<float>(), f.matrix(), f.gradients()}; });
  bind(module, "structure", &CpuKernels::structure, [](Fields& f) {
    return std::tuple{f.transition(), f.integer(), f.tempering(), f.matrix(), f.matrix()};
  });
  bind(module, "tempered_sigmoid", &CpuKernels::tempered_sigmoid,
       [](Fields& f) { return std::tuple{f.matrix(), f.integer(), f.tempering(), f.matrix(), f.matrix()}; });
  bind(module, "head_logits", &CpuKernels::head_logits,
       [](Fields& f) { return std::tuple{linear(f.tuple()), f.address<float>()}; });
  bind(module, "head_gradients", &CpuKernels::head_gradients, [](Fields& f) {
    return std::tuple{linear(f.tuple()), f.address<float>(),
                      LinearGradients{f.address<float>(), f.address<float>(), f.address<float>(), f.flag()}};
  });
  bind(module, "transpose", &CpuKernels::transpose, [](Fields& f) { return std::tuple{f.matrices()}; });

  module.def("prefer_huge_pages",
             [](uintptr_t data, size_t bytes) { prefer_huge_pages(reinterpret_cast<void*>(data), bytes); });
  module.attr("SAVED_HEADER") = sizeof(SavedHeader) / sizeof(float);
  module.attr("SHORT_ROW") = kShortRow;
  module.attr("SAVED_PER_ROW") = kSavedPerRow;
}
