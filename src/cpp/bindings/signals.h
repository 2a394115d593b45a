// Python's signals during a call that runs without the GIL.
#pragma once

#include <memory>

#include "base/interruption.h"

namespace kvx::python {

// A handler is any Python code: it may call kvx, or wait for a thread that does. So it never runs
// inside a call. A signal stops the call, which undoes itself and lets go of its cache. Then the
// handlers run, and unless one raises, the call starts again.
//
// Listening for signals takes system calls, which a short call must not pay for. So the first
// attempt stops as soon as it turns out to be long, and only the later ones listen.
class SignalWatch {
 public:
  // These need the GIL.
  SignalWatch();
  ~SignalWatch();

  // What the next attempt obeys. It is null outside the main thread, where no handler runs.
  Interruption* interruption() const { return interruption_; }
  // Comes between two attempts. Throws what a handler raises.
  void run_handlers(const Interrupted& stop);

 private:
  class Listener;

  void listen();

  Interruption* interruption_ = nullptr;
  std::unique_ptr<Listener> listener_;
};

// The module calls this once, as it is imported.
void prepare_for_signals();

}  // namespace kvx::python
