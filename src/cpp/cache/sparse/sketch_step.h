#pragma once

#include <span>
#include <vector>

#include "cache/paging/storage.h"
#include "cache/sequence_state.h"

namespace kvx::core {

// Decides which KV heads of an `attend` go by their sketches, and has the device run those. A
// segment's `batch` is its index among the `members`.
class SketchStep {
 public:
  explicit SketchStep(Storage& storage) : storage_(storage), layout_(storage.layout()) {}

  // Returns the segments that are left for dense attention. They are valid until the next call.
  std::span<const Segment> attend(Sequences members, int layer, const SparseRule& rule,
                                  const AttendJob& job);

 private:
  bool can_skip_tokens(int layer, const SparseRule& rule, const Segment& segment) const;
  SketchHistory& history_of(Contents& contents, int layer, const SparseRule& rule);
  void attend_query(SketchHistory& history, int layer, const AttendJob& job,
                    const Segment& segment);
  void leave_dense_heads(const AttendJob& job, const Segment& segment);

  Storage& storage_;
  const Layout& layout_;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<SketchedHead> heads_;
  std::vector<Segment> dense_segments_;
};

}  // namespace kvx::core
