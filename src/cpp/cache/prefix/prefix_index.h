#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backend/layout.h"
#include "cache/exact/exact_store.h"
#include "cache/paging/storage.h"

namespace kvx::core {

// Published prefixes, as a tree with a root for each salt and a node for each block of tokens. A
// node is one more holder of its blocks, so no sequence writes to them.
class PrefixIndex {
 public:
  struct Node {
    Node* parent;
    uint64_t hash;                // of the label and of all labels before it
    std::string label;            // the salt, or the tokens' bytes
    std::vector<int32_t> blocks;  // for each group; kNoBlock where it is not held
    std::vector<int32_t> exact =
        {};  // [layers with a copy, its share of the first tokens], or none
    int64_t children = 0;
    bool guarded = false;  // against eviction
    std::list<Node>::iterator place = {};
  };
  // From the root on, so that block i has node i + 1. Empty for an unknown salt.
  using Path = std::vector<Node*>;

  PrefixIndex(const Layout& layout, Storage& storage, ExactStore& exact)
      : layout_(layout), storage_(storage), exact_(exact) {}

  // Whether a path has a block in a group, or in the group after the last, all its exact tokens.
  bool has(const Path& path, int group, int64_t block) const;
  // How many of a block's tokens are among the first exact ones.
  int64_t exact_tokens(int64_t block) const;
  // Calls body(layer, slots) for each layer of such a list.
  template <class Body>
  void for_exact(std::span<const int32_t> slots, const Body& body) const {
    const size_t each = slots.size() / std::max<int64_t>(layout_.exact_layers, 1);
    for (int layer = 0; !slots.empty(); ++layer) {
      if (!layout_.layers[layer].has_exact_copy) continue;
      body(layer, slots.first(each));
      slots = slots.subspan(each);
    }
  }

  // The nodes of the tokens' whole blocks, as far as they are known.
  Path find(TokenIds tokens, std::string_view salt) const;
  // The nodes of all of them. New ones hold no blocks yet.
  Path insert(TokenIds tokens, std::string_view salt);
  // Makes the node a holder of the block, unless it has one for that group.
  void attach(Node& node, int group, int32_t block) noexcept;
  void attach_exact(Node& node, std::vector<int32_t> slots) noexcept;
  // Marks the path as just used, and drops the nodes at its end that hold nothing.
  void touch(const Path& path) noexcept;

  // Frees the least recently used blocks that nothing else holds. False if there are none.
  bool evict() noexcept;
  // Lets go of the blocks that a sorted list names once for each of their other holders.
  void evict_listed(int group, std::span<const int64_t> listed) noexcept;
  // Forgets all, without releasing the blocks.
  void clear() noexcept;
  int64_t held_blocks() const { return held_blocks_; }

 private:
  Node* child(Node* parent, std::string_view label, uint64_t& hash) const;
  std::string_view label(TokenIds tokens, std::string_view salt, size_t depth) const;
  bool release(Node& node, bool even_if_used) noexcept;
  void erase(Node& node) noexcept;

  const Layout& layout_;
  Storage& storage_;
  ExactStore& exact_;
  std::list<Node> nodes_;  // the most recently used first; a parent comes before its children
  std::unordered_multimap<uint64_t, Node*> by_hash_;
  int64_t held_blocks_ = 0;
};

}  // namespace kvx::core
