// A job's segments, block tables and positions, as flat arrays that a GPU can read too.
// This header compiles as C++, as CUDA and as Metal: see base/portable.h.
#pragma once

#include "base/portable.h"

namespace kvx {

// The numbers of a Segment, which describes them.
struct PackedSegment {
  // Where the segment's entries start in the arrays of Tables. The chosen blocks and the frame
  // are in `blocks`.
  int64_t first_block;
  int64_t first_chosen;
  int64_t first_frame_word;
  int64_t first_position;

  int64_t first;
  int64_t tokens_before;  // the sum of the earlier segments' counts
  int32_t end;
  int32_t count;
  int32_t batch;
  int32_t gap_begin;
  int32_t gap;
  int32_t positions;  // how many of the newest tokens have one
  int32_t exact_head;
  int32_t exact_from;
  int32_t has_chosen;
  int32_t first_query_head;
  int32_t query_heads;
  int32_t is_broken;  // by a bad index that only the GPU could check, so its results are NaN
};

struct Tables {
  KVX_GLOBAL const PackedSegment* segments;
  KVX_GLOBAL const int32_t* blocks;
  KVX_GLOBAL const int64_t* positions;
  int32_t count;  // of the segments
  int32_t block_size;
  int32_t block_shift;  // the logarithm of the block size, or -1 if that is no power of 2
};

KVX_INLINE KVX_GLOBAL const uint8_t* frame_of(KVX_THREAD const Tables& tables,
                                              KVX_GLOBAL const PackedSegment& segment) {
  return reinterpret_cast<KVX_GLOBAL const uint8_t*>(tables.blocks + segment.first_frame_word);
}

struct Slot {
  uint32_t block;
  uint32_t offset;
};

// Finds a token in the block table that starts at `first_block`.
KVX_INLINE Slot slot_of(KVX_THREAD const Tables& tables, int64_t first_block, int token) {
  const int entry =
      tables.block_shift >= 0 ? token >> tables.block_shift : token / tables.block_size;
  const Slot slot = {uint32_t(tables.blocks[first_block + entry]),
                     uint32_t(token - entry * tables.block_size)};
  return slot;
}

}  // namespace kvx
