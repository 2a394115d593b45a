// Putting sequences back exactly as they were before a step that was stopped.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/state.h"

namespace kvx::core {

// CacheState::abandon_step gives back what a step has taken, but not what it has let go: the blocks
// behind a window, shared blocks that it has copied, and old exact copies. This holds on to those,
// and restores the sequences unless it is dismissed. No block may be renumbered while it lives.
class StepUndo {
 public:
  // Whether the cache can keep the blocks that the step's windows would free, and not spill for it.
  static bool has_room(CacheState& cache, std::span<const Growth> growths);

  // There is one growth for each member.
  StepUndo(CacheState& cache, Sequences members, std::span<const Growth> growths);
  ~StepUndo();
  StepUndo(const StepUndo&) = delete;
  StepUndo& operator=(const StepUndo&) = delete;

  void dismiss() noexcept { is_dismissed_ = true; }

 private:
  struct Block {
    int layer_group;
    int32_t number;
    int64_t fill_mark;
  };
  struct Member {
    Contents* live;
    Contents before;      // which holds nothing itself
    Contents exact_only;  // which holds the exact copies, and has no tokens
  };

  void list_blocks(const Growth& growth, int layer_group);
  void restore() noexcept;

  CacheState& cache_;
  std::vector<Member> members_;
  std::vector<Block> held_;
  std::vector<Block> tails_;
  bool is_dismissed_ = false;
};

// Keeps a copy of the importance of some sequences' tokens in one layer, whose planes are on the
// host, and puts it back unless it is dismissed.
class ImportanceBackup {
 public:
  ImportanceBackup(const LayerPlanes& planes, std::span<const Segment> sequences);
  ~ImportanceBackup();
  ImportanceBackup(const ImportanceBackup&) = delete;
  ImportanceBackup& operator=(const ImportanceBackup&) = delete;

  void dismiss() noexcept { blocks_.clear(); }

 private:
  const int64_t block_floats_;
  std::vector<float*> blocks_;  // where each block's importance is in the plane
  std::vector<float> copies_;
};

}  // namespace kvx::core
