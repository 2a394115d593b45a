// Which tensors a snapshot has, and where their bytes are in memory.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "cache/state.h"
#include "persist/file_transfer.h"
#include "persist/stored_planes.h"

namespace kvx::persist {

// What the tensors' shapes follow from, beside the cache's layout. No block size changes them.
struct SnapshotShape {
  int64_t length;
  int64_t rollback_floor;  // the file calls it `reach`
  bool has_importance;
  std::vector<ExactTokens> exact = {};  // for each layer, if any layer keeps copies
};

// Entries for the header, and one place for each.
struct FileOrder {
  std::vector<Entry> entries;
  std::vector<TensorPlace> places;
};

class SnapshotTensors {
 public:
  // Adds an int64 tensor of one or two axes.
  void add_integers(const char* name, std::vector<int64_t> shape, const void* data);
  // Adds nothing if there are no bytes. Null for `data` leaves the place empty.
  void add_bytes(const char* name, int64_t size, const void* data);
  // Adds every layer's tensors, to be stored in the cache or gathered from it. Without `contents`,
  // their places are empty.
  void add_layers(core::CacheState& cache, const SnapshotShape& shape,
                  const core::Contents* contents, Direction direction);

  // Puts wider elements first, so that every tensor is aligned. The places point into this object.
  FileOrder in_file_order() const;

 private:
  // Where a layer group's tokens are, in whole cohorts. The runs are empty for a snapshot alone.
  struct CohortSlots {
    int64_t in_full_cohorts;
    std::span<const SlotRun> full;
    int open_members;  // of a last cohort that is not full
    std::span<const SlotRun> open;
  };

  CohortSlots list_cohorts(const Layout& layout, int layer_group, const SnapshotShape& shape,
                           const core::Contents* contents);
  void add(const std::string& prefix, StoredPlane plane, int64_t slots,
           std::span<const SlotRun> runs);
  void add_cohorts(const std::string& prefix, StoredPlane plane, const CohortSlots& slots,
                   Direction direction);
  void add_exact_copies(core::ExactStore& exact, int layer, ExactTokens counts,
                        const core::ExactCopy* copy);

  FileOrder added_;  // each entry starts at 0
  std::deque<std::vector<SlotRun>> runs_;
  std::deque<std::vector<uint8_t>> open_cohorts_;
};

}  // namespace kvx::persist
