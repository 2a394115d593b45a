// One call from Python: its arguments, and running it without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings/array.h"
#include "bindings/signals.h"
#include "bindings/torch.h"
#include "bindings/unawaited.h"
#include "bindings/warnings.h"
#include "bindings/xla_targets.h"
#include "kvx/error.h"

namespace kvx::python {

// While it lives, other Python threads run, and this one must touch no Python object.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // An exiting interpreter unwinds its daemon threads here. Leaving a destructor that way would
      // abort the process, so the thread sleeps until the process ends.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// Checks and converts arguments, as nanobind's own conversions would fail with a list of signatures
// instead of a reason. In each conversion, `name` is what an error calls the argument.
class Call {
 public:
  using Named = std::vector<std::pair<std::string, nb::handle>>;

  // `device` is where the call computes. If that is the host, the first tensor on a device with
  // streams moves the call there.
  explicit Call(const char* operation, DLDevice device = kHost)
      : operation_(operation), device_(device) {}

  const char* operation() const { return operation_; }
  // For a call that may run out of GPU memory when it has already written a result.
  void forbid_retry() { may_retry_ = false; }
  // For a call that another thread runs, which so cannot follow `kvx.metal.no_wait`.
  void keep_waiting() { may_skip_wait_ = false; }

  bool flag(const char* name, nb::handle value) const;
  int64_t integer(const char* name, nb::handle value) const;
  std::vector<int64_t> integers(const char* name, nb::handle values) const;
  std::vector<std::vector<int64_t>> integer_lists(const char* name, nb::handle lists) const;

  Tensor tensor(const char* name, nb::handle value, Memory memory = Memory::kAny) {
    return take_tensor(name, value, device_, memory);
  }
  // An operation takes its pools first, or whatever it works on. If all are on a GPU that shares
  // the host's memory, the call moves there if it `is_heavy` or need not wait. A light one is
  // quicker on the host than a wait for the GPU.
  std::vector<Tensor> pools(const Named& values, Memory memory, bool is_heavy = false);
  // Names the entries of a list.
  Named entries(const char* name, nb::handle values) const;
  // Takes a list of tensors as `pools` does, or one tensor, whose slices along the first axis it
  // returns. Only the `first` such argument can move the call.
  std::vector<Tensor> tensor_list_or_stack(const char* name, nb::handle values, bool is_first);
  // Takes a tensor or a list of integers. The result is on the host if its memory is the host's.
  Tensor indices(const char* name, nb::handle value);
  // Takes the same, and waits for a host copy of indices that are on a GPU.
  Tensor host_indices(const char* name, nb::handle value) const;

  // These return nothing for None.
  std::optional<double> optional_number(const char* name, nb::handle value) const;
  std::optional<int64_t> optional_integer(const char* name, nb::handle value) const;
  std::optional<std::vector<int64_t>> optional_integers(const char* name, nb::handle values) const;
  std::optional<Tensor> optional_tensor(const char* name, nb::handle value,
                                        Memory memory = Memory::kAny);
  std::optional<Tensor> optional_indices(const char* name, nb::handle value);

  // Runs body() without the GIL, in the caller's stream, and on torch's threads if a tensor is
  // torch's. Convert all the arguments first. A signal, or a GPU whose memory torch
  // has cached, may make body() throw and run again.
  template <class Body>
  auto run(const Body& body) const {
    wait_for_xla();
    const WarnOnReturn warnings;
    std::optional<StreamedCall> stream;
    if (find_streams(device_)) stream.emplace(device_, gpu_arguments_);
    std::optional<UnawaitedCall> unawaited;
    if (shared_arguments_.has_any()) unawaited.emplace(shared_arguments_, may_skip_wait_);
    const ScopedThreadHost threads(uses_torch_ ? torch_threads() : nullptr);
    SignalWatch signals;
    for (bool may_free_memory = stream && may_retry_;;) {
      Interrupted stop;
      try {
        const ScopedInterruption interruption(signals.interruption());
        const ReleasedGil released;
        return body();
      } catch (const Interrupted& caught) {
        stop = caught;
      } catch (const CacheFullError&) {
        if (!may_free_memory || !stream->met_shortage() || !empty_torch_cache()) throw;
        may_free_memory = false;
        continue;
      }
      signals.run_handlers(stop);
    }
  }

 private:
  // `reader` is the device that will read the tensor.
  Tensor take_tensor(const char* name, nb::handle value, DLDevice reader, Memory memory);
  Array take_checked(const char* name, nb::handle value, Memory memory) const;
  Tensor give_to(DLDevice reader, Array array, nb::handle value);
  [[noreturn]] void refuse(const char* name, nb::handle value, const char* wanted) const;

  const char* operation_;
  DLDevice device_;
  bool uses_torch_ = false;
  bool may_retry_ = true;
  bool may_skip_wait_ = true;
  mutable GpuArguments gpu_arguments_;
  mutable SharedArguments shared_arguments_;
};

// Returns an Array, or None.
nb::object to_python(std::optional<Tensor> tensor);

}  // namespace kvx::python
