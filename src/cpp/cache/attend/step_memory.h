#pragma once

#include <vector>

#include "cache/exact/exact_step.h"
#include "cache/paging/slot_reserver.h"
#include "cache/sparse/sparse_step.h"

namespace kvx::core {

// What one LayerStep leaves for the next, so that a steady step allocates nothing.
class StepMemory {
 public:
  StepMemory(Storage& storage, ExactStore& exact) : exact_(exact), sparse_(storage) {}

  void release_memory() noexcept { exact_.release_memory(); }

 private:
  friend class LayerStep;

  std::vector<Segment> segments_;
  std::vector<Growth> growths_;
  std::vector<int64_t> positions_;
  ExactStep exact_;
  SparseStep sparse_;
};

}  // namespace kvx::core
