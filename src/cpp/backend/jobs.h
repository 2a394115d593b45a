// The plain structs that kernels see. They describe memory without owning it, and were checked
// before a back end gets them.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/attention_rule.h"
#include "backend/rope_pairs.h"
#include "backend/sketches.h"
#include "base/host_tensor.h"
#include "formats/cohorts.h"
#include "kvx/options.h"

namespace kvx {

// The paged keys, or values, of one layer. A row is one head of one slot.
struct StoredRows {
  Format format = Format::kFloat32;
  bool rotated = false;
  int heads = 0;
  int dim = 0;
  int64_t block_size = 0;

  std::byte* codes = nullptr;
  int64_t block_stride = 0;  // these three in bytes
  int64_t slot_stride = 0;
  int64_t head_stride = 0;

  // Each row's factor, [blocks, block_size, heads], or null. Static scales have strides of 0.
  float* scales = nullptr;
  int64_t scale_block_stride = 0;
  int64_t scale_slot_stride = 0;

  // The slots of a centred format have no bytes of their own, and only this finds a row.
  Cohorts cohorts = {};

  // Whether these are a view with a block for each slot, through which a task reads one head of
  // single tokens. Only the CPU makes such.
  bool is_scattered = false;

  // On a device with buffer handles: the planes', and the bytes in them before the first row.
  void* code_buffer = nullptr;
  void* scale_buffer = nullptr;
  int64_t code_offset = 0;
  int64_t scale_offset = 0;
  DLDevice memory = {kDLCPU, 0};  // whose addresses these are

  // These two take the planes from a caller's tensors, which are in `memory`.
  void set_codes(const Tensor& tensor) {
    codes = tensor.bytes();
    code_buffer = has_buffer_handles(tensor.device) ? tensor.data : nullptr;
    code_offset = tensor.byte_offset;
  }
  void set_scales(const Tensor& tensor) {
    scales = reinterpret_cast<float*>(tensor.bytes());
    scale_buffer = has_buffer_handles(tensor.device) ? tensor.data : nullptr;
    scale_offset = tensor.byte_offset;
  }

  bool is_centred() const { return cohorts.tokens != 0; }
  uint8_t* record(int64_t slot, int head) const {
    return reinterpret_cast<uint8_t*>(codes) + cohorts.record_at(slot, head);
  }
  bool has_token_scales() const { return scale_block_stride != 0 || scale_slot_stride != 0; }
  std::byte* slot_codes(int64_t block, int64_t offset) const {
    return codes + block * block_stride + offset * slot_stride;
  }
  float* slot_scales(int64_t block, int64_t offset) const {
    return scales ? scales + (block * scale_block_stride + offset * scale_slot_stride) : nullptr;
  }
};

// A caller's tensor as [batch, tokens, heads, dim], with strides in bytes.
struct TensorRows {
  void* data = nullptr;  // null for a tensor that was not given
  int64_t byte_offset = 0;
  DType dtype;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t dim_stride = 0;
  std::array<int64_t, 4> sizes = {};
  DLDevice device = {kDLCPU, 0};

  std::byte* at(int64_t batch, int64_t token, int64_t head) const {
    return static_cast<std::byte*>(data) +
           (byte_offset + batch * batch_stride + token * token_stride + head * head_stride);
  }
};

// The bytes of a sequence's frame in one layer, on the host. Only a centred layer has any.
using Frame = std::span<const uint8_t>;

// One sequence's part in a call: its tokens [end - count, end) are the tokens
// [first, first + count) of entry `batch` in the caller's tensors. Tokens are counted as the table
// holds them, without those that a window has freed.
struct Segment {
  const int32_t* blocks;
  int64_t end;
  int64_t count;
  int64_t batch;
  int64_t first;
  // This many tokens were freed at `gap_begin`. Masks, windows and positions do count them.
  int64_t gap_begin = 0;
  int64_t gap = 0;
  // The positions of the newest tokens, if the caller gave them. Windows go by these.
  std::span<const int64_t> positions = {};
  // Past the sinks, the slots of tokens before this one hold nothing. Only checks read it.
  int64_t first_held = 0;
  // The tokens before `exact_head`, and from `exact_from` on, have an exact copy.
  int64_t exact_head = 0;
  int64_t exact_from = 0;
  // If the segment's one query sees only some blocks, this says which of the sequence's blocks each
  // entry of `blocks` is, in rising order. `gap` then counts the tokens of all other blocks.
  const int32_t* chosen = nullptr;
  // The segment is only for these query heads, which share a KV head or, on the CPU, are all those
  // of some KV heads. A count of 0 means all.
  int first_query_head = 0;
  int query_heads = 0;
  Frame frame = {};
};

// Rows to encode into the pools (store), or to decode from them (gather). In a centred format, each
// cohort that a segment stores whole gets a new centre, and all other rows are stored loose.
struct TransferJob {
  StoredRows keys, values;
  TensorRows k, v;  // A store leaves out one that is not given.
  std::span<const Segment> segments;
  // Whether `k` and `v` are the codes themselves. These are then the scales, along the head axis.
  bool raw = false;
  TensorRows k_scales = {}, v_scales = {};
  // Whether `deliver` follows before the caller has its tensors back, and a failure there
  // undoes the store. If not, a store is done with the tensors when it returns.
  bool awaited = false;

  int64_t tokens() const {
    int64_t sum = 0;
    for (const Segment& segment : segments) sum += segment.count;
    return sum;
  }
};

// Which way a TransferJob copies.
enum class Direction { kStore, kGather };

struct QueryPlace {
  int64_t batch, token;
};

// The segments' tokens are the queries; each may see its sequence's tokens [0, end).
struct AttendJob {
  StoredRows keys, values;
  std::span<const Segment> segments;
  int query_heads = 0;
  TensorRows q, out, lse;
  AttentionRule rule = {.scale = 1, .causal = true};
  TensorRows sink_logits;  // along the head axis
  TensorRows mask;         // [batch, rule.mask_queries, heads, rule.mask_tokens]
  // The float32 results over other tokens, to merge in.
  TensorRows prior_out = {}, prior_lse = {};
  Precision precision = Precision::kExact;
  // The CPU sets this when it joins the queries of several sequences into one segment. Query i of a
  // segment is then at places[first + i].
  const QueryPlace* places = nullptr;

  int heads_per_kv_head() const { return query_heads / keys.heads; }
  // These give a segment's KV heads, and its rows for each. A row is one query in one query head.
  int first_head(const Segment& segment) const {
    return segment.first_query_head / heads_per_kv_head();
  }
  int heads(const Segment& segment) const {
    return segment.query_heads ? std::max(segment.query_heads / heads_per_kv_head(), 1)
                               : keys.heads;
  }
  int first_row(const Segment& segment) const {
    return segment.first_query_head % heads_per_kv_head();
  }
  int64_t rows(const Segment& segment) const {
    return segment.count *
           (segment.query_heads ? segment.query_heads / heads(segment) : heads_per_kv_head());
  }
};

// Changes a job to leave out the tokens that are exact for each query, of which `exact_last` are
// its latest. Returns the job over those, which are in these planes. It has yet to get segments.
inline AttendJob split_off_copies(AttendJob& job, const StoredRows& keys, const StoredRows& values,
                                  int64_t exact_last) {
  job.rule.exact = ExactPart::kExcept;
  job.rule.exact_last = static_cast<int32_t>(exact_last);
  AttendJob over_copies = job;
  over_copies.keys = keys;
  over_copies.values = values;
  over_copies.segments = {};
  over_copies.rule.exact = ExactPart::kOnly;
  over_copies.sink_logits = {};  // the job over the rest counts them
  return over_copies;
}

// What a sparse cache keeps about a layer's keys. Both planes are in the keys' `memory`, and are
// the last to spill.
struct Summaries {
  Anchor kind = Anchor::kQuest;
  int samples = 0;
  int count = 0;  // anchors for each block and head; 0 for a layer without summaries
  int width = 0;  // the head size, padded with zeros
  Format format = Format::kFloat32;
  int64_t block_bytes = 0;
  std::byte* anchors = nullptr;  // [blocks, heads, count, width]
  float* importance = nullptr;   // [slots, heads]
  // With kSketch, a block's anchors are its sketches, and there is no importance.
  SketchLayout sketches = {};

  bool are_sketches() const { return kind == Anchor::kSketch; }
};

// Makes the anchors of full blocks.
struct SummarizeJob {
  StoredRows keys;
  Summaries summaries;
  std::span<const int32_t> blocks;
  Frame frame = {};
  StoredRows values = {};  // only sketches need them
};

// Finds the `count` blocks with the best scores for one query, once for each list of heads.
struct SelectJob {
  StoredRows keys;
  Summaries summaries;
  std::span<const int32_t> candidates;
  TensorRows q;
  int64_t batch, token;
  int query_heads;
  float scale;
  int lists;  // 1, the KV heads or the query heads
  int64_t count;
  int32_t* picks;  // places in `candidates`, rising
  int64_t list_stride;
};

// One KV head's part in a SketchJob.
struct SketchedHead {
  // Whether the head's results are left to a dense job. The caller may set it, and the job sets it
  // for a head that picks too many tokens to gain.
  bool is_dense;
  int64_t tokens_read;  // The job sets it for the other heads.
};

// Runs an attention job for a segment with one query, over the tokens that the sketches pick.
struct SketchJob {
  const AttendJob& attention;
  const Segment& segment;
  Summaries summaries;
  const SparseRule& rule;
  std::span<SketchedHead> heads;
};

// Adds the weights of an attention job that has run to its tokens' importance.
struct ImportanceJob {
  const AttendJob& attention;
  TensorRows lse;
  std::span<const Segment> sequences;  // whole, by `batch`: where those tokens are
  int64_t block_size;
  float* importance;
  DLDevice memory = {kDLCPU, 0};  // of that
};

// Attention results over separate tokens, and where their combination goes.
struct MergeJob {
  std::span<const TensorRows> outs, lses;
  TensorRows out, lse;
  int dim;
};

// Turns queries as RoPE does, each token by angles of its own.
struct TurnJob {
  TensorRows q;
  TensorRows out;  // float32, row-major and on the device
  RopePairs pairs;
  std::span<const float> turns;  // on the host: [batch, tokens, pairs], a cosine and a sine each
};

// `count` consecutive slots to copy.
struct SlotMove {
  int64_t to;
  int64_t from;
  int64_t count;
};

// The moves of a layer's centred keys, or values. See KVCacheManager::move_centred.
struct CentredMoveJob {
  StoredRows rows;
  std::span<const SlotMove> moves;
  Frame frame = {};
};

}  // namespace kvx
