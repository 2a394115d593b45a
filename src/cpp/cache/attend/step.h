#pragma once

#include <cstdint>
#include <mutex>
#include <optional>

#include "backend/checks.h"
#include "base/interruption.h"
#include "cache/attend/step_target.h"
#include "cache/attend/step_undo.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx::core {

// The kernels must be able to read a layer's keys as they read values.
bool can_attend_to_latents(const Layout& layout, int layer);

// One `append` or `attend` on one layer. It holds the cache's lock. A long one throws Interrupted
// if its thread's Interruption asks for that.
class LayerStep {
 public:
  LayerStep(const char* operation, CacheState& cache, int64_t layer, const StepTarget& target);
  ~LayerStep();

  void append(const Tensor& k, const Tensor& v);
  Attention attend(const Tensor& q, const AttendOptions& options);
  // Like `attend`, but it weighs the keys themselves, as latent attention does.
  Attention attend_to_latents(const Tensor& q, const AttendOptions& options);
  // Takes the queries of the latest tokens, for which the caller attends by itself.
  void note_queries(const Tensor& q);

 private:
  PagedTokens& tokens_of(const Segment& segment) const {
    return target_.members[segment.batch]->contents().tokens;
  }
  void make_segments(const char* name, const Tensor& tensor, bool is_appended);
  void set_counts(const Tensor& tensor);
  void prepare_centring(const Tensor* q, const Tensor* k, const Tensor* v);
  void set_planes(AttendJob& job);
  void wait_before_copying(const Tensor& q, const AttendOptions& options);
  double work_of_attend(const AttendJob& job, const AttendOptions& options, bool is_sparse) const;
  template <class Step>
  void run_step(StepKind kind, const Step& step);
  void make_stoppable_if_long(double work);
  void throw_if_stopped() const {
    if (stoppable_) stoppable_->throw_if_stopped();
  }
  Attention try_attend(const Tensor& q, const AttendOptions& options);
  std::optional<AttendJob> run_attention(AttendJob& job, std::span<Segment> seen, const Tensor& out,
                                         bool is_sparse, bool is_prepared);
  template <class Then>
  void store_then(const Tensor& k, const Tensor& v, bool is_awaited, const Then& then);
  void store(const Tensor& k, const Tensor& v, bool is_awaited);
  void add_importance(const AttendJob& job, const std::optional<AttendJob>& exact_job);

  const std::unique_lock<std::mutex> lock_;
  CacheState& cache_;
  KVCacheManager& manager_;
  const Checks checks_;
  const int layer_;
  const LayerLayout& layout_;
  const StepTarget target_;
  StepMemory& memory_;
  std::vector<Segment>& segments_;
  // Only a long step has these two.
  std::optional<StoppableKernels> stoppable_;
  std::optional<StepUndo> undo_;
  bool has_room_for_undo_ = true;
  bool weighs_keys_ = false;
};

}  // namespace kvx::core
