// kvx.Array, and tensors on their way in and out of Python.
#pragma once

#include <nanobind/nanobind.h>

#include "backend/devices.h"
#include "bindings/streams.h"
#include "kvx/tensor.h"

namespace kvx::python {

namespace nb = nanobind;

struct Array {
  // On a GPU, it is ready once the current stream has done what it has now.
  explicit Array(Tensor own, bool is_from_torch = false)
      : tensor(std::move(own)), from_torch(is_from_torch) {
    if (find_streams(tensor.device)) {
      ready = std::make_shared<Readiness>(tensor.device);
    }
  }
  Array() = default;

  Tensor tensor;
  bool from_torch = false;  // so its kernels should run on torch's threads
  std::shared_ptr<Readiness> ready;
};

// Any DLPack producer, without a copy. `name` is what errors call it.
Array take_array(const char* operation, const char* name, nb::handle object);

void bind_array(nb::module_& module);

}  // namespace kvx::python
