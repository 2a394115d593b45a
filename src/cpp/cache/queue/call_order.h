#pragma once

#include <atomic>
#include <cstdint>

#include "base/interruption.h"

namespace kvx::core {

// Orders a cache's queued calls among themselves, and its direct calls after them. Each queued call
// takes a ticket, and runs once all earlier tickets are finished.
class CallOrder {
 public:
  using Ticket = uint32_t;

  Ticket take_ticket() { return issued_++; }
  bool has_turn(Ticket ticket) const { return is_reached(ticket, finished_); }
  void wait_for_turn(Ticket ticket) const {
    for (;;) {
      const Ticket finished = finished_;
      if (is_reached(ticket, finished)) return;
      finished_.wait(finished);
    }
  }
  void finish_turn() {
    ++finished_;
    finished_.notify_all();
  }

  // Waits for all calls that are queued so far, unless this thread is the one that runs them.
  void wait_for_queued() const {
    const Ticket ticket = issued_;
    if (has_turn(ticket) || is_queue_thread_) return;
    if (thread_interruption()) {
      poll_interruptibly([&] { return has_turn(ticket); });
    } else {
      wait_for_turn(ticket);
    }
  }
  static void mark_queue_thread() { is_queue_thread_ = true; }

 private:
  // The signed difference stays right when the counters wrap around.
  static bool is_reached(Ticket ticket, Ticket finished) {
    return static_cast<int32_t>(ticket - finished) <= 0;
  }

  static inline thread_local bool is_queue_thread_ = false;
  std::atomic<Ticket> issued_ = 0;
  std::atomic<Ticket> finished_ = 0;
};

}  // namespace kvx::core
