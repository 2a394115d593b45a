#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include "base/interruption.h"
#include "base/warning.h"
#include "cache/attend/step.h"
#include "cache/attend/tensor_options.h"
#include "kvx/cache.h"

namespace kvx::core {

// An `append` or an `attend` with its own copy of every argument. It points into itself.
class QueuedCall final : private Interruption {
 public:
  QueuedCall(const Sequence& sequence, int64_t layer);
  QueuedCall(const Batch& batch, int64_t layer, Counts counts);
  // Passes the call's warnings on to the thread that collects the finished call.
  ~QueuedCall();
  QueuedCall(const QueuedCall&) = delete;
  QueuedCall& operator=(const QueuedCall&) = delete;

  void set_append(const Tensor& k, const Tensor& v);
  // Returns the tensors that the call will fill.
  Attention set_attend(const Tensor& q, const AttendOptions& options);
  // Makes the call wait for the GPU work that computes its tensors.
  void start_after(std::shared_ptr<const Mark> mark) { inputs_ready_ = std::move(mark); }

  Device& device() const { return cache_.device(); }
  // Gives the call its place among all queued calls on its cache.
  void take_ticket() { ticket_ = cache_.call_order().take_ticket(); }
  bool has_turn() const { return cache_.call_order().has_turn(ticket_); }
  // Waits for that place, and runs the call unless it is cancelled or there is an `earlier_error`.
  // Returns the error that kept it from running, if any.
  std::exception_ptr run_in_turn(std::exception_ptr earlier_error) noexcept;

  bool is_from_this_thread() const { return caller_ == std::this_thread::get_id(); }
  void cancel() noexcept { is_cancelled_ = true; }

 private:
  bool is_requested() noexcept override { return is_cancelled_; }
  void mark_current_stream();
  void run();
  void fill_results_with_nan() const noexcept;

  const std::variant<Sequence, Batch> handle_;  // keeps the cache and the members alive
  CacheState& cache_;
  const int64_t layer_;
  SequenceState* lone_member_ = nullptr;
  std::vector<int64_t> counts_;
  StepTarget target_;
  std::optional<Tensor> q_;  // none for an append
  OwnedAttendOptions arguments_;
  std::vector<Tensor> allocated_results_;
  std::shared_ptr<const Mark> inputs_ready_;
  WarningList warnings_;
  CallOrder::Ticket ticket_ = 0;
  const std::thread::id caller_ = std::this_thread::get_id();
  // A call prepares to be stopped in its course only if a direct one of its caller's would.
  const bool is_stoppable_ = thread_interruption() != nullptr;
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace kvx::core
