// What the host passes to the kernels. Each kernel takes one of the structs named *Arguments.
#pragma once

#include <cstdint>

#include "backend/attention_rule.h"
#include "backend/rope_pairs.h"
#include "backend/strided_rows.h"
#include "backend/tables.h"
#include "base/portable.h"
#include "formats/cohorts.h"

namespace kvx::cuda {

enum : int32_t {
  kWarp = 32,
  kWarps = 4,  // in a block, except in tuned decoding
  kThreads = kWarp * kWarps,
  kStages = 3,       // pieces of keys or values that a block of attention has in shared memory
  kPartialTail = 4,  // after a partial's sums: its reference score, its total weight, padding
  kLeastPartTokens = 128,
  kDraftBytes = 32 << 10,  // of shared memory, for the tokens that one request accepts
  kMostAccepted = kDraftBytes / 16,
};

using TensorArgument = StridedRows<uint8_t*>;

// See kvx::StoredRows.
struct StoredArgument {
  uint8_t* codes;
  float* scales;
  int64_t block_stride, slot_stride, head_stride;
  int64_t scale_block_stride, scale_slot_stride;
  int32_t format, heads, dim, row_bytes, rotated;
  int32_t block_size;
  Cohorts cohorts;
};

// The stored rows of a cache, and their exact copies. One launch may serve both.
enum Source : int32_t { kStored, kCopies, kSources };

struct TransferArguments {
  Tables tables[kSources];
  StoredArgument stored[2 * kSources];  // keys, then values
  TensorArgument rows[2], scales[2];
  int32_t heads;
  int32_t raw;  // whether the rows are codes
};

// How a general attention kernel is laid out. Query rows come in groups of 8, and tokens in tiles
// of 8.
struct AttentionShape {
  int32_t groups, tiles;  // of each warp
  bool splits_rows;       // whether its warps share their tokens, or else their rows
  int32_t slabs;          // the block sums 64 values for each

  KVX_CONSTEXPR int rows() const { return 8 * groups * (splits_rows ? kWarps : 1); }
  KVX_CONSTEXPR int tokens() const { return 8 * tiles * (splits_rows ? 1 : kWarps); }
  KVX_CONSTEXPR int values() const { return 64 * slabs; }
};

inline constexpr AttentionShape kDecode{1, 2, false, 2};
inline constexpr AttentionShape kDecodeWide{1, 2, false, 4};
inline constexpr AttentionShape kDecodeTall{2, 2, false, 2};
inline constexpr AttentionShape kPrefill{2, 4, true, 2};
inline constexpr AttentionShape kWeigh{1, 2, false, 0};

KVX_CONSTEXPR int padded(int dim) { return (dim + 31) / 32 * 32; }
// In floats. The 4 more spread the rows over the banks of shared memory.
KVX_CONSTEXPR int query_stride(int dim) { return padded(dim) + 4; }
KVX_CONSTEXPR int partial_stride(int dim) { return padded(dim) + kPartialTail; }

// How rows go to shared memory, a piece of `values` at a time.
struct PieceArgument {
  int32_t values;
  int32_t start, bytes;  // where a row's first piece starts, and the size of each
  int32_t stride;        // between tokens there, in bytes
  int32_t unit;          // the bytes of one copy: 16, 4 or 1
  int32_t skewed;        // whether copies start at the multiple of 16 before a piece
};

// A *unit* is some query rows of a segment. Rows go through the query heads that share a KV head,
// and then through the queries. A *task* is one part of the tokens that a unit sees, and a unit's
// tasks are consecutive. A task of zeros does nothing.
struct alignas(16) Task {
  int32_t segment;
  int32_t first_query;
  int32_t first_member;  // among that query's rows
  int32_t rows;
  int32_t unit;
  int32_t part;  // Those of the copies are counted after the others.
  int32_t parts[kSources];
};

// See kvx::AttendJob.
struct AttendArguments {
  Tables tables;
  StoredArgument keys, values;
  PieceArgument key_piece, value_piece;
  int32_t heads_per_kv_head;
  TensorArgument q, out, lse, mask, sink_logits, prior_out, prior_lse;
  AttentionRule rule;
};

// One launch of an attention kernel. Each task has a thread block for each of `heads` KV heads.
struct WaveArguments {
  AttendArguments sources[kSources];
  const Task* tasks;
  const int32_t* units;  // each one's first task
  int32_t* arrivals;     // [units, heads]: the blocks that are done. It is 0 between launches.
  float* partials;       // [tasks, heads, unit_rows, partial_stride]
  int32_t heads;
  int32_t unit_rows;
  int32_t stage_bytes;      // of a general kernel
  int32_t term_rows;        // that each warp of a fast prefill has room for
  int32_t finishing_warps;  // that have room in a decoding kernel
  int32_t finished_rows;    // by each warp of `finish`
  // Only weigh_tokens reads the rest.
  Tables sequences;
  float* importance;
};

// The shared memory that a warp needs to finish a row, in floats.
KVX_CONSTEXPR int finishing_floats(int key_dim, int value_dim) {
  return padded(key_dim) + 2 * padded(value_dim) +
         padded(key_dim > value_dim ? key_dim : value_dim);
}

struct MovedPlane {
  uint8_t* data;
  int32_t row_bytes;
  int32_t row_slots;  // the block size for anchors, and else 1
};

struct MoveArgument {
  int64_t to, from, count;
};

struct MoveArguments {
  const MovedPlane* planes;
  const MoveArgument* moves;
  int64_t count;
};

struct CentredMoveArguments {
  StoredArgument stored[2];  // keys, then values
  const MoveArgument* moves;
  const uint8_t* frame;
  int64_t count;
};

// See kvx::Summaries.
struct SummaryArgument {
  uint8_t* anchors;
  const float* importance;
  int64_t block_bytes;
  int32_t kind, samples, count, width, type;
};

struct SummarizeArguments {
  StoredArgument keys;
  SummaryArgument summaries;
  const int32_t* blocks;
  const uint8_t* frame;
  int32_t heads, block_size;
};

struct SelectArguments {
  SummaryArgument summaries;
  TensorArgument q;  // of one token
  const int32_t* candidates;
  float* weights;   // [max(lists, heads), anchors, width]
  uint32_t* ranks;  // [lists, size]: the scores, as integers in the same order
  int32_t* picks;   // [lists, count]
  int32_t size, count, lists, heads, query_heads, dim;
  float scale;
};

// The first bad index that a kernel has met. It is in host memory.
enum FaultKind : int32_t {
  kNoFault,
  kBadSlot,
  kBadTarget,
  kBadSource,
  kBadRemap,
  kBadBatchSlot,
  kBadDraftLength,
  kBadRewind,
  kBadOffset,
  kBadAcceptedCount,
  kBadDraftIndex,
  kBadDraftBlock,
  kBadLength,
  kBadBlock,
};

struct Fault {
  int32_t claimed, kind;
  int64_t place, value, least, most;
};

// A caller's int32 or int64 tensor of one or two axes, with strides in elements.
struct IndexArgument {
  const void* data;
  int64_t size, row_stride, stride;
  int32_t is_wide;
};

// Rows numbered along one axis or two. Each is `sizes` pieces of `unit` bytes.
struct RowsArgument {
  uint8_t* data;
  int64_t inner, outer_stride, inner_stride;
  int64_t sizes[3], strides[3];
  int32_t unit;
};

struct StoreRowsArguments {
  RowsArgument to[2], from[2];
  IndexArgument slots;
  int64_t limit;
  Fault* fault;
};

struct CopySlotsArguments {
  const RowsArgument* pools;  // each is followed by the room for its saved rows
  IndexArgument to, from;
  int64_t limit;
  int32_t restores;
  Fault* fault;
};

struct DraftArguments {
  const RowsArgument* pools;
  IndexArgument offsets, indices, lengths, rewinds, remap, batch_slots, table;
  int64_t rewind, sequences, blocks, block_size;
  Fault* fault;
};

struct DescribeArguments {
  AttendArguments attention;
  PackedSegment* segments;
  int32_t* blocks;
  IndexArgument table, lengths;
  int64_t pool_blocks;
  Fault* fault;
};

struct MergeArguments {
  const TensorArgument* parts;  // each output, and then its log-sum-exp
  TensorArgument out, lse;
  int64_t rows, tokens, heads;
  int32_t count, dim;
};

struct TurnArguments {
  TensorArgument q, out;
  const float* turns;
  int64_t rows, tokens, heads;
  RopePairs pairs;
  int32_t dim;
};

struct RotateArguments {
  uint8_t* data;
  int64_t rows;
  int32_t type, dim;
};

struct ReadArguments {
  const void* data;
  int64_t count;  // of 16 bytes
  uint32_t* sink;
};

// A copy between two tensors of one shape, with strides in bytes.
struct CopyArguments {
  uint8_t* to;
  const uint8_t* from;
  int64_t count, sizes[16], to_strides[16], from_strides[16];
  int32_t axes, unit;
};

}  // namespace kvx::cuda
