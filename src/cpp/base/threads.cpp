#include "base/threads.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>

#include "base/arithmetic.h"
#include "base/message.h"
#include "base/resources.h"

namespace kvx {
namespace {

std::atomic<int> chosen_threads = 0;
thread_local ThreadHost* thread_host = nullptr;

// Long enough to bridge the gap between two layers, short enough that an idle cache is idle.
constexpr std::chrono::microseconds kSpinTime{200};

template <class Condition>
bool spin_until(const Condition& met) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (met()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Helpers join a job while it has open seats. The caller never waits for one that has not joined,
// so a sleeping or missing helper costs only its help.
class HelperPool {
 public:
  void run(int helpers, void (*work)(void*), void* argument) noexcept {
    // A second caller works alone rather than wait: the cores are busy either way.
    if (busy_.exchange(true)) return work(argument);
    hire(helpers);
    work_ = work;
    argument_ = argument;
    finished_ = 0;
    seats_ = helpers;
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      for (int i = 0; i < helpers; ++i) job_posted_.notify_one();
    }
    work(argument);
    const int joined = helpers - seats_.exchange(0);
    while (!spin_until([&] { return finished_ == joined; })) std::this_thread::yield();
    busy_ = false;
  }

 private:
  void hire(int helpers) noexcept {
    try {
      for (; hired_ < helpers; ++hired_) std::thread([this] { help(); }).detach();
    } catch (const std::exception&) {
      // The system has no more threads to give; those we have will do.
    }
  }

  bool take_seat() {
    for (int seats = seats_; seats > 0;) {
      if (seats_.compare_exchange_weak(seats, seats - 1)) return true;
    }
    return false;
  }

  [[noreturn]] void help() {
    for (;;) {
      if (!spin_until([this] { return take_seat(); })) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        // Even a helper that wakes too late spins again: another job tends to follow.
        if (seats_ == 0) job_posted_.wait(lock);
        --sleepers_;
        continue;
      }
      work_(argument_);
      ++finished_;
    }
  }

  std::atomic<bool> busy_ = false;
  int hired_ = 0;
  void (*work_)(void*) = nullptr;
  void* argument_ = nullptr;
  std::atomic<int> seats_ = 0;
  std::atomic<int> finished_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable job_posted_;
};

// Never destroyed, as its helpers never end. A forked child has none of them, and starts afresh.
alignas(HelperPool) std::byte pool_storage[sizeof(HelperPool)];

HelperPool& pool() {
  static HelperPool* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (pool_storage) HelperPool; });
    return new (pool_storage) HelperPool;
  }();
  return *instance;
}

}  // namespace

void set_num_threads(int64_t count) {
  if (count < 1 || count > kMaxThreads) {
    fail("set_num_threads: the count is ", count, " but must be from 1 to ", kMaxThreads, ".");
  }
  chosen_threads = static_cast<int>(count);
}

int get_num_threads() {
  if (const int chosen = chosen_threads) return chosen;
  static const int usable = std::min<int>(usable_cpus(), kMaxThreads);
  return usable;
}

ScopedThreadHost::ScopedThreadHost(ThreadHost* host) : previous_(thread_host) {
  thread_host = host;
}

ScopedThreadHost::~ScopedThreadHost() { thread_host = previous_; }

bool threads_were_set() { return chosen_threads != 0; }

void run_on_threads(int threads, void (*work)(void*), void* argument) noexcept {
  if (thread_host && thread_host->run(threads, work, argument)) return;
  pool().run(threads - 1, work, argument);
}

}  // namespace kvx
