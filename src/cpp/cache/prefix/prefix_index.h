#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cache/exact/exact_store.h"
#include "cache/paging/compactor.h"
#include "cache/paging/storage.h"
#include "cache/prefix/longest_prefix.h"
#include "cache/prefix/stops.h"

namespace kvx::core {

// The published prefixes, as a tree with a root for each salt and a node for each block of tokens.
// A node is one more holder of its blocks, so no sequence writes to them. Blocks that were encoded
// with different frames never join: each set of frames has a first block of its own, and a tree
// below it.
//
// A prefix can also end in a *stop*, at any token: a leaf with no block, but with a caller's state.
class PrefixIndex final : public Evictor {
  struct Node {
    Node* parent;
    uint64_t hash;                              // of the label and of all labels before it
    std::string label;                          // the salt, or the bytes of the token ids
    std::vector<int32_t> blocks;                // for each layer group; kNoBlock where it has none
    ExactSlots exact = {};                      // of its share of the first tokens, or empty
    std::unique_ptr<const Frames> frames = {};  // of a first block, if any layer is centred
    State state = {};                           // of a stop
    int64_t children = 0;
    int32_t stops = 0;          // among those
    int32_t depth = 0;          // 0 for a root
    bool is_protected = false;  // from eviction
    std::list<Node>::iterator entry = {};
  };

 public:
  // The nodes of a prompt's first blocks. It is valid until anything is evicted or `touch`ed.
  class Path {
   public:
    int64_t blocks() const { return std::max<int64_t>(std::ssize(nodes_) - 1, 0); }

   private:
    friend class PrefixIndex;
    Node& operator[](int64_t block) const { return *nodes_[block + 1]; }

    std::vector<Node*> nodes_;  // from the root on; empty for an unknown salt
  };

  PrefixIndex(Storage& storage, ExactStore& exact)
      : layout_(storage.layout()), storage_(storage), exact_(exact) {}

  // The contents must have passed check_publishable.
  void publish(const Contents& contents, TokenIds tokens, std::string_view salt,
               const PublishOptions& options);
  // Returns the whole blocks of the longest usable prefix, if any, and sets `state` if it ends in
  // a stop. The caller must then have the cache share them.
  std::optional<Contents> resume(TokenIds tokens, std::string_view salt,
                                 const ResumeOptions& options, State& state);
  int64_t hits() const { return hits_; }
  int64_t hit_tokens() const { return hit_tokens_; }

  // ---- For prefixes that come from a store, block by block ----

  // Finds the nodes of the tokens' whole blocks, as far as they are known. Without `frames`, it
  // takes those that reach furthest.
  Path find(TokenIds tokens, std::string_view salt, const Frames* frames = nullptr) const;
  // Like `find`, but adds an empty node for each unknown block. The caller must `touch` the result.
  Path insert(TokenIds tokens, std::string_view salt, const Frames& frames);
  // Whether the path has that part of a block. See exact_part.
  bool has(const Path& path, int part, int64_t block) const;
  // These two make a node a holder of a block or of exact copies, unless it has such already.
  void attach(const Path& path, int64_t block, int layer_group, int32_t stored_block) noexcept;
  void attach_exact(const Path& path, int64_t block, ExactSlots slots) noexcept;
  // Does what Storage::make_room does, but evicts nothing of the path.
  void make_room_beside(const char* operation, const Path& path, std::span<const int64_t> counts);
  // Marks the path as just used, and drops the nodes at its end that hold nothing.
  void touch(const Path& path) noexcept;

  // ---- Eviction. The least recently used blocks go first. ----

  int64_t held_blocks() const override { return held_blocks_; }
  int64_t state_bytes() const override { return state_bytes_; }
  bool evict() noexcept override;
  // Lets go of one entry even if others hold its blocks, for the sake of the memory that the entry
  // itself takes. Returns false if there is none.
  bool forget_oldest() noexcept;
  void evict_with_others(int layer_group, std::span<const int64_t> released) noexcept override;
  // Releases the exact copies of tokens for which sequences keep none. A match then ends there.
  void drop_unkept_copies() noexcept;
  // Drops the prefixes whose salt, up to any `separator`, is this one. Without a salt, it drops
  // all.
  void forget(std::optional<std::string_view> salt, std::string_view separator);
  // Forgets all nodes without releasing their blocks, for when those are freed all at once.
  void clear() noexcept;

  // ---- Memory ----

  int64_t heap_bytes() const { return heap_bytes_; }
  // These two show the nodes' blocks and slots to a Compactor.
  void visit_blocks(int layer_group, const Compactor::ListVisitor& visit);
  void visit_exact_slots(int shape, const Compactor::ListVisitor& visit);

 private:
  TokenRange exact_tokens_in(int64_t block) const;
  bool is_wanted(int layer_group, int64_t block, std::span<const int64_t> window_ends) const;
  PrefixBlocks usable_blocks(const Path& path, int64_t most_tokens) const;
  std::optional<Contents> take(const Path& path, const PrefixBlocks& prefix, int64_t tokens);
  void add_stop(const Path& path, TokenIds tokens, State state);
  Node* find_stop(const Node& parent, TokenIds rest) const;
  std::string_view label_at(TokenIds tokens, std::string_view salt, size_t depth) const;
  static uint64_t hash_of(const Node* parent, std::string_view label);
  template <class Visit>
  void for_children(const Node* parent, std::string_view label, const Visit& visit) const;
  Node* find_child(const Node* parent, std::string_view label) const;
  // Only a first block needs `frames`.
  Node* add_child(Node* parent, std::string_view label, const Frames* frames);
  void release_block(Node& node, int layer_group) noexcept;
  bool release_unused_blocks(Node& node) noexcept;
  void mark_used(Node& node) noexcept { nodes_.splice(nodes_.begin(), nodes_, node.entry); }
  static bool is_empty_leaf(const Node& node);
  static int64_t heap_bytes(const Node& node);
  void charge(int64_t bytes) noexcept;
  void erase(Node& node) noexcept;
  void erase_with_empty_ancestors(Node& leaf) noexcept;

  const Layout& layout_;
  Storage& storage_;
  ExactStore& exact_;
  std::list<Node> nodes_;  // the most recently used first; a parent comes before its children
  std::unordered_multimap<uint64_t, Node*> by_hash_;
  int64_t held_blocks_ = 0;
  int64_t heap_bytes_ = 0;
  int64_t state_bytes_ = 0;
  int64_t hits_ = 0;
  int64_t hit_tokens_ = 0;
};

}  // namespace kvx::core
