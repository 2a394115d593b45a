// What the host passes to the kernels. It is compiled as C++ and as Metal.
#pragma once

#include "backend/attention_rule.h"
#include "backend/rope_pairs.h"
#include "backend/strided_rows.h"
#include "formats/cohorts.h"

// The tensor starts at an offset in its buffer.
typedef kvx::StridedRows<int64_t> TensorArgument;

struct StoredArgument {
  // These four are in bytes. A block's gap is what its stride has beyond the strides of its slots.
  int64_t start;
  int64_t block_gap;
  int64_t slot_stride;
  int64_t head_stride;
  // These three are in floats. Static scales have strides of 0.
  int64_t scale_start;
  int64_t scale_block_gap;
  int64_t scale_slot_stride;
  int32_t block_size;
  int32_t rotated;
  kvx::Cohorts cohorts;
  int32_t unused;  // It replaces padding.
};

// The indices of the function constants. Each is a bool.
enum : int32_t {
  kMaskOption,
  kSoftcapOption,
  kAlibiOption,
  kBlockGapOption,
  kOptionCount,
};

// A transfer's buffer of places has one for each token, and then the frames.
struct TokenPlace {
  int32_t slot;
  int32_t batch;
  int64_t token;               // in the caller's tensor
  int32_t frame_at;            // in bytes, from the first place
  int32_t is_in_whole_cohort;  // of its segment
};

struct TransferArguments {
  StoredArgument stored;
  TensorArgument rows;
  TensorArgument scales;  // where the rows are codes
};

struct MoveArgument {
  int32_t to;
  int32_t from;
  int32_t count;
};

enum : int32_t { kPlanesPerLayer = 4, kMovesPerLaunch = 320 };

struct MoveArguments {
  int32_t slot_bytes[kPlanesPerLayer];
  int32_t count;
  MoveArgument moves[kMovesPerLaunch];
};

struct CentredMoveArguments {
  StoredArgument stored;
  MoveArguments list;
};

struct GrowArguments {
  int64_t words[kPlanesPerLayer];  // to copy
};

// A job attends to its stored tokens and, if it has any, to their exact copies.
enum : int32_t { kStoredPart, kCopiesPart, kParts };

// What a unit sees of one part.
struct Span {
  kvx::Reach reach;
  // The tasks cover this many of the visible tokens. The others may not be stored until `finish`.
  int32_t older;
  kvx::TokenSpan plain;  // tokens whose term is 0 in every row
  int32_t first_task;
  int32_t tasks;
};

// Some query rows of one segment, for every KV head or for one. Rows go through the query heads
// that share the KV head, and then through the queries.
struct Unit {
  int32_t segment;
  int32_t first_head;  // the KV head
  int32_t first_query;
  int32_t first_member;  // which of that KV head's query heads the first row is
  int32_t rows;
  Span spans[kParts];
};

// Some of the tokens that a unit sees of one part.
struct Task {
  int32_t unit;
  int32_t part;
  int32_t begin;
  int32_t end;
};

struct PartArgument {
  StoredArgument keys;
  StoredArgument values;
  // The part's buffer of tables has its segments first, and the other two arrays at these bytes.
  int64_t positions_at;
  int64_t blocks_at;
  int32_t block_shift;  // see Tables
  kvx::AttentionRule rule;
};

// Rows that the launches of a decode step store beside their attention.
struct StoreArgument {
  TensorArgument keys;
  TensorArgument values;
  int32_t tokens;
  int32_t copies;
};

struct AttendArguments {
  PartArgument parts[kParts];
  TensorArgument q;
  TensorArgument out;
  TensorArgument lse;
  TensorArgument mask;
  TensorArgument sink_logits;
  StoreArgument new_tokens;  // from the caller's tensors, in the first launch
  StoreArgument cohorts;     // from the exact copies, in the second
  int32_t kv_heads;
  int32_t heads_per_kv_head;
};

// A tensor's rows as words. Row r starts at start + r / block_size * block_stride + r % block_size
// * row_stride. All strides are in bytes.
enum : int32_t { kMostWordAxes = 16 };
struct WordRows {
  int64_t start;
  int64_t block_size;
  int64_t block_stride;
  int64_t row_stride;
  int64_t strides[kMostWordAxes];  // within a row, the innermost first
};

struct RowMoveArgument {
  int64_t to;
  int64_t from;
};

struct CopyArguments {
  WordRows to;
  WordRows from;
  int64_t sizes[kMostWordAxes];
  int64_t row_words;
  int32_t axes;
  int32_t word_bytes;  // 1, 2 or 4
};

// One step of ops::merge_attention, which takes in one part.
struct MergeArguments {
  TensorArgument part_out;
  TensorArgument part_lse;
  TensorArgument out;  // absent until the last step
  TensorArgument lse;
  int64_t tokens;
  int64_t heads;
  int32_t dim;
  int32_t is_first;
};

struct TurnArguments {
  TensorArgument q;
  TensorArgument out;
  int64_t tokens;
  int64_t heads;
  int64_t dim;
  kvx::RopePairs pairs;
};

enum : int32_t {
  kSimdWidth = 32,
  kDecodeSimdGroups = 2,  // in a threadgroup
  kPrefillSimdGroups = 4,
  kPrefillRows = 8 * kPrefillSimdGroups,
  kValueSlice = 256,  // the most values that one threadgroup of the prefill kernel sums
  kCopyThreads = 256,
  kPartialTail =
      4,  // after a partial's sums: its reference score, total weight and factor, padding
};
