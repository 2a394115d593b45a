// kvx.Array, and tensors on their way in and out of Python.
#pragma once

#include <nanobind/nanobind.h>

#include "kvx/tensor.h"

namespace kvx::python {

namespace nb = nanobind;

struct Array {
  Tensor tensor;
  bool from_torch = false;  // so its kernels should run on torch's threads
};

// Any DLPack producer, without a copy. `name` is what errors call it.
Array take_array(const char* operation, const char* name, nb::handle object);

void bind_array(nb::module_& module);

}  // namespace kvx::python
