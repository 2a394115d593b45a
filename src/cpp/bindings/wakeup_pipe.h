// Learning of Python's signals without the GIL, and without running their handlers.
#pragma once

#include <nanobind/nanobind.h>

#include <bitset>
#include <csignal>
#include <memory>

namespace kvx::python {

using SignalSet = std::bitset<NSIG>;

// While it lives, Python writes each signal's number to this pipe, as `signal.set_wakeup_fd` says.
// An event loop that had asked for those numbers still gets them all.
class WakeupPipe {
 public:
  // These need the GIL, and so does the destructor. The first comes once, before any other.
  static void prepare();
  // Returns null if the process has no descriptors left, or this is not the main thread.
  static std::unique_ptr<WakeupPipe> open();
  ~WakeupPipe();
  WakeupPipe(const WakeupPipe&) = delete;
  WakeupPipe& operator=(const WakeupPipe&) = delete;

  // Returns the signals since the last call. It never waits, and needs no GIL.
  SignalSet read() noexcept;

 private:
  WakeupPipe() = default;
  void uninstall() noexcept;

  // A handler's call may install a pipe over another. The GIL guards this list.
  static inline WakeupPipe* newest_ = nullptr;
  WakeupPipe* older_ = nullptr;

  int reading_end_ = -1;
  int writing_end_ = -1;
  int earlier_descriptor_ = -1;
  bool is_installed_ = false;
};

}  // namespace kvx::python
