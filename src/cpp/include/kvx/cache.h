// The C++ API. Later releases keep programs compiling, but not linking: see docs/embedding.md.
//
// Cache, Sequence and Batch are handles: a copy names the same object.
// Any thread may call any of them; the calls on one cache take turns.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvx/error.h"
#include "kvx/options.h"
#include "kvx/tensor.h"

namespace kvx {

namespace core {
class CacheState;
struct SequenceState;
struct Access;
}  // namespace core

struct KeysValues {
  Tensor keys;
  Tensor values;
};

// Tokens as they are stored: shaped like a layer's planes, with tokens for slots.
struct Codes {
  Tensor keys;
  Tensor values;
  std::optional<Tensor> key_scales = {};  // where each token has its own
  std::optional<Tensor> value_scales = {};
};

struct Attention {
  Tensor out;
  std::optional<Tensor> lse;  // float32, natural log; `out`'s shape without the last axis
};

// One layer's stored keys, or values: a value is its decoded code times its scale.
struct Planes {
  Format format;
  bool rotated;
  Tensor codes;                      // [slots, heads, dim]; bytes for the block formats
  std::optional<Tensor> scales;      // [slots, heads], where each token has its own
  std::vector<float> static_scales;  // one per head, or none
};

struct Buffers {
  Planes keys;
  Planes values;
};

struct Stats {
  int64_t used_bytes = 0;      // blocks that a sequence, a view or a published prefix holds
  int64_t resident_bytes = 0;  // those in memory, and free blocks whose pages kvx still has
  int64_t reserved_bytes = 0;  // address space
  int64_t used_blocks = 0;
  int64_t free_blocks = 0;  // within the reserved space
  int64_t sequences = 0;
  int64_t spilled_bytes = 0;  // the used bytes that are in files
  int64_t prefix_blocks = 0;  // the used blocks that a published prefix holds
  int64_t prefix_hits = 0;    // calls of `match` that found tokens
  int64_t prefix_hit_tokens = 0;
  int64_t exact_bytes = 0;  // the copies of exact tokens, which no other figure counts
  // What a new sequence could take, with unused prefixes evicted. It is empty without a
  // memory_limit, and for a cache that can spill.
  std::optional<int64_t> available_tokens = {};
};

using TokenIds = std::span<const int64_t>;

using Metadata = std::map<std::string, std::string>;

struct SnapshotInfo {
  int64_t bytes = 0;
  Metadata metadata;
  std::optional<std::vector<int64_t>> tokens;
};

// Reads a snapshot's description and, with `verify`, checks all its bytes.
KVX_API SnapshotInfo inspect_snapshot(const std::string& path, bool verify = true);

// The tokens of one request. Tensors are [tokens, heads, dim]. The last handle frees it.
class KVX_API Sequence {
 public:
  void append(int64_t layer, const Tensor& k, const Tensor& v);
  // The queries are the layer's last tokens.
  Attention attend(int64_t layer, const Tensor& q, const AttendOptions& options = {});
  KeysValues read(int64_t layer, int64_t start = 0, std::optional<int64_t> stop = {},
                  DType dtype = kFloat32, bool exact = false) const;
  Codes read_codes(int64_t layer, int64_t start = 0, std::optional<int64_t> stop = {}) const;
  // These replace tokens that the layer holds. Forks and views keep the old ones.
  void write(int64_t layer, int64_t start, const Tensor& k, const Tensor& v);
  void write_codes(int64_t layer, int64_t start, const Codes& codes);
  // Returns the stored tokens without a copy. They are read-only, and never change.
  KeysValues view(int64_t layer) const;
  // Returns the layer's block numbers as read-only int32, with -1 for a block that the window has
  // freed. They are current until Cache::generation() changes.
  Tensor block_table(int64_t layer) const;

  // The calls from here to chosen_blocks need a sparse cache, and their tensors are on the host.
  // Importance is float32 [tokens, KV heads].
  Tensor read_importance(int64_t layer, int64_t start = 0, std::optional<int64_t> stop = {}) const;
  void write_importance(int64_t layer, int64_t start, const Tensor& importance);
  void add_importance(int64_t layer, int64_t start, const Tensor& importance);
  // Without a layer, these two act on all layers.
  void clear_importance(std::optional<int64_t> layer = {});
  void rebuild_anchors(std::optional<int64_t> layer = {});
  // Anchors are float32 [full blocks, anchors, KV heads, dim].
  Tensor read_anchors(int64_t layer, int64_t start = 0, std::optional<int64_t> stop = {}) const;
  void write_anchors(int64_t layer, int64_t start, const Tensor& anchors);
  // Returns what the layer's latest sparse step saw as int32 [choices, blocks], or nothing if it
  // saw every block.
  std::optional<Tensor> chosen_blocks(int64_t layer) const;
  // A cache with sketches has only rebuild_anchors of those, and this. It returns how many tokens
  // each KV head read in the layer's latest sparse step, as int64, or nothing before the first.
  std::optional<Tensor> tokens_read(int64_t layer) const;

  // Drops all tokens but the first `length`.
  void truncate(int64_t length);
  // Of the last `drafted` tokens, keeps only those at `indices`, which must increase.
  void accept(int64_t drafted, std::span<const int64_t> indices);
  // Of all tokens, keeps only those at `indices`, which must increase.
  void keep(std::span<const int64_t> indices);
  // The two sequences share their blocks until one writes to them.
  Sequence fork() const;
  void free();

  // Replaces `path` atomically and durably. `tokens`, if given, has an id for every token.
  // inspect_snapshot gives back the `metadata`, which is UTF-8, among kvx's own.
  void save(const std::string& path, std::optional<TokenIds> tokens = {},
            const Metadata& metadata = {}) const;
  // Offers the first tokens to Cache::match, in whole blocks. `tokens` has their ids.
  void publish(TokenIds tokens, std::string_view salt = {}) const;

  // Counts the tokens that every layer holds, or those of one layer.
  int64_t length() const;
  int64_t length(int64_t layer) const;
  // Returns the next token's RoPE position: the length plus the tokens that `keep` has dropped.
  int64_t position() const;

 private:
  friend class Batch;
  friend class Cache;
  friend struct core::Access;
  KVX_PRIVATE explicit Sequence(std::shared_ptr<core::CacheState> cache);
  std::shared_ptr<core::SequenceState> state_;
};

// Sequences that step together. Tensors are [batch, tokens, heads, dim], or, with `counts`,
// packed as [tokens, heads, dim].
class KVX_API Batch {
 public:
  void append(int64_t layer, const Tensor& k, const Tensor& v, Counts counts = {});
  Attention attend(int64_t layer, const Tensor& q, const AttendOptions& options = {},
                   Counts counts = {});
  // Sequence i takes over what sequence indices[i] held, sharing its blocks.
  void reorder(std::span<const int64_t> indices);
  // These take one entry for each sequence. All sequences change, or none.
  void accept(std::span<const int64_t> drafted, std::span<const std::vector<int64_t>> indices);
  void keep(std::span<const std::vector<int64_t>> indices);

 private:
  friend struct core::Access;
  friend class Cache;
  KVX_PRIVATE Batch(std::shared_ptr<core::CacheState> cache, std::vector<Sequence> sequences);
  std::shared_ptr<core::CacheState> cache_;
  std::vector<Sequence> sequences_;
  std::vector<core::SequenceState*> states_;
};

class KVX_API Cache {
 public:
  explicit Cache(const CacheOptions& options);

  Sequence sequence();
  Batch batch(std::vector<Sequence> sequences);
  Sequence load(const std::string& path);
  // Starts a sequence from the longest published prefix: whole blocks, and never all the tokens.
  Sequence match(TokenIds tokens, std::string_view salt = {});

  // Makes room for `tokens` more tokens, so that appending them moves no plane.
  void reserve(int64_t tokens);
  // Releases all memory. The sequences stay usable, and are empty.
  void clear();
  // Answers a memory warning: drops the prefixes that no sequence uses, returns free pages to the
  // system and, with `spill`, moves all the rest to spill_dir. Returns the fall in resident bytes.
  int64_t release_memory(bool spill = false);

  // Returns the planes without a copy. They are always safe to read, and current until generation()
  // changes.
  Buffers buffers(int64_t layer) const;
  uint64_t generation() const;
  Stats stats() const;

 private:
  friend struct core::Access;
  std::shared_ptr<core::CacheState> state_;
};

// Lists the devices that this build can use on this machine.
KVX_API std::vector<std::string> devices();

}  // namespace kvx
