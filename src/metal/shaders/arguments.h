// What the host passes to the kernels. It is compiled as C++ and as Metal.
#pragma once

// A caller's tensor as [batch, tokens, heads, dim] in its buffer. All but `type` are in bytes.
struct TensorArgument {
  int64_t offset;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t dim_stride;
  int64_t type;
};

struct PoolArgument {
  int64_t slot_stride;        // in bytes
  int32_t scale_slot_stride;  // in floats; 0 for static scales
  int32_t rotated;
};

struct TokenPlace {
  int32_t slot;
  int32_t batch;
  int64_t token;  // in the caller's tensor
};

struct TransferArguments {
  PoolArgument pool;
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

// Some query rows of one sequence, for every KV head or for one. Rows go through the query heads
// that share the KV head, and then through the queries. The first fields are those of kvx::Segment.
struct Unit {
  int64_t first;
  int64_t first_position;  // where its positions start in their buffer
  int64_t first_block;     // and its table
  int32_t end;
  int32_t count;
  int32_t batch;
  int32_t gap_begin;
  int32_t gap;
  int32_t positions;
  int32_t exact_head;
  int32_t exact_from;
  int32_t
      chosen;  // if not 0, this many entries after its table's start, the blocks' numbers follow
  int32_t first_head;
  int32_t first_query;
  int32_t first_member;  // of that query's group of heads
  int32_t rows;
  // The rows can see `visible` tokens: the first `sinks`, then those after `skipped` others.
  int32_t visible;
  int32_t sinks;
  int32_t skipped;
  int32_t first_task;
  int32_t tasks;
};

// A part of a unit's visible tokens.
struct Task {
  int32_t unit;
  int32_t begin;
  int32_t end;
};

struct AttendArguments {
  PoolArgument keys;
  PoolArgument values;
  TensorArgument q;
  TensorArgument out;
  TensorArgument lse;
  TensorArgument mask;
  TensorArgument sink_logits;
  TensorArgument prior_out;
  TensorArgument prior_lse;
  int32_t kv_heads;
  int32_t group;
  int32_t block_size;
  int32_t block_shift;  // its logarithm, or -1
  int32_t causal;
  int32_t window;
  int32_t sink_tokens;
  int32_t mask_queries;
  int32_t mask_tokens;
  float scale;
  float softcap;
  int32_t exact;  // a kvx::ExactPart
  int32_t exact_last;
  int32_t unused;
};

enum : int32_t {
  kSimdWidth = 32,
  kSimdGroups = 4,    // in a threadgroup of the attention kernels
  kPrefillRows = 32,  // 8 for each SIMD group
  kValueSlice = 256,  // the most values that one threadgroup of the prefill kernel sums
  kPartialTail = 4,   // after a partial's sums: its reference score, its total weight, padding
};
