// One call from Python: its arguments, and running it without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <optional>
#include <vector>

#include "bindings/array.h"
#include "bindings/torch.h"

namespace kvx::python {

class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // An exiting interpreter unwinds its daemon threads here, which would abort the process.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// nanobind's own conversions would fail with a list of signatures instead of a reason.
class Call {
 public:
  // `device` is where the call computes. A CUDA tensor among the arguments replaces the CPU.
  explicit Call(const char* operation, DLDevice device = {kDLCPU, 0})
      : operation_(operation), device_(device) {}

  int64_t integer(const char* name, nb::handle value) const;
  std::vector<int64_t> integers(const char* name, nb::handle values) const;
  std::optional<int64_t> optional_integer(const char* name, nb::handle value) const {
    return value.is_none() ? std::nullopt : std::optional(integer(name, value));
  }
  std::vector<std::vector<int64_t>> integer_lists(const char* name, nb::handle lists) const;
  bool flag(const char* name, nb::handle value) const;
  std::optional<double> optional_number(const char* name, nb::handle value) const;

  Tensor tensor(const char* name, nb::handle value) { return tensor(name, value, device_); }
  std::optional<Tensor> optional_tensor(const char* name, nb::handle value) {
    if (value.is_none()) return std::nullopt;
    return tensor(name, value);
  }

  // A list of tensors or, if `stacked` may be, the slices of one along its first axis.
  std::vector<Tensor> tensors(const char* name, nb::handle values, bool stacked);
  // A tensor that is not Metal's, or a list of integers as one.
  Tensor indices(const char* name, nb::handle value);
  // Such indices, for the host to read. Those on a GPU are waited for.
  std::optional<Tensor> optional_host_indices(const char* name, nb::handle value);
  std::optional<Tensor> optional_indices(const char* name, nb::handle value) {
    return value.is_none() ? std::nullopt : std::optional(indices(name, value));
  }

  template <class Body>
  auto run(const Body& body) const {
    std::optional<StreamedCall> stream;
    if (find_streams(device_)) stream.emplace(device_, borrowed_);
    const ScopedThreadHost threads(uses_torch_ ? torch_threads() : nullptr);
    const ReleasedGil released;
    return body();
  }

 private:
  Tensor tensor(const char* name, nb::handle value, DLDevice reader);
  [[noreturn]] void refuse(const char* name, nb::handle value, const char* wanted) const;

  const char* operation_;
  DLDevice device_;
  bool uses_torch_ = false;
  mutable Borrowed borrowed_;
};

inline nb::object to_python(std::optional<Tensor> tensor) {
  return tensor ? nb::cast(Array{std::move(*tensor)}) : nb::none();
}

inline const Tensor* pointer(const std::optional<Tensor>& tensor) {
  return tensor ? &*tensor : nullptr;
}

}  // namespace kvx::python
