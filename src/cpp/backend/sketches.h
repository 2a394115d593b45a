// Where a block's sketches keep their bytes.
//
// A *tile* is up to 64 consecutive tokens of a full block. Its *sketch*, one for each KV head, has
//
//   the codes       2 bits for each token and channel. The key there is about offset + code * step
//   the offsets     a float16 for each channel
//   the steps       a byte for each channel, which is a small float
//   the mean value  a signed byte for each channel, rotated if the values are
//   a SketchHeader
//
// As each channel has its own step, outlier channels spoil no others. A sketch needs nothing but
// its tile's stored rows, so it is the same in every sequence that has them, and is never saved.
//
// The codes come in *strips* of 16 tokens, and those in slabs of 32 channels. A slab is
// [c / 8][token % 8][c % 4]. In a byte, token t has channel c at the bit c / 4 % 2 * 4 + t / 8 * 2.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "formats/traits.h"

namespace kvx {

inline constexpr int kSketchTokens = 64;
inline constexpr int kStripTokens = 16;

// How far a sketch's estimates can be relied on.
enum class SketchKind : int32_t {
  kSound,
  kLopsided,   // A few keys are so large that the others all have the same codes.
  kNotFinite,  // The tile has a number that is not finite, and its sketch means nothing.
};

struct SketchHeader {
  float key_scale;  // of the offsets and the steps
  float value_scale;
  SketchKind kind;
};

struct SketchLayout {
  static constexpr int kSlabBytes = kStripTokens * kGroupValues / 4;

  SketchLayout() = default;
  SketchLayout(int64_t tokens_in_block, int key_dim, int value_dim)
      : block_size(static_cast<int>(tokens_in_block)),
        tiles(static_cast<int>(ceil_div(block_size, kSketchTokens))),
        strips(static_cast<int>(ceil_div(std::min(block_size, kSketchTokens), kStripTokens))),
        key_width(static_cast<int>(round_up(key_dim, kGroupValues))),
        value_width(static_cast<int>(round_up(value_dim, kGroupValues))) {}

  int slabs() const { return key_width / kGroupValues; }
  // The tokens of a block's tile with this number.
  int tokens_in(int tile) const {
    return std::min(kSketchTokens, block_size - tile * kSketchTokens);
  }

  // These count from the start of a sketch.
  int offsets_at() const { return strips * slabs() * kSlabBytes; }
  int steps_at() const { return offsets_at() + 2 * key_width; }
  int mean_value_at() const { return steps_at() + key_width; }
  int header_at() const { return mean_value_at() + value_width; }
  int sketch_bytes() const {
    return static_cast<int>(round_up(header_at() + sizeof(SketchHeader), 64));
  }

  // A block's sketches are [head][tile].
  int64_t head_bytes() const { return int64_t{tiles} * sketch_bytes(); }

  int block_size = 0;
  int tiles = 0;   // in a block; 0 for a layer without sketches
  int strips = 0;  // that a sketch has room for
  // The head sizes, padded with zeros.
  int key_width = 0;
  int value_width = 0;
};

}  // namespace kvx
