// How arguments reach the extensions. They know nothing of torch: masking_fast/backends/packing.py passes
// addresses and sizes as tuples in the order of the structs in problem.h, from tensors that were checked.
#pragma once

#include <pybind11/pybind11.h>

#include "problem.h"

namespace mf {

// Reads the items of a tuple in order.
class Fields {
  PyObject* tuple_;
  Py_ssize_t next_ = 0;

  PyObject* item() {
    PyObject* item = PyTuple_GetItem(tuple_, next_++);
    if (!item) throw pybind11::error_already_set();
    return item;
  }

 public:
  explicit Fields(pybind11::handle tuple) : tuple_(tuple.ptr()) {}

  Fields tuple() { return Fields(item()); }
  int64_t integer() { return pybind11::cast<int64_t>(item()); }
  bool flag() { return integer() != 0; }
  float real() { return pybind11::cast<float>(item()); }
  template <class T>
  T* address() {
    return reinterpret_cast<T*>(integer());
  }

  Matrix matrix() {
    Fields f = tuple();
    return {f.address<void>(), Dtype(f.integer()), f.integer()};
  }
  Matrices matrices() {
    return {address<void>(), address<void>(), integer(), integer(), integer(), integer()};
  }
  Tempering tempering() { return {real(), real()}; }
  Layout support() {
    Fields f = tuple();
    auto* layout = f.address<const int32_t>();
    int64_t classes = f.integer(), nnz = f.integer(), widest_row = f.integer(), widest_column = f.integer();
    return Layout::unpack(layout, classes, nnz, widest_row, widest_column);
  }
  Transition transition() {
    Fields f = tuple();
    return {f.support(), f.matrix(), f.flag(), f.flag()};
  }
  Model model() {
    Fields f = tuple();
    return {f.integer(), f.integer(), f.matrix(), f.transition(), f.address<const float>()};
  }
  Elbo elbo() {
    Fields f = tuple();
    return {
        f.model(),
        {f.address<const int64_t>(), f.matrix(), f.address<const float>(), f.flag(), f.integer(), f.real()},
        {f.address<const uint8_t>(), f.tempering(), f.real()},
        Reduction(f.integer()),
        f.real(),
        f.integer()};
  }
  Gradients gradients() { return {matrix(), matrix(), matrix(), address<float>()}; }
};

}  // namespace mf
