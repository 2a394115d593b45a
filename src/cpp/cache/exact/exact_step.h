#pragma once

#include <span>

#include "cache/state.h"

namespace kvx::core {

// The exact copy's part in one call on a layer that has one. Segments are the sequences' own.
class ExactStep {
 public:
  ExactStep(CacheState& cache, Sequences members, int layer)
      : cache_(cache), members_(members), layer_(layer) {}

  // Before the tokens are stored, and then with the job that stored them.
  void reserve(const char* operation, std::span<const Segment> segments);
  void store(TransferJob job);

  // Attends to the copies, and makes `job` the rest. `segments` are the job's.
  // Returns the job that it ran, which is valid until the next call.
  AttendJob attend(AttendJob& job, std::span<Segment> segments, const Tensor& out);

 private:
  ExactCopy& copy_of(int64_t member) const { return members_[member]->contents.exact[layer_]; }
  void place_prior(AttendJob& job, const Tensor& out);

  CacheState& cache_;
  const Sequences members_;
  const int layer_;
  Tensor prior_;
};

}  // namespace kvx::core
