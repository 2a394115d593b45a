#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/checks.h"
#include "cache/paging/storage.h"
#include "cache/sequence_state.h"
#include "cache/sparse/sketch_step.h"

namespace kvx::core {

// Decides which blocks the queries of an `attend` see. A segment's `batch` is its index among the
// `members`.
class SparseStep {
 public:
  explicit SparseStep(Storage& storage)
      : storage_(storage), layout_(storage.layout()), sketch_(storage) {}

  // Checks a call's options, before anything is stored. Returns whether it may skip any block.
  bool begin(const Checks& checks, int layer, const AttendOptions& options, const AttendJob& job,
             bool is_batched);
  // Returns the job's segments, each replaced by one for each list of blocks that its query sees.
  // They are valid until the next call.
  std::span<Segment> narrow(Sequences members, const AttendJob& job);
  // Runs as much of the narrowed job as goes by sketches, and returns the segments that are left.
  std::span<const Segment> attend_by_sketches(Sequences members, const AttendJob& job) {
    return uses_sketches() ? sketch_.attend(members, layer_, *rule_, job) : job.segments;
  }

 private:
  bool uses_sketches() const { return rule_ && layout_.has_sketches(); }
  void take_named_blocks(const Checks& checks, const Tensor& blocks, const AttendJob& job,
                         bool is_batched);
  const BlockChoice* choose(Contents& contents, const AttendJob& job, const Segment& segment);
  const BlockChoice* find_reusable(const SparseState& state, int lists, int64_t length) const;
  void add_segments(const AttendJob& job, const Segment& whole, const BlockChoice& choice);
  void make_tables();

  Storage& storage_;
  const Layout& layout_;
  SketchStep sketch_;
  // These describe the present call. It has a rule, or named blocks, or neither.
  int layer_ = 0;
  std::optional<SparseRule> rule_;
  BlockChoice named_;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<int64_t> given_blocks_;
  std::vector<int32_t> chosen_blocks_;
  std::vector<Segment> segments_;
  std::vector<int32_t> tables_;
};

}  // namespace kvx::core
