#include "base/interruption.h"

#include <pthread.h>

#include <algorithm>
#include <thread>

namespace kvx {
namespace {

thread_local Interruption* of_thread = nullptr;
thread_local Interruption* of_kernels = nullptr;

#ifdef __linux__
// Unlike polling, this wakes as soon as the mutex is free, so other threads cannot starve it.
void wait_for_mutex(std::mutex& mutex) {
  constexpr int64_t kSecond = 1'000'000'000;
  for (;;) {
    const auto end = std::chrono::system_clock::now() + kWaitSlice;
    const int64_t nanoseconds = std::chrono::nanoseconds(end.time_since_epoch()).count();
    const timespec deadline{.tv_sec = nanoseconds / kSecond, .tv_nsec = nanoseconds % kSecond};
    if (pthread_mutex_timedlock(mutex.native_handle(), &deadline) == 0) return;
    stop_waiting_if_requested();
  }
}
#else
void wait_for_mutex(std::mutex& mutex) {
  poll_interruptibly([&] { return mutex.try_lock(); });
}
#endif

}  // namespace

ScopedInterruption::ScopedInterruption(Interruption* interruption) : previous_(of_thread) {
  of_thread = interruption;
}

ScopedInterruption::~ScopedInterruption() { of_thread = previous_; }

Interruption* thread_interruption() noexcept { return of_thread; }

void stop_waiting_if_requested() {
  if (is_requested(of_thread)) throw Interrupted{.was_waiting = true};
}

std::unique_lock<std::mutex> lock_interruptibly(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock.owns_lock()) return lock;
  if (!of_thread) return std::unique_lock(mutex);
  wait_for_mutex(mutex);
  return std::unique_lock(mutex, std::adopt_lock);
}

void poll_interruptibly(const std::function<bool()>& is_done) {
  using Clock = std::chrono::steady_clock;
  // No sleep is shorter than about 50 microseconds, which would be much of a wait below this.
  constexpr std::chrono::microseconds kYieldTime{500};
  const Clock::time_point start = Clock::now();
  while (!is_done()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited >= kWaitSlice) stop_waiting_if_requested();
    if (waited < kYieldTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, kWaitSlice));
    }
  }
}

StoppableKernels::StoppableKernels() {
  throw_if_stopped();
  of_kernels = interruption_;
}

StoppableKernels::~StoppableKernels() { of_kernels = nullptr; }

void StoppableKernels::throw_if_stopped() const {
  if (is_requested(interruption_)) throw Interrupted{};
}

Interruption* kernel_interruption() noexcept { return of_kernels; }

}  // namespace kvx
