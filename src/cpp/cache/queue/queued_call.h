#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "backend/devices.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx::core {

// An `append` or an `attend` with its own copy of every argument. It points into itself.
class QueuedCall {
 public:
  template <class Target>
  QueuedCall(const Target& target, int64_t layer, Counts counts)
      : target_(target),
        cache_(Access::cache(target)),
        members_(Access::members(target)),
        layer_(layer) {
    if (Streams* streams = find_streams(device())) after = streams->mark();
    if (counts) counts_.emplace(counts->begin(), counts->end());
  }
  QueuedCall(const QueuedCall&) = delete;
  QueuedCall& operator=(const QueuedCall&) = delete;

  void set_append(const Tensor& k, const Tensor& v);
  // Returns the tensors that the call will fill.
  Attention set_attend(const Tensor& q, const AttendOptions& options);

  DLDevice device() const { return cache_->storage.device().id(); }
  CallOrder& turns() const { return cache_->turns; }
  void run();
  // Marks the results that kvx made for a call that did not run.
  void spoil() const noexcept;

  CallOrder::Ticket ticket = 0;
  std::shared_ptr<const Mark> after;  // the GPU work that makes its tensors

 private:
  const Tensor* hold(const Tensor* tensor);

  const std::variant<Sequence, Batch> target_;  // keeps the members alive
  const std::shared_ptr<CacheState> cache_;
  const std::vector<SequenceState*> members_;
  const int64_t layer_;
  std::optional<std::vector<int64_t>> counts_;
  std::list<Tensor> tensors_;
  const Tensor* q_ = nullptr;
  bool made_out_ = false, made_lse_ = false;
  AttendOptions options_;
};

}  // namespace kvx::core
