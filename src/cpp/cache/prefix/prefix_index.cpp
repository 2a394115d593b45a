#include "cache/prefix/prefix_index.h"

#include <algorithm>
#include <utility>

#include "base/checksum.h"

namespace kvx::core {

std::string_view PrefixIndex::label(TokenIds tokens, std::string_view salt, size_t depth) const {
  if (depth == 0) return salt;
  const TokenIds block = tokens.subspan((depth - 1) * layout_.block_size, layout_.block_size);
  return {reinterpret_cast<const char*>(block.data()), block.size_bytes()};
}

PrefixIndex::Node* PrefixIndex::child(Node* parent, std::string_view label, uint64_t& hash) const {
  hash = Checksum(parent ? parent->hash : 0).add(label.data(), label.size()).value();
  for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
    if (entry->second->parent == parent && entry->second->label == label) return entry->second;
  }
  return nullptr;
}

PrefixIndex::Path PrefixIndex::find(TokenIds tokens, std::string_view salt) const {
  Path path;
  Node* node = nullptr;
  for (uint64_t hash; path.size() <= tokens.size() / layout_.block_size; path.push_back(node)) {
    node = child(node, label(tokens, salt, path.size()), hash);
    if (!node) break;
  }
  return path;
}

PrefixIndex::Path PrefixIndex::insert(TokenIds tokens, std::string_view salt) {
  Path path = find(tokens, salt);
  const size_t depths = tokens.size() / layout_.block_size + 1;
  path.reserve(depths);
  try {
    while (path.size() < depths) {
      Node* const parent = path.empty() ? nullptr : path.back();
      const std::string_view own = label(tokens, salt, path.size());
      uint64_t hash;
      child(parent, own, hash);
      std::list<Node> made;
      made.push_back(
          {parent, hash, std::string(own), std::vector(layout_.groups.size(), kNoBlock)});
      made.back().place = made.begin();
      by_hash_.emplace(hash, &made.back());
      path.push_back(&made.back());
      nodes_.splice(nodes_.end(), made);
      if (parent) ++parent->children;
    }
  } catch (...) {
    touch(path);
    throw;
  }
  return path;
}

void PrefixIndex::attach(Node& node, int group, int32_t block) noexcept {
  if (node.blocks[group] != kNoBlock) return;
  storage_.blocks(group).share(node.blocks[group] = block);
  ++held_blocks_;
}

void PrefixIndex::attach_exact(Node& node, std::vector<int32_t> slots) noexcept {
  if (!node.exact.empty()) return;
  node.exact = std::move(slots);
  for_exact(node.exact, [this](int layer, auto own) { exact_.share(layer, own); });
}

int64_t PrefixIndex::exact_tokens(int64_t block) const {
  return std::clamp<int64_t>(layout_.exact.first - block * layout_.block_size, 0,
                             layout_.block_size);
}

bool PrefixIndex::has(const Path& path, int group, int64_t block) const {
  const bool is_exact = group == std::ssize(layout_.groups);
  if (is_exact && exact_tokens(block) == 0) return true;
  if (block + 1 >= std::ssize(path)) return false;
  return is_exact ? !path[block + 1]->exact.empty() : path[block + 1]->blocks[group] != kNoBlock;
}

void PrefixIndex::touch(const Path& path) noexcept {
  for (auto entry = path.rbegin(); entry != path.rend(); ++entry) {
    Node& node = **entry;
    if (node.children == 0 && std::ranges::max(node.blocks) == kNoBlock) {
      erase(node);
    } else {
      nodes_.splice(nodes_.begin(), nodes_, node.place);
    }
  }
}

bool PrefixIndex::release(Node& node, bool even_if_used) noexcept {
  bool freed = false;
  for (int group = 0; group < std::ssize(node.blocks); ++group) {
    int32_t& block = node.blocks[group];
    BlockAllocator& blocks = storage_.blocks(group);
    if (block == kNoBlock || (blocks.holders(block) > 1 && !even_if_used)) continue;
    blocks.release(std::exchange(block, kNoBlock));
    --held_blocks_;
    freed = true;
  }
  return freed;
}

void PrefixIndex::erase(Node& node) noexcept {
  release(node, true);
  for_exact(node.exact, [this](int layer, auto own) { exact_.release(layer, own); });
  if (node.parent) --node.parent->children;
  auto entry = by_hash_.equal_range(node.hash).first;
  while (entry->second != &node) ++entry;
  by_hash_.erase(entry);
  nodes_.erase(node.place);
}

bool PrefixIndex::evict() noexcept {
  for (size_t unseen = nodes_.size(); unseen > 0; --unseen) {
    Node& node = nodes_.back();
    const bool freed = !node.guarded && release(node, false);
    // No match can end at a node that lacks a block, but one may pass through it.
    if (!node.guarded && node.children == 0 && std::ranges::min(node.blocks) == kNoBlock) {
      erase(node);
    } else {
      nodes_.splice(nodes_.begin(), nodes_, node.place);
    }
    if (freed) return true;
  }
  return false;
}

void PrefixIndex::evict_listed(int group, std::span<const int64_t> listed) noexcept {
  if (listed.empty()) return;
  BlockAllocator& blocks = storage_.blocks(group);
  for (Node& node : nodes_) {
    int32_t& block = node.blocks[group];
    const int64_t others = std::ssize(std::ranges::equal_range(listed, block));
    if (others == 0 || others + 1 != blocks.holders(block)) continue;
    blocks.release(std::exchange(block, kNoBlock));
    --held_blocks_;
  }
}

void PrefixIndex::clear() noexcept {
  by_hash_.clear();
  nodes_.clear();
  held_blocks_ = 0;
}

}  // namespace kvx::core
