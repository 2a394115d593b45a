// Passing the library's warnings on to Python.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>

#include "base/warning.h"

namespace kvx::python {

// At the end of its scope, which must hold the GIL, this issues the warning that a call has left.
// That throws if Python's filters make it an error. After a failed call, it waits for the next.
class WarnOnReturn {
 public:
  ~WarnOnReturn() noexcept(false) {
    const char* const message = take_warning();
    if (!message) return;
    if (std::uncaught_exceptions() > 0) {
      warn(message);
      return;
    }
    // The second frame is the caller of kvx's own Python method.
    if (PyErr_WarnEx(PyExc_RuntimeWarning, message, 2) < 0) throw nanobind::python_error();
  }
};

}  // namespace kvx::python
