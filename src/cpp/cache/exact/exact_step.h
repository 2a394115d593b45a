#pragma once

#include <span>
#include <vector>

#include "cache/exact/exact_store.h"
#include "cache/float_scratch.h"
#include "cache/sequence_state.h"

namespace kvx::core {

// The exact copies' part in an append or an attend, on a layer that keeps copies. A segment's
// `batch` is its index among the `members`.
class ExactStep {
 public:
  explicit ExactStep(ExactStore& store) : store_(store) {}

  // Gets all the memory that `store` will need.
  void prepare_store(const char* operation, Sequences members, int layer,
                     std::span<const Segment> segments);
  // Runs the job of `manager`, and stores a copy of its tokens.
  void store(KVCacheManager& manager, Sequences members, int layer, const TransferJob& job);

  // Tells each segment which of its tokens are exact, and returns segments of just those copies.
  // They are valid until the next call, or `finish`.
  std::span<const Segment> list_copies(Sequences members, int layer, std::span<Segment> segments,
                                       int64_t block_size);
  // Notes that queries have attended, so that the next layer's append may reuse the memory of a
  // long append's copies.
  void note_attended(Sequences members, int layer, std::span<const Segment> segments) noexcept;
  // Changes `job` and its `segments` to leave out the exact tokens, and returns the job over those.
  AttendJob split(Sequences members, int layer, AttendJob& job, std::span<Segment> segments);
  // Runs that job by itself, and changes `job` to merge its result in.
  void attend(int layer, AttendJob& over_copies, AttendJob& job, const Tensor& out);
  // Drops what `attend` has made if it is too large to keep for the next step.
  void finish() noexcept;
  void release_memory() noexcept { kept_result_.release(); }

 private:
  void place_result(int layer, AttendJob& job, const Tensor& out);

  ExactStore& store_;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<Segment> segments_;
  std::vector<int32_t> slots_;
  // A result is float32: the output over the copies, and then its log-sum-exp.
  FloatScratch kept_result_;
  FloatScratch large_result_;  // only until `finish`
};

}  // namespace kvx::core
