#pragma once

#include <atomic>
#include <cstdint>

namespace kvx::core {

// Orders a cache's queued calls among themselves, and its direct calls after them.
class CallOrder {
 public:
  using Ticket = uint32_t;

  Ticket take() { return issued_++; }
  // Returns once all earlier tickets are done.
  void await(Ticket ticket) const {
    for (Ticket done; static_cast<int32_t>(ticket - (done = done_)) > 0;) done_.wait(done);
  }
  void finish() {
    ++done_;
    done_.notify_all();
  }
  // For a call with no ticket: waits for all that were queued before it.
  void await_queued() const {
    if (!on_queue_thread) await(issued_);
  }

  static inline thread_local bool on_queue_thread = false;

 private:
  std::atomic<Ticket> issued_ = 0;
  std::atomic<Ticket> done_ = 0;
};

}  // namespace kvx::core
