// What the kernels of a step by sketches hand on to each other.
#pragma once

#include <cstdint>

#include "backend/jobs.h"

namespace kvx::cpu {

// The query heads of a KV head are its *rows*, and are estimated in *bundles* of this many.
inline constexpr int kSketchRows = 4;

// One bundle's estimates for one tile.
struct TileEstimate {
  float greatest[kSketchRows];  // score
  float totals[kSketchRows];    // of the weights, which are relative to that
  // Only picking uses this: for the best token's share of the softmax, and then for the tail's.
  float shares[kSketchRows];
};

struct TileState {
  bool is_hidden;      // from all rows. The tile then has no weights.
  bool is_read_whole;  // because its sketch cannot stand for its tokens
  bool has_terms;      // that a mask, or another part of the rule, adds to its scores
};

// One KV head's estimates for the tiles of a sequence's full blocks.
struct Estimates {
  int bundles() const { return static_cast<int>(ceil_div(rows, kSketchRows)); }
  TileEstimate* of_tile(int64_t tile) const { return tile_estimates + tile * bundles(); }
  uint32_t* weights_of(int64_t tile, int row) const {
    return weights + (tile * rows + row) * row_words;
  }

  int head;
  int rows;
  int row_words;                 // of a tile's weights, which are bfloat16
  TileState* states;             // [tile]
  TileEstimate* tile_estimates;  // [tile][bundle]
  uint32_t* weights;             // [tile][row][word]
  // For each row, padded to whole bundles: the log-sum-exp that its weights are shares of.
  float* normalizers;
  uint64_t* picks;  // [tile], with a bit for each token
};

// The tiles [begin, end) of one KV head.
struct SketchTask {
  const SketchJob& job;
  const Estimates& estimates;
  int64_t begin, end;
};

// A row's *tail* is the tokens that are not picked. It has their weighted mean values, and then
// their total weight.
inline int tail_floats(const SketchLayout& sketches) { return sketches.value_width + 16; }

}  // namespace kvx::cpu
