// Spreading a loop over threads: kvx's own, or those of a ThreadHost.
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

// Returns how many threads this thread's calls may use: its ThreadHost's, or get_num_threads().
int available_threads();

// Returns how many threads to use for a job that could keep `useful` of them busy.
inline int threads_for(int64_t useful) {
  if (useful <= 1) return 1;
  return static_cast<int>(std::min<int64_t>(useful, available_threads()));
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
  auto run_tasks = [&] {
    const int worker = next_worker.fetch_add(1, std::memory_order_relaxed);
    // A ThreadHost may bring more threads than it was asked for.
    if (worker >= threads) return;
    for (;;) {
      const int64_t task = next_task.fetch_add(1, std::memory_order_relaxed);
      if (task >= tasks) return;
      body(task, worker);
    }
  };
  const auto call = [](void* function) { (*static_cast<decltype(run_tasks)*>(function))(); };
  run_on_threads(static_cast<int>(std::min<int64_t>(threads, tasks)), call, &run_tasks);
}

// Like parallel_for, but calls body(task), which may throw. The first error ends the loop, and is
// thrown here.
template <class Body>
void fallible_for(int64_t tasks, int threads, const Body& body) {
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  parallel_for(tasks, threads, [&](int64_t task, int) {
    try {
      if (!failed) body(task);
    } catch (...) {
      const bool is_first = !failed.exchange(true);
      if (is_first) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace kvx
