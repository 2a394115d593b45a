#pragma once

#include <vector>

#include "cache/attend/shift_step.h"
#include "cache/centring/centring_step.h"
#include "cache/exact/exact_step.h"
#include "cache/paging/slot_reserver.h"
#include "cache/sparse/sparse_step.h"

namespace kvx::core {

// What one LayerStep leaves for the next, so that a steady step allocates nothing.
class StepMemory {
 public:
  StepMemory(Storage& storage, Pager& pager, ExactStore& exact)
      : centring_(storage, pager, exact),
        exact_(exact),
        sparse_(storage),
        shift_(storage.layout(), storage.device()) {}

  void release_memory() noexcept {
    centring_.release_memory();
    exact_.release_memory();
    shift_.release_memory();
  }

 private:
  friend class LayerStep;

  std::vector<Segment> segments_;
  std::vector<Growth> growths_;
  std::vector<int64_t> positions_;
  CentringStep centring_;
  ExactStep exact_;
  SparseStep sparse_;
  ShiftStep shift_;
};

}  // namespace kvx::core
