// Operations on memory that the caller owns, on the host or on a CUDA device. Indices are int32 or
// int64 tensors. Those on the host are all checked before anything is written. If any is on the
// GPU, the kernels check them: what has a bad one is skipped, and cuda_synchronize reports it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kvx/cache.h"

namespace kvx::ops {

// Row i of `k` and `v` goes to slot slots[i] of the pools, which are [slots, heads, dim] or
// [blocks, block_size, heads, dim]. Slot -1 is skipped. Of rows for one slot, the last wins.
KVX_API void store(const Tensor& k, const Tensor& v, const Tensor& k_pool, const Tensor& v_pool,
                   const Tensor& slots);

// The formats of two pools. A pool with a format has the dtype of its codes, or is uint8, and its
// last axis holds one row, which is not rotated. For a pool without one, the dtype decides.
struct PoolFormats {
  std::optional<Format> keys = {};
  std::optional<Format> values = {};
};

// The float32 scales of two pools, as PoolOptions describes them.
struct PoolScales {
  const Tensor* keys = nullptr;
  const Tensor* values = nullptr;
};

// The same, but it casts or quantizes floats to each pool's format. int8 needs scales, and fp8
// takes them. If an int8 pool has scales for each slot, they are computed and written too.
KVX_API void store(const Tensor& k, const Tensor& v, const Tensor& k_pool, const Tensor& v_pool,
                   const Tensor& slots, const PoolFormats& formats, const PoolScales& scales = {});

// In every pool, row dst[i] becomes what row src[i] held before the call.
KVX_API void copy_slots(std::span<const Tensor> pools, const Tensor& dst, const Tensor& src);

struct DraftOptions {
  int64_t rewind = 0;
  const Tensor* rewinds = nullptr;
  const Tensor* slot_remap = nullptr;
  const Tensor* batch_slots = nullptr;
  const Tensor* block_table = nullptr;  // without it, the pools are [sequences, tokens, heads, dim]
  bool head_major = false;              // whether the pools' middle axes are swapped
};

// Packs each request's accepted draft tokens together. For request i:
//   row  = slot_remap[i], or i
//   base = lengths[row] - rewind - rewinds[batch_slots[i], or i]
//   position base + j of sequence `row` gets old position base + indices[offsets[i] + j]
KVX_API void accept_drafts(std::span<const Tensor> pools, const Tensor& offsets,
                           const Tensor& indices, const Tensor& lengths,
                           const DraftOptions& options = {});

struct PoolOptions {
  // int8 and fp8 pools take float32 scales: one number, [heads] or [blocks, block_size, heads].
  const Tensor* key_scale = nullptr;
  const Tensor* value_scale = nullptr;
  std::optional<int64_t> window = {};
  int64_t sink_tokens = 0;
  PoolFormats formats = {};
  // Whether ALiBi's slopes multiply the mask, which then holds the negated distances, as in ggml.
  bool alibi_from_mask = false;
  Precision precision = Precision::kExact;
};

// `q` is [batch, queries, heads, dim], and the pools are [blocks, block_size, heads, dim].
// `options.k` and `options.v` must be null.
KVX_API Attention paged_attention(const Tensor& q, const Tensor& k_pool, const Tensor& v_pool,
                                  const Tensor& block_table, const Tensor& lengths,
                                  const AttendOptions& options = {}, const PoolOptions& pools = {});

// Combines attention over separate parts of the tokens into attention over all of them.
KVX_API Attention merge_attention(std::span<const Tensor> outs, std::span<const Tensor> lses);

// Rotates the last axis as the rows of a rotated plane are. Rotating twice gives `x` back.
KVX_API Tensor rotate(const Tensor& x);

}  // namespace kvx::ops
