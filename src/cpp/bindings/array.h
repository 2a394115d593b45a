// kvx.Array, and tensors on their way in and out of Python.
#pragma once

#include <nanobind/nanobind.h>

#include "backend/devices.h"
#include "bindings/streams.h"
#include "kvx/tensor.h"

namespace kvx::python {

namespace nb = nanobind;

struct Array {
  // On a GPU, the array's contents are complete once the current stream's work so far has run.
  explicit Array(Tensor contents, bool is_from_torch = false)
      : tensor(std::move(contents)), from_torch(is_from_torch) {
    if (find_streams(tensor.device)) latest_use = std::make_shared<LatestUse>(tensor.device);
  }
  Array() = default;

  Tensor tensor;
  // A call that takes a tensor from torch runs its kernels on torch's threads.
  bool from_torch = false;
  // This is null if there is no work to wait for, as on a device without streams.
  std::shared_ptr<LatestUse> latest_use;
};

// Takes the tensor of any DLPack producer, without a copy. `name` is what errors call it.
Array take_array(const char* operation, const char* name, nb::handle object);

void bind_array(nb::module_& module);

}  // namespace kvx::python
