// How a PrefixIndex lets go of its blocks and nodes.
#include <algorithm>
#include <new>
#include <unordered_set>
#include <utility>

#include "cache/prefix/prefix_index.h"

namespace kvx::core {

void PrefixIndex::release_block(Node& node, int layer_group) noexcept {
  storage_.blocks(layer_group)
      .release_from_prefix(std::exchange(node.blocks[layer_group], kNoBlock));
  --held_blocks_;
}

// Releases the node's blocks that only nodes hold, and returns whether any of them is now free. A
// block that was published under several salts is free once the last of its nodes has had its turn.
bool PrefixIndex::release_unused_blocks(Node& node) noexcept {
  bool has_freed = false;
  for (int layer_group = 0; layer_group < std::ssize(node.blocks); ++layer_group) {
    const BlockAllocator& blocks = storage_.blocks(layer_group);
    const int32_t block = node.blocks[layer_group];
    if (block == kNoBlock || blocks.non_prefix_holders(block) > 0) continue;
    has_freed |= blocks.holders(block) == 1;
    release_block(node, layer_group);
  }
  return has_freed;
}

void PrefixIndex::erase(Node& node) noexcept {
  for (int layer_group = 0; layer_group < std::ssize(node.blocks); ++layer_group) {
    if (node.blocks[layer_group] != kNoBlock) release_block(node, layer_group);
  }
  exact_.release_list(node.exact);
  if (node.parent) --node.parent->children;
  if (node.state) {
    --node.parent->stops;
    state_bytes_ -= std::ssize(*node.state);
  }
  auto entry = by_hash_.equal_range(node.hash).first;
  while (entry->second != &node) ++entry;
  by_hash_.erase(entry);
  charge(-heap_bytes(node));
  nodes_.erase(node.entry);
}

void PrefixIndex::erase_with_empty_ancestors(Node& leaf) noexcept {
  for (Node* node = &leaf; node;) {
    Node* const parent = node->parent;
    erase(*node);
    node = parent && is_empty_leaf(*parent) && !parent->is_protected ? parent : nullptr;
  }
  // The hash table never shrinks by itself.
  if (by_hash_.bucket_count() < 4 * by_hash_.size() + 4096) return;
  try {
    by_hash_.rehash(2 * by_hash_.size());
  } catch (const std::bad_alloc&) {
    // It only stays larger than it has to be.
  }
}

bool PrefixIndex::evict() noexcept {
  for (size_t unseen = nodes_.size(); unseen > 0 && !nodes_.empty(); --unseen) {
    Node& node = nodes_.back();
    if (node.is_protected) {
      mark_used(node);
      continue;
    }
    const bool has_freed = node.state || release_unused_blocks(node);
    // No match can end at a node that lacks a block, but one may pass through it.
    const bool lacks_a_block = std::ranges::min(node.blocks) == kNoBlock;
    if (node.children == 0 && lacks_a_block) {
      erase_with_empty_ancestors(node);
    } else {
      mark_used(node);
    }
    if (has_freed) return true;
  }
  return false;
}

bool PrefixIndex::forget_oldest() noexcept {
  for (size_t unseen = nodes_.size(); unseen > 0; --unseen) {
    Node& node = nodes_.back();
    if (node.children == 0 && !node.is_protected) {
      erase_with_empty_ancestors(node);
      return true;
    }
    mark_used(node);
  }
  return false;
}

void PrefixIndex::evict_with_others(int layer_group, std::span<const int64_t> released) noexcept {
  if (released.empty()) return;
  for (Node& node : nodes_) {
    const int32_t block = node.blocks[layer_group];
    const int64_t others = std::ssize(std::ranges::equal_range(released, block));
    if (others > 0 && others == storage_.blocks(layer_group).non_prefix_holders(block))
      release_block(node, layer_group);
  }
}

void PrefixIndex::drop_unkept_copies() noexcept {
  for (Node& node : nodes_) {
    if (node.exact.empty() || exact_tokens_in(node.depth - 1).end <= exact_.kept_tokens().first)
      continue;
    exact_.release_list(std::exchange(node.exact, {}));
  }
}

void PrefixIndex::forget(std::optional<std::string_view> salt, std::string_view separator) {
  std::vector<Node*> by_depth;
  for (Node& node : nodes_) by_depth.push_back(&node);
  std::ranges::sort(by_depth, {}, &Node::depth);
  std::unordered_set<const Node*> forgotten;
  for (const Node* node : by_depth) {
    const std::string_view label = node->label;
    if (node->parent ? forgotten.contains(node->parent)
                     : !salt || label.substr(0, label.find(separator)) == *salt) {
      forgotten.insert(node);
    }
  }
  for (auto node = by_depth.rbegin(); node != by_depth.rend(); ++node) {
    if (forgotten.contains(*node)) erase(**node);
  }
}

void PrefixIndex::clear() noexcept {
  charge(-heap_bytes_);
  by_hash_.clear();
  nodes_.clear();
  held_blocks_ = 0;
  state_bytes_ = 0;
}

}  // namespace kvx::core
