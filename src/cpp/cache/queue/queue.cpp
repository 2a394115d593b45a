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
#include "base/interruption.h"
#include "base/message.h"
#include "cache/queue/cancel.h"
#include "cache/queue/queued_call.h"

namespace kvx {
namespace {

// A call stays in one node from its making to its end, and only moves from list to list.
using Calls = std::list<core::QueuedCall>;

// fork() waits until all queues are idle, since a child has no thread to finish their calls.
struct AllQueues {
  std::mutex submitting;
  std::atomic<uint32_t> unfinished = 0;
};

AllQueues& all_queues();

void wait_and_block_submitting() {
  AllQueues& all = all_queues();
  all.submitting.lock();
  for (uint32_t count = all.unfinished; count > 0; count = all.unfinished)
    all.unfinished.wait(count);
}

void allow_submitting() { all_queues().submitting.unlock(); }

AllQueues& all_queues() {
  static AllQueues* const instance = [] {
    // Handlers that are registered later run first, and the caches must still be unlocked then.
    const ForkSafeMutex registers_its_handlers;
    auto* const made = new AllQueues;
    pthread_atfork(wait_and_block_submitting, allow_submitting, allow_submitting);
    return made;
  }();
  return *instance;
}

}  // namespace

// The queue's thread never destroys a call, as that releases tensors, which may need their
// framework's lock. Instead, each method takes the finished calls and drops them as it returns.
class Queue::Worker {
 public:
  Worker() = default;
  Worker(void* stream, int device)
      : streams_(&get_streams(cuda_device(device))), stream_(stream), device_(device) {}

  ~Worker() {
    Thread& thread = thread_of_this_process();
    {
      const std::lock_guard lock(thread.mutex);
      thread.stopping = true;
    }
    thread.changed.notify_all();
    if (thread.handle.joinable()) thread.handle.join();
  }

  void submit(Calls call) {
    if (streams_) start_after_stream(call.front());
    Calls finished;
    const std::lock_guard order(all_queues().submitting);
    Thread& thread = thread_of_this_process();
    if (!thread.handle.joinable()) thread.handle = std::thread([this, &thread] { work(thread); });
    const std::lock_guard lock(thread.mutex);
    call.front().take_ticket();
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
    Thread& thread = thread_to_wait_for();
    std::unique_lock lock(thread.mutex);
    const auto is_done = [this, wanted = submitted_] { return completed_ >= wanted; };
    if (thread_interruption()) {
      while (!thread.changed.wait_for(lock, kWaitSlice, is_done)) stop_waiting_if_requested();
    } else {
      thread.changed.wait(lock, is_done);
    }
    finished.swap(finished_);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void cancel() {
    Calls finished;
    Thread& thread = thread_to_wait_for();
    std::unique_lock lock(thread.mutex);
    for (core::QueuedCall& call : waiting_) {
      if (call.is_from_this_thread()) call.cancel();
    }
    // A cancelled call that is behind others' work touches no tensor of the caller's any more.
    const auto is_ending = [this] {
      return !waiting_.empty() && waiting_.front().is_from_this_thread() &&
             waiting_.front().has_turn();
    };
    while (is_ending()) thread.changed.wait(lock);
    finished.swap(finished_);
  }

  void sync_stream() {
    if (!streams_) fail("sync_stream: the queue has no CUDA stream. Call sync.");
    Calls finished;
    std::unique_lock lock(thread_->mutex);
    const uint64_t wanted = submitted_;
    finished.swap(finished_);
    lock.unlock();
    const ScopedCudaStream scope(stream_, device_);
    streams_->wait_for_counter(*counter_, static_cast<uint32_t>(wanted));
    lock.lock();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void start_after_stream(core::QueuedCall& call) const {
    // A GPU cache's work would queue up behind the stream, which is waiting for that work.
    if (call.device().streams()) {
      fail("a queue with a CUDA stream is for caches on the CPU, but this one is on ",
           device_text(call.device().id()), ". Call it without a queue.");
    }
    const ScopedCudaStream scope(stream_, device_);
    call.start_after(streams_->mark_for_host());
  }

  struct Thread {
    std::mutex mutex;  // also guards the Worker's lists, counts and error
    std::condition_variable changed;
    std::thread handle;
    bool stopping = false;
    ForkDetector process;
  };

  // A forked child can neither use nor destroy its parent's Thread, so it makes a new one in place.
  Thread& thread_of_this_process() {
    if (thread_->process.is_in_child()) new (thread_.get()) Thread;
    return *thread_;
  }

  Thread& thread_to_wait_for() {
    const std::lock_guard order(all_queues().submitting);
    return thread_of_this_process();
  }

  void work(Thread& thread) {
    core::CallOrder::mark_queue_thread();
    std::unique_lock lock(thread.mutex);
    for (;;) {
      thread.changed.wait(lock, [&] { return !waiting_.empty() || thread.stopping; });
      if (waiting_.empty()) return;
      core::QueuedCall& call = waiting_.front();
      std::exception_ptr error = error_;
      const bool is_skipped = error != nullptr;
      lock.unlock();
      error = call.run_in_turn(std::move(error));
      lock.lock();
      // `sync` may have reported the earlier error meanwhile, and it must not come back.
      if (!is_skipped) error_ = std::move(error);
      finished_.splice(finished_.end(), waiting_, waiting_.begin());
      ++completed_;
      if (counter_) ++*counter_;
      thread.changed.notify_all();
      --all_queues().unfinished;
      all_queues().unfinished.notify_all();
    }
  }

  const std::unique_ptr<Thread> thread_ = std::make_unique<Thread>();
  Calls waiting_;
  Calls finished_;
  uint64_t submitted_ = 0;
  uint64_t completed_ = 0;
  Streams* const streams_ = nullptr;
  // A copy of `completed_` that the stream can wait for.
  std::atomic<uint32_t>* const counter_ = streams_ ? &streams_->make_counter() : nullptr;
  void* const stream_ = nullptr;
  const int device_ = 0;
  std::exception_ptr error_;
};

namespace {

template <class... Arguments>
Calls make_call(const Arguments&... arguments) {
  Calls call;
  call.emplace_back(arguments...);
  return call;
}

}  // namespace

Queue::Queue() : worker_(std::make_unique<Worker>()) {}

Queue::Queue(void* cuda_stream, int cuda_device)
    : worker_(std::make_unique<Worker>(cuda_stream, cuda_device)) {}

Queue::~Queue() = default;

void Queue::append(const Sequence& sequence, int64_t layer, const Tensor& k, const Tensor& v) {
  worker_->append(make_call(sequence, layer), k, v);
}

void Queue::append(const Batch& batch, int64_t layer, const Tensor& k, const Tensor& v,
                   Counts counts) {
  worker_->append(make_call(batch, layer, counts), k, v);
}

Attention Queue::attend(const Sequence& sequence, int64_t layer, const Tensor& q,
                        const AttendOptions& options) {
  return worker_->attend(make_call(sequence, layer), q, options);
}

Attention Queue::attend(const Batch& batch, int64_t layer, const Tensor& q,
                        const AttendOptions& options, Counts counts) {
  return worker_->attend(make_call(batch, layer, counts), q, options);
}

void Queue::sync() { worker_->sync(); }

void Queue::sync_stream() { worker_->sync_stream(); }

void core::QueueAccess::cancel(Queue& queue) { queue.worker_->cancel(); }

}  // namespace kvx
