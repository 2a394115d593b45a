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
  // Whether torch may still be computing it on Apple's GPU. No Array that a user gets is so.
  bool awaits_torch = false;
  // Whether the producer handed over a copy, so that a write would never reach its tensor.
  bool is_copy = false;
  // This is null if there is no work to wait for, as on a device without streams.
  std::shared_ptr<LatestUse> latest_use;
};

// Whose memory a call needs for a tensor.
enum class Memory {
  kAny,  // a copy will do, as the call only reads it
  kOwn,  // the tensor's own, as the call writes it or a graph will read it later
};

// Takes the tensor of any DLPack producer. kvx makes no copy, but the producer may. With kOwn, the
// producer is asked not to, and `is_copy` tells if it did. `name` is what errors call the tensor.
Array take_array(const char* operation, const char* name, nb::handle object, Memory memory);

// Returns the array on that device. Without `must_copy`, the two share their memory if they can.
Array move_array(nb::handle self, DLDevice device, bool must_copy);

void bind_array(nb::module_& module);
void bind_array_memory(nb::module_& module);

}  // namespace kvx::python
