#include "kvx/queue.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "backend/current_stream.h"
#include "base/fork_safe_mutex.h"
#include "base/message.h"
#include "cache/queue/queued_call.h"

namespace kvx {
namespace {

using Calls = std::list<core::QueuedCall>;

// fork() waits until all queues are idle, since a child has no thread to finish their calls.
struct AllQueues {
  std::mutex submitting;
  std::atomic<uint32_t> unfinished = 0;
};

AllQueues& all_queues() {
  static AllQueues* const instance = [] {
    // Handlers that are registered later run first, and the caches must still be unlocked then.
    const ForkSafeMutex registers_its_handlers;
    auto* made = new AllQueues;
    pthread_atfork(
        [] {
          AllQueues& all = all_queues();
          all.submitting.lock();
          for (uint32_t count; (count = all.unfinished) > 0;) all.unfinished.wait(count);
        },
        [] { all_queues().submitting.unlock(); }, [] { all_queues().submitting.unlock(); });
    return made;
  }();
  return *instance;
}

}  // namespace

// The thread never destroys a call: that releases tensors, which may need their framework's lock.
class Queue::Worker {
 public:
  Worker() = default;
  Worker(void* stream, int device)
      : gpu_(&get_streams(cuda_device(device))), stream_(stream), device_(device) {}

  ~Worker() {
    Thread& thread = this_process();
    {
      const std::lock_guard lock(thread.mutex);
      thread.stopping = true;
    }
    thread.changed.notify_all();
    if (thread.handle.joinable()) thread.handle.join();
  }

  void submit(Calls call) {
    if (gpu_) hold_until_stream(call.front());
    Calls finished;
    const std::lock_guard order(all_queues().submitting);
    Thread& thread = this_process();
    if (!thread.handle.joinable()) thread.handle = std::thread([this, &thread] { work(thread); });
    const std::lock_guard lock(thread.mutex);
    call.front().ticket = call.front().turns().take();
    ++all_queues().unfinished;
    ++submitted_;
    waiting_.splice(waiting_.end(), call);
    finished.swap(finished_);
    thread.changed.notify_all();
  }

  void append(Calls call, const Tensor& k, const Tensor& v) {
    call.front().set_append(k, v);
    submit(std::move(call));
  }

  Attention attend(Calls call, const Tensor& q, const AttendOptions& options) {
    Attention result = call.front().set_attend(q, options);
    submit(std::move(call));
    return result;
  }

  void sync() {
    Calls finished;
    std::unique_lock order(all_queues().submitting);
    Thread& thread = this_process();
    order.unlock();
    std::unique_lock lock(thread.mutex);
    thread.changed.wait(lock, [this, wanted = submitted_] { return completed_ >= wanted; });
    finished.swap(finished_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void sync_stream() {
    if (!gpu_) fail("sync_stream: the queue has no CUDA stream. Call sync.");
    Calls finished;
    std::unique_lock lock(thread_->mutex);
    const uint64_t wanted = submitted_;
    finished.swap(finished_);
    lock.unlock();
    const ScopedCudaStream own(stream_, device_);
    gpu_->wait_for_counter(*counter_, static_cast<uint32_t>(wanted));
    lock.lock();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void hold_until_stream(core::QueuedCall& call) const {
    // Its work would queue up behind the stream, which is waiting for it.
    if (find_streams(call.device())) {
      fail("a queue with a CUDA stream is for caches on the CPU, but this one is on ",
           device_text(call.device()), ". Call it without a queue.");
    }
    const ScopedCudaStream own(stream_, device_);
    call.after = gpu_->mark_for_host();
  }

  struct Thread {
    std::mutex mutex;  // also guards the Worker's lists, counts and error
    std::condition_variable changed;
    std::thread handle;
    bool stopping = false;
    const int64_t forks = forks_so_far();
  };

  // A forked child cannot use or destroy its parent's, so it starts afresh in the same place.
  Thread& this_process() {
    if (thread_->forks != forks_so_far()) new (thread_.get()) Thread;
    return *thread_;
  }

  void work(Thread& thread) {
    core::CallOrder::on_queue_thread = true;
    std::unique_lock lock(thread.mutex);
    for (;;) {
      thread.changed.wait(lock, [&] { return !waiting_.empty() || thread.stopping; });
      if (waiting_.empty()) return;
      core::QueuedCall& call = waiting_.front();
      std::exception_ptr error = error_;
      const bool skipped = error != nullptr;
      lock.unlock();
      call.turns().await(call.ticket);
      try {
        if (!skipped) call.run();
      } catch (...) {
        error = std::current_exception();
      }
      if (error) call.spoil();
      call.turns().finish();
      lock.lock();
      if (!skipped) error_ = std::move(error);
      finished_.splice(finished_.end(), waiting_, waiting_.begin());
      ++completed_;
      if (counter_) ++*counter_;
      thread.changed.notify_all();
      --all_queues().unfinished;
      all_queues().unfinished.notify_all();
    }
  }

  const std::unique_ptr<Thread> thread_ = std::make_unique<Thread>();
  Calls waiting_, finished_;
  uint64_t submitted_ = 0, completed_ = 0;
  Streams* const gpu_ = nullptr;
  std::atomic<uint32_t>* const counter_ =
      gpu_ ? &gpu_->make_counter() : nullptr;  // of completed calls
  void* const stream_ = nullptr;
  const int device_ = 0;
  std::exception_ptr error_;
};

namespace {

template <class Target>
Calls make_call(const Target& target, int64_t layer, Counts counts) {
  Calls call;
  call.emplace_back(target, layer, counts);
  return call;
}

}  // namespace

Queue::Queue() : worker_(std::make_unique<Worker>()) {}

Queue::Queue(void* cuda_stream, int cuda_device)
    : worker_(std::make_unique<Worker>(cuda_stream, cuda_device)) {}

Queue::~Queue() = default;

void Queue::append(const Sequence& sequence, int64_t layer, const Tensor& k, const Tensor& v) {
  worker_->append(make_call(sequence, layer, {}), k, v);
}

void Queue::append(const Batch& batch, int64_t layer, const Tensor& k, const Tensor& v,
                   Counts counts) {
  worker_->append(make_call(batch, layer, counts), k, v);
}

Attention Queue::attend(const Sequence& sequence, int64_t layer, const Tensor& q,
                        const AttendOptions& options) {
  return worker_->attend(make_call(sequence, layer, {}), q, options);
}

Attention Queue::attend(const Batch& batch, int64_t layer, const Tensor& q,
                        const AttendOptions& options, Counts counts) {
  return worker_->attend(make_call(batch, layer, counts), q, options);
}

void Queue::sync() { worker_->sync(); }

void Queue::sync_stream() { worker_->sync_stream(); }

}  // namespace kvx
