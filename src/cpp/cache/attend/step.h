#pragma once

#include <cstdint>
#include <mutex>

#include "backend/checks.h"
#include "cache/paging/reservation.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx::core {

// One `append` or `attend` on one layer, for a lone sequence or a batch. It holds the cache's lock.
class LayerStep {
 public:
  LayerStep(const char* operation, CacheState& cache, int64_t layer, Sequences members,
            bool batched, Counts counts);

  void append(const Tensor& k, const Tensor& v);
  Attention attend(const Tensor& q, const AttendOptions& options);

 private:
  std::optional<int64_t> batch_axis() const;
  void check_keys_and_values(const Tensor& k, const Tensor& v) const;
  // Sets the segments to the tokens of `tensor`, which are the last or, if `appended`, the next.
  void split(const char* name, const Tensor& tensor, bool appended);
  // Unless they are packed, the queries may be fewer or more than the appended tokens.
  void set_counts(const Tensor& tensor);
  void add_importance(const AttendJob& job, const std::optional<AttendJob>& exact_job);
  SlotReservation claim() const { return {cache_, members_, layer_, segments_}; }
  // Appends `k` and `v`, runs `then`, and moves the cursors unless the device fails. It is
  // `awaited` if `then` delivers.
  template <class Then>
  void store_then(const Tensor& k, const Tensor& v, bool awaited, Then then);

  const std::unique_lock<std::mutex> lock_;
  CacheState& cache_;
  KVCacheManager& manager_;
  const Checks checks_;
  const int layer_;
  const LayerLayout& layout_;
  const Sequences members_;
  const bool batched_;
  const Counts counts_;
  std::vector<Segment>& segments_;
};

}  // namespace kvx::core
