// Destroying a bound object without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "bindings/call.h"

namespace kvx::python {

// A destructor may wait for a queue, a GPU or a disk, or unmap gigabytes. After this call, other
// Python threads run meanwhile. `before` is called first, also without the GIL.
template <class Bound, void (*before)(Bound&) = nullptr>
void destroy_without_gil(nb::class_<Bound>& bound_type) {
  auto* const type = reinterpret_cast<PyTypeObject*>(bound_type.ptr());
  static const destructor free_object = type->tp_dealloc;
  type->tp_dealloc = [](PyObject* self) {
    const auto [is_ready, needs_destructor] = nb::inst_state(self);
    if (is_ready && needs_destructor) {
      Bound* const bound = nb::inst_ptr<Bound>(self);
      // nanobind then frees the memory, and calls no destructor.
      nb::inst_set_state(self, false, false);
      const nb::error_scope pending_error;
      const ReleasedGil released;
      if constexpr (before != nullptr) before(*bound);
      bound->~Bound();
    }
    free_object(self);
  };
}

}  // namespace kvx::python
