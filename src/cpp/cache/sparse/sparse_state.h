// What sparse attention remembers about one sequence.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/layout.h"

namespace kvx::core {

// The blocks that a sparse step saw, as one list for each set of heads that chose alone. A list has
// the sequence's first blocks, then the picked ones, then the last.
struct BlockChoice {
  int64_t list_size() const { return std::ssize(blocks) / lists; }
  std::span<const int32_t> list(int index) const {
    return std::span(blocks).subspan(index * list_size(), list_size());
  }

  int lists = 0;  // 0 if there is no choice
  std::vector<int32_t> blocks;
  SparseRule rule;
  int64_t picked_at = 0;  // the sequence's length when the picks were made
  int64_t used_at = 0;    // and when they were last used
};

// What a KV head's latest steps with sketches came to.
struct HeadHistory {
  int64_t tokens_read = 0;
  int flat_steps = 0;   // how many of them in a row picked too many tokens to gain
  int dense_steps = 0;  // how many to come will not even look at the sketches
};

struct SketchHistory {
  SparseRule rule;                 // of those steps
  std::vector<HeadHistory> heads;  // none before the first
};

class SparseState {
 public:
  explicit SparseState(const Layout& layout)
      : choices_(layout.sparse && !layout.has_sketches() ? layout.layers.size() : 0),
        sketch_histories_(layout.has_sketches() ? layout.layers.size() : 0) {}

  // What the layer's latest sparse step saw.
  const BlockChoice& choice(int layer) const { return choices_[layer]; }
  const SketchHistory& sketch_history(int layer) const { return sketch_histories_[layer]; }

  // Whether a caller has written anchors, which then may differ from those of the keys.
  bool has_written_anchors() const { return has_written_anchors_; }
  void set_has_written_anchors(bool has) noexcept { has_written_anchors_ = has; }

  // Forgets the choices that were used for tokens which are gone.
  void note_rollback(int64_t length) noexcept {
    for (BlockChoice& choice : choices_) {
      if (choice.used_at > length) choice.lists = 0;
      if (length == 0) choice.blocks = std::vector<int32_t>();
    }
    if (length > 0) return;
    for (SketchHistory& history : sketch_histories_) history.heads = std::vector<HeadHistory>();
  }

  int64_t heap_bytes() const {
    int64_t bytes = choices_.size() * sizeof(BlockChoice);
    for (const BlockChoice& choice : choices_) bytes += choice.blocks.capacity() * sizeof(int32_t);
    for (const SketchHistory& history : sketch_histories_) {
      bytes += sizeof history + history.heads.capacity() * sizeof(HeadHistory);
    }
    return bytes;
  }

 private:
  friend class SketchStep;
  friend class SparseStep;

  // A sparse cache has one of these two, with an entry for each layer.
  std::vector<BlockChoice> choices_;
  std::vector<SketchHistory> sketch_histories_;
  bool has_written_anchors_ = false;
};

}  // namespace kvx::core
