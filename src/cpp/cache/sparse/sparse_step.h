#pragma once

#include <optional>
#include <span>

#include "backend/checks.h"
#include "cache/state.h"

namespace kvx::core {

// Which blocks the queries of one `attend` see.
class SparseStep {
 public:
  // Checks the options. The segments need their `count`, `end` and gap.
  SparseStep(CacheState& cache, Sequences members, int layer, const Checks& checks,
             const AttendOptions& options, const AttendJob& job, bool batched);

  bool may_skip_blocks() const { return rule_ || named_lists_; }
  // The job's segments, with one for each list of blocks where a query sees only some.
  std::span<Segment> narrow(const AttendJob& job);

 private:
  void take_named(const Checks& checks, const Tensor& blocks, const AttendJob& job, bool batched);
  // Null if the budget covers everything.
  const Choice* choose(const AttendJob& job, const Segment& segment);
  const Choice* reusable(const Contents& contents, int lists, int64_t length) const;

  CacheState& cache_;
  const Sequences members_;
  const int layer_;
  std::optional<SparseRule> rule_;
  int named_lists_ = 0;
};

// Makes the anchors of the full blocks that have any of the tokens [start, stop).
void refresh_anchors(CacheState& cache, const Contents& contents, int layer, int64_t start,
                     int64_t stop, int64_t length);
void zero_importance(CacheState& cache, const Contents& contents, int layer, int64_t start,
                     int64_t stop);
// Throws unless the layer has anchors and importance.
void check_summarized(const char* operation, const CacheState& cache, int layer);

}  // namespace kvx::core
