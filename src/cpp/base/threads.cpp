#include "base/threads.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>

#include "base/cores.h"
#include "base/message.h"
#include "base/resources.h"

namespace kvx {
namespace {

std::atomic<int> chosen_threads = 0;
thread_local ThreadHost* thread_host = nullptr;

// A thread spins for long enough to bridge the gap between two layers of a model, and then sleeps.
constexpr std::chrono::microseconds kSpinTime{200};

// Returns false if the condition is not met within kSpinTime.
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

// kvx's own threads. A worker joins a job by taking one of its openings. The caller never waits for
// a worker that has not joined, so one that is asleep or missing costs only its help.
class WorkerThreads {
 public:
  void run(int workers, void (*work)(void*), void* argument) noexcept {
    // A second caller works alone rather than wait: the cores are busy either way.
    const bool was_busy = busy_.exchange(true);
    if (was_busy) {
      work(argument);
      return;
    }
    start_threads(workers);
    work_ = work;
    argument_ = argument;
    finished_ = 0;
    openings_ = workers;  // This comes last, as it lets the workers read the job.
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      for (int i = 0; i < workers; ++i) job_posted_.notify_one();
    }
    work(argument);
    const int unused_openings = openings_.exchange(0);
    const int joined = workers - unused_openings;
    while (!spin_until([&] { return finished_ == joined; })) std::this_thread::yield();
    busy_ = false;
  }

 private:
  void start_threads(int wanted) noexcept {
    try {
      for (; started_ < wanted; ++started_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      // The system has no more threads to give, and those that have started will do.
    }
  }

  bool try_to_join() {
    int openings = openings_;
    while (openings > 0) {
      if (openings_.compare_exchange_weak(openings, openings - 1)) return true;
    }
    return false;
  }

  void sleep_until_job() {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    // Even a worker that wakes too late goes back to spinning, as another job tends to follow.
    if (openings_ == 0) job_posted_.wait(lock);
    --sleepers_;
  }

  [[noreturn]] void serve() {
    // A count that the user has chosen may be meant for all the cores.
    if (!threads_were_set()) stay_on_performance_cores();
    for (;;) {
      if (spin_until([this] { return try_to_join(); })) {
        work_(argument_);
        ++finished_;
      } else {
        sleep_until_job();
      }
    }
  }

  std::atomic<bool> busy_ = false;
  int started_ = 0;
  void (*work_)(void*) = nullptr;
  void* argument_ = nullptr;
  std::atomic<int> openings_ = 0;
  std::atomic<int> finished_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable job_posted_;
};

// The object is never destroyed, as its threads never end. A forked child has none of them, so it
// builds a new object over the old one before any thread of its own can look.
WorkerThreads& worker_threads() {
  alignas(WorkerThreads) static std::byte storage[sizeof(WorkerThreads)];
  static WorkerThreads* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (storage) WorkerThreads; });
    return new (storage) WorkerThreads;
  }();
  return *instance;
}

}  // namespace

void set_num_threads(int64_t count) {
  check_within("set_num_threads", "the count", count, 1, kMaxThreads);
  chosen_threads = static_cast<int>(count);
}

int get_num_threads() {
  const int chosen = chosen_threads;
  if (chosen != 0) return chosen;
  static const int usable = std::min<int>(usable_cpus(), kMaxThreads);
  return usable;
}

ScopedThreadHost::ScopedThreadHost(ThreadHost* host) : previous_(thread_host) {
  thread_host = host;
}

ScopedThreadHost::~ScopedThreadHost() { thread_host = previous_; }

int available_threads() {
  const int lent = thread_host ? thread_host->threads() : 0;
  return lent > 0 ? std::min<int>(lent, kMaxThreads) : get_num_threads();
}

bool threads_were_set() { return chosen_threads != 0; }

void run_on_threads(int threads, void (*work)(void*), void* argument) noexcept {
  if (thread_host && thread_host->run(threads, work, argument)) return;
  worker_threads().run(threads - 1, work, argument);
}

}  // namespace kvx
