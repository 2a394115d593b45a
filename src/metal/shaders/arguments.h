// What the host passes to the kernels. It is compiled as C++ and as Metal.
#pragma once

#include "backend/attention_rule.h"
#include "backend/strided_rows.h"
#include "formats/cohorts.h"

// The tensor starts at an offset in its buffer.
typedef kvx::StridedRows<int64_t> TensorArgument;

struct StoredArgument {
  int64_t slot_stride;        // in bytes
  int32_t scale_slot_stride;  // in floats; 0 for static scales
  int32_t rotated;
  kvx::Cohorts cohorts;
  int32_t unused;  // It replaces padding.
};

struct TokenPlace {
  int32_t slot;
  int32_t batch;
  int64_t token;               // in the caller's tensor
  int32_t frame_at;            // among the frames of the call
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

// Some query rows of one segment, for every KV head or for one. Rows go through the query heads
// that share the KV head, and then through the queries.
struct Unit {
  int32_t segment;
  int32_t first_head;  // the KV head
  int32_t first_query;
  int32_t first_member;  // which of that KV head's query heads the first row is
  int32_t rows;
  kvx::Reach reach;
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
  StoredArgument keys;
  StoredArgument values;
  TensorArgument q;
  TensorArgument out;
  TensorArgument lse;
  TensorArgument mask;
  TensorArgument sink_logits;
  TensorArgument prior_out;
  TensorArgument prior_lse;
  int32_t kv_heads;
  int32_t heads_per_kv_head;
  int32_t block_size;
  int32_t block_shift;  // see Tables
  kvx::AttentionRule rule;
};

enum : int32_t {
  kSimdWidth = 32,
  kSimdGroups = 4,    // in a threadgroup of the attention kernels
  kPrefillRows = 32,  // 8 for each SIMD group
  kValueSlice = 256,  // the most values that one threadgroup of the prefill kernel sums
  kPartialTail = 4,   // after a partial's sums: its reference score, its total weight, padding
};
