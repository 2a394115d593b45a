// Steps that a lazy framework runs when it evaluates its graph. Their tensors come only then.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/warning.h"
#include "kvx/cache.h"

namespace kvx::core {

class CacheState;

// What the deferred steps of some sequences share. Their framework runs them in order. Each builds
// on those before it, so after a failure none runs.
class DeferredChain {
 public:
  // Only the first reason is kept. This waits for a step that is running.
  void fail(const std::string& reason);
  // These need no wait.
  bool has_failed() const { return has_failed_; }
  std::string failure() const { return has_failed_ ? failure_ : ""; }
  // Passes the steps' warnings on to this thread.
  void pass_on_warnings();

 private:
  friend class DeferredStep;

  void note_failure(const std::string& reason);

  std::mutex running_;
  std::atomic<bool> has_failed_ = false;
  std::string failure_;  // It is written once, before the flag.
  std::mutex warning_mutex_;
  WarningList warnings_;
};

// All that is known of an `append` or an `attend` before its tensors are.
struct DeferredCall {
  std::variant<Sequence, Batch> target;
  int64_t layer;
  std::optional<std::vector<int64_t>> counts = {};  // of a packed batch
  bool causal = true;
  std::optional<double> scale = {};
  std::optional<Tensor> positions = {};  // on the host, with an owner that any thread may drop
};

// Null stands for a tensor that the step does not have. One without queries is an `append`.
struct DeferredTensors {
  const Tensor* q = nullptr;
  const Tensor* k = nullptr;
  const Tensor* v = nullptr;
  const Tensor* mask = nullptr;
  const Tensor* sink_logits = nullptr;
  const Tensor* out = nullptr;
};

class DeferredStep {
 public:
  DeferredStep(std::shared_ptr<DeferredChain> chain, DeferredCall call);
  ~DeferredStep() { finish(); }
  DeferredStep(const DeferredStep&) = delete;
  DeferredStep& operator=(const DeferredStep&) = delete;

  DLDevice device() const { return device_; }
  // Sets room aside for so many more tokens in each sequence, beside that of all other deferred
  // steps. Returns false if the cache may lack it. Only a direct call can then tell for sure.
  bool claim_room(int64_t tokens);
  // Whether it can go into a host's command buffer, if its first token has this index and it takes
  // so many multiplications.
  bool can_encode(int64_t first_index, double products) const;

  // Throws if the step fails, has run before, or follows one that failed.
  void run(const DeferredTensors& tensors);
  // For a step whose tensors could not be computed.
  void abandon(const std::string& reason);

 private:
  CacheState& cache() const;
  void call_with(const DeferredTensors& tensors);
  void finish() noexcept;

  const std::shared_ptr<DeferredChain> chain_;
  std::optional<DeferredCall> call_;  // until it has run, so that a graph holds no sequence longer
  const DLDevice device_;
  int64_t claimed_blocks_ = 0;
};

}  // namespace kvx::core
