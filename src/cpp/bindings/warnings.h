// Passing the library's warnings on to Python.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>

#include "base/warning.h"

namespace kvx::python {

// At the end of its scope, which must hold the GIL, this issues the warnings that a call has left.
// That throws if Python's filters make one an error. After a failed call, they wait for the
// thread's next one.
class WarnOnReturn {
 public:
  ~WarnOnReturn() noexcept(false) {
    if (std::uncaught_exceptions() > 0) return;
    while (const char* const message = thread_warnings().take()) {
      // The second frame is the caller of kvx's own Python method.
      if (PyErr_WarnEx(PyExc_RuntimeWarning, message, 2) < 0) throw nanobind::python_error();
    }
  }
};

}  // namespace kvx::python
