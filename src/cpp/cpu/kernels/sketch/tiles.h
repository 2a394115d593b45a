// What the kernels that estimate and pick share: their way through a task's sketches, and the form
// of the weights.
#pragma once

#include "cpu/kernels/task.h"

namespace kvx::KVX_ISA {

using cpu::kSketchRows;

// Walks the tiles of a task. It stays at the last one, so a second walk can run ahead to prefetch.
class SketchWalk {
 public:
  SketchWalk(const cpu::SketchTask& task, int ahead = 0)
      : layout_(task.job.summaries.sketches),
        block_bytes_(task.job.summaries.block_bytes),
        sketch_bytes_(layout_.sketch_bytes()),
        of_head_(task.job.summaries.anchors + task.estimates.head * layout_.head_bytes()),
        blocks_(task.job.segment.blocks),
        entry_(task.begin / layout_.tiles),
        tile_(static_cast<int>(task.begin % layout_.tiles)),
        tiles_left_(task.end - task.begin - 1) {
    for (; ahead > 0; --ahead) advance();
  }

  KVX_INLINE const std::byte* sketch() const {
    return of_head_ + blocks_[entry_] * block_bytes_ + tile_ * sketch_bytes_;
  }
  KVX_INLINE int count() const { return layout_.tokens_in(tile_); }
  KVX_INLINE Range tokens() const {
    const int64_t first = entry_ * layout_.block_size + tile_ * kSketchTokens;
    return {first, first + count()};
  }
  KVX_INLINE void advance() {
    if (tiles_left_ == 0) return;
    --tiles_left_;
    if (++tile_ < layout_.tiles) return;
    tile_ = 0;
    ++entry_;
  }

 private:
  const SketchLayout layout_;
  const int64_t block_bytes_;
  const int sketch_bytes_;
  const std::byte* const of_head_;
  const int32_t* const blocks_;
  int64_t entry_;
  int tile_;
  int64_t tiles_left_;
};

// Lane i of the result has the number of row i % kSketchRows.
template <int... Lane>
KVX_INLINE Floats load_rows(const float* numbers, std::integer_sequence<int, Lane...>) {
  using Four [[gnu::vector_size(16)]] = float;
  const Four four = load<Four>(numbers);
  return __builtin_shufflevector(four, four, Lane % kSketchRows...);
}

KVX_INLINE Floats load_rows(const float* numbers) {
  return load_rows(numbers, std::make_integer_sequence<int, kLanes>{});
}

KVX_INLINE void store_rows(float* to, Floats numbers) {
  store(to, __builtin_shufflevector(numbers, numbers, 0, 1, 2, 3));
}

// Weights come in runs of 16 words, and each word has two tokens that are 16 apart.
inline constexpr int kRunWords = 16;

KVX_INLINE Bits join_weights(Floats first, Floats second) {
  return as_bits(first) >> 16 | (as_bits(second) & 0xffff0000);
}
KVX_INLINE Floats first_weights(Bits words) { return (Floats)(words << 16); }
KVX_INLINE Floats second_weights(Bits words) { return (Floats)(words & 0xffff0000); }

}  // namespace kvx::KVX_ISA
