// Stopping a call that waits or computes for long. A thread without an Interruption never stops.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>

namespace kvx {

// What a stopped call throws. It has changed nothing, and may be made again. This is no
// std::exception, as only the one who set the Interruption should catch it.
struct Interrupted {
  bool was_waiting = false;  // rather than computing
};

class Interruption {
 public:
  // Any thread may ask, and often. Once the answer is yes, it stays so until the call has ended.
  virtual bool is_requested() noexcept = 0;

 protected:
  ~Interruption() = default;
};

inline bool is_requested(Interruption* interruption) noexcept {
  return interruption && interruption->is_requested();
}

// While it lives, this thread's calls obey `interruption`, which may be null.
class ScopedInterruption {
 public:
  explicit ScopedInterruption(Interruption* interruption);
  ~ScopedInterruption();
  ScopedInterruption(const ScopedInterruption&) = delete;
  ScopedInterruption& operator=(const ScopedInterruption&) = delete;

 private:
  Interruption* const previous_;
};

Interruption* thread_interruption() noexcept;

// ---- Waiting. These throw Interrupted. ----

// A wait looks at the thread's Interruption this often, and for the first time after this long.
inline constexpr std::chrono::milliseconds kWaitSlice{10};

// Ends a slice of a wait.
void stop_waiting_if_requested();
std::unique_lock<std::mutex> lock_interruptibly(std::mutex& mutex);
// Waits by polling, for what offers no wait with a timeout.
void poll_interruptibly(const std::function<bool()>& is_done);

// ---- Computing ----

// While it lives, the kernels that this thread starts may leave their work undone. So its maker
// must be able to undo them, and must call throw_if_stopped before it relies on them.
class StoppableKernels {
 public:
  // Throws if the interruption is requested already.
  StoppableKernels();
  ~StoppableKernels();
  StoppableKernels(const StoppableKernels&) = delete;
  StoppableKernels& operator=(const StoppableKernels&) = delete;

  void throw_if_stopped() const;

 private:
  Interruption* const interruption_ = thread_interruption();
};

// Returns what the kernels that this thread starts should obey, or null if they must finish.
Interruption* kernel_interruption() noexcept;

}  // namespace kvx
