// One cache's work on the GPU: launches are recorded here, and encoded only when a call needs them
// to run. So an edit's launches go wherever the next step goes.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "metal/commands.h"
#include "metal/staging.h"

namespace kvx::metal {

class Stream {
 public:
  // `aftermath` ends the message of a failure that cost no stored token.
  explicit Stream(const char* aftermath) : aftermath_(aftermath) {}

  void use_queue(void* queue) { host_queue_ = checked_queue(queue); }
  // Whether work that kvx does not know of may still be computing a call's tensors.
  bool follows_host() const { return host_queue_ || current_no_wait(); }
  Staging& staging() { return staging_; }

  // ---- Recording ----

  void record(Launch launch);
  // Records a launch that the next attention may take over. Any other use of the stream keeps it.
  void hold(Launch launch);
  bool is_holding() const { return !held_.empty(); }
  void drop_held() noexcept { held_.clear(); }
  // Calls body(), which records. If that throws, the call's launches and outputs are forgotten, as
  // its tensors may be gone when they would run.
  template <class Body>
  void record_call(const Body& body) {
    try {
      body();
    } catch (...) {
      forget_call();
      throw;
    }
  }
  // Notes that the recorded launches overwrite tokens, which are lost if they fail.
  void note_overwrite() { overwrites_ = true; }

  // ---- Ending a call. These throw DeviceError. ----

  // For an edit, which may run with any later call.
  void keep();
  // For a store that is done with the caller's tensors when this returns.
  void finish_store(bool uses_callers_memory);
  // Sends the launches, and waits unless the thread has asked not to and has no result on the host.
  void deliver();
  // Waits for all of the cache's work.
  void wait();
  // Also waits for what the host has put before it.
  void synchronize();
  // Whether those two can be called without failing or stalling a host that has asked for no wait.
  bool may_wait() const;
  // Throws if they would be refused.
  void check_can_wait() const;
  bool is_claimed_by_another_thread() const;

  // ---- Failures ----

  // Once the planes are lost, check_planes and the waits throw until `reset`.
  void lose_planes(const char* reason) noexcept;
  bool has_lost_planes();
  void check_planes();
  // Forgets all work. What is on its way keeps its own buffers.
  void reset() noexcept;

 private:
  struct Sent {
    std::shared_ptr<const Submission> submission;
    bool has_tokens;  // that a caller takes as stored
  };

  void release_held();
  void forget_call() noexcept;
  void send(bool is_awaited);
  void send_part(size_t count, bool has_tokens);
  void follow_sent(void* queue, bool is_host_buffer);
  void finish_oldest();
  void wait_for_sent();

  const char* const aftermath_;
  Object host_queue_;
  Staging staging_;
  std::vector<Launch> recorded_;
  size_t kept_ = 0;  // So many of the first are of calls that have returned.
  std::vector<Launch> held_;
  bool overwrites_ = false;
  std::deque<Sent> sent_;
  bool are_planes_lost_ = false;
  // A fixed array needs no allocation, so noting a loss cannot fail.
  char loss_reason_[400] = {};
};

}  // namespace kvx::metal
