#pragma once

#include <span>
#include <vector>

#include "cache/exact/exact_store.h"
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
  // Stores a copy of the tokens that the job has just quantized.
  void store(Sequences members, int layer, TransferJob job);

  // Attends to the copies, and changes `job` and its `segments` to attend to the rest and to merge
  // that result in. Returns the job that it ran, which is valid until `finish`.
  AttendJob attend(Sequences members, int layer, AttendJob& job, std::span<Segment> segments,
                   const Tensor& out);
  // Drops what `attend` has made if it is too large to keep for the next step.
  void finish() noexcept;
  void release_memory() noexcept { kept_result_ = {}; }

 private:
  void list_copies(Sequences members, int layer, std::span<Segment> segments, int64_t block_size);
  void place_result(int layer, AttendJob& job, const Tensor& out);

  ExactStore& store_;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<Segment> segments_;
  std::vector<int32_t> slots_;
  // A result is float32: the output over the copies, and then its log-sum-exp.
  Tensor kept_result_;
  Tensor large_result_;  // only until `finish`
};

}  // namespace kvx::core
