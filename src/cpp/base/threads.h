#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#include "kvx/threads.h"

namespace kvx {

inline constexpr int64_t kMaxThreads = 1024;
// Copying this much pays for waking one more thread.
inline constexpr int64_t kBytesPerThread = 1 << 17;

// The threads to use for a job that could keep `useful` of them busy.
inline int threads_for(int64_t useful) {
  return useful > 1 ? static_cast<int>(std::min<int64_t>(useful, get_num_threads())) : 1;
}

// Whether the user, rather than the default, chose the number of threads.
bool threads_were_set();

// Calls work(argument) on this thread and on any others that come in time, and waits for them.
void run_on_threads(int threads, void (*work)(void*), void* argument) noexcept;

// Calls body(task, worker) once for each task, lowest first. Calls that run at the same time have
// different workers, all below `threads`. The body must not throw.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) noexcept {
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  std::atomic<int64_t> next_task = 0;
  std::atomic<int> next_worker = 0;
  auto drain = [&] {
    const int worker = next_worker.fetch_add(1, std::memory_order_relaxed);
    if (worker >= threads) return;
    for (int64_t task; (task = next_task.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      body(task, worker);
    }
  };
  run_on_threads(
      static_cast<int>(std::min<int64_t>(threads, tasks)),
      [](void* argument) { (*static_cast<decltype(drain)*>(argument))(); }, &drain);
}

// The same for a body(task) that may throw. It stops at the first error, and throws that.
template <class Body>
void fallible_for(int64_t tasks, int threads, const Body& body) {
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  parallel_for(tasks, threads, [&](int64_t task, int) {
    try {
      if (!failed) body(task);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace kvx
