#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

#include "kvx/threads.h"

namespace kvx::ggml {

// ggml's threads as kvx's ThreadHost, for the nodes of one graph. ggml calls a custom node on all
// its threads, and waits for them before the next node. The first leads, and the others help it.
class Team final : public ThreadHost {
 public:
  // Calls `lead` on thread 0. On the others, it runs the jobs that `lead` posts, until that ends.
  template <class Lead>
  void work_on_node(int thread, int threads, const Lead& lead) noexcept {
    const int64_t node = arrivals_++ / threads;
    if (thread == 0) {
      threads_ = threads;
      lead();
      ++finished_nodes_;
    } else {
      wait_until([&] {
        help();
        return finished_nodes_ > node;
      });
    }
  }

  int threads() const noexcept override { return threads_; }

  // It waits only for the helpers that came in time, so one that is not running costs only its
  // help.
  bool run(int threads, void (*work)(void*), void* argument) noexcept override {
    work_ = work;
    argument_ = argument;
    finished_helpers_ = 0;
    openings_ = threads - 1;  // This comes last, as it lets the helpers read the job.
    work(argument);
    const int joined = threads - 1 - openings_.exchange(0);
    wait_until([&] { return finished_helpers_ == joined; });
    return true;
  }

 private:
  void help() {
    int openings = openings_;
    if (openings == 0 || !openings_.compare_exchange_strong(openings, openings - 1)) return;
    work_(argument_);
    ++finished_helpers_;
  }

  // It spins, as ggml's own barriers do, but soon gives way to any thread that lacks a core.
  template <class Condition>
  static void wait_until(const Condition& met) {
    constexpr int64_t kSpins = 1024;
    for (int64_t tries = 0; !met(); ++tries) {
      if (tries >= kSpins) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  }

  int threads_ = 1;
  void (*work_)(void*) = nullptr;
  void* argument_ = nullptr;
  std::atomic<int> openings_ = 0;
  std::atomic<int> finished_helpers_ = 0;
  std::atomic<int64_t> arrivals_ = 0;
  std::atomic<int64_t> finished_nodes_ = 0;
};

// Keeps a call on the thread that makes it.
class OneThread final : public ThreadHost {
 public:
  int threads() const noexcept override { return 1; }
  bool run(int, void (*work)(void*), void* argument) noexcept override {
    work(argument);
    return true;
  }
};

}  // namespace kvx::ggml
