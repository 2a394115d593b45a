// How a PrefixIndex publishes prefixes and finds them. Eviction is in prefix_eviction.cpp.
#include "cache/prefix/prefix_index.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/checksum.h"
#include "base/scope_exit.h"

namespace kvx::core {
namespace {

// A stop's label is the ids past its last whole block, and one more byte, so that it cannot equal a
// block's label.
std::string stop_label(TokenIds ids) {
  return std::string(reinterpret_cast<const char*>(ids.data()), ids.size_bytes()) + '.';
}

}  // namespace

// Returns those of a block's tokens that are among the first, exact ones.
TokenRange PrefixIndex::exact_tokens_in(int64_t block) const {
  const int64_t begin = block * layout_.block_size;
  return {begin, std::min(begin + layout_.block_size, layout_.exact.first)};
}

void PrefixIndex::publish(const Contents& contents, TokenIds tokens, std::string_view salt,
                          const PublishOptions& options) {
  const int64_t block_size = layout_.block_size;
  const int64_t blocks = std::ssize(tokens) / block_size;
  std::vector<ExactSlots> exact;
  for (int64_t block = 0; block < blocks && !exact_tokens_in(block).empty(); ++block) {
    exact.push_back(exact_.list_first(contents.exact, exact_tokens_in(block)));
  }
  const Path path = insert(tokens, salt, contents.tokens.frames());

  for (int64_t block = 0; block < std::ssize(exact); ++block) {
    attach_exact(path, block, std::move(exact[block]));
  }
  for (int layer_group = 0; layer_group < std::ssize(layout_.layer_groups); ++layer_group) {
    for (int64_t block = 0; block < blocks; ++block) {
      if (!contents.tokens.holds(layer_group, {block * block_size, (block + 1) * block_size}) ||
          !is_wanted(layer_group, block, options.window_ends))
        continue;
      attach(path, block, layer_group, contents.tokens.block_of(layer_group, block * block_size));
    }
  }
  try {
    if (options.state) add_stop(path, tokens, options.state);
  } catch (...) {
    touch(path);
    throw;
  }
  touch(path);
  if (options.state) storage_.evict_for(std::vector<int64_t>(layout_.layer_groups.size()));
}

bool PrefixIndex::is_wanted(int layer_group, int64_t block,
                            std::span<const int64_t> window_ends) const {
  const int64_t window = layout_.layer_groups[layer_group].window;
  if (!window || window_ends.empty() || block < layout_.sink_blocks) return true;
  const int64_t size = layout_.block_size;
  return std::ranges::any_of(window_ends, [&](int64_t end) {
    const int64_t blocks = end / size;
    return block < blocks && (block + 1) * size > blocks * size - layout_.max_rollback - window;
  });
}

void PrefixIndex::add_stop(const Path& path, TokenIds tokens, State state) {
  if (path.blocks() == 0 || !storage_.can_keep_state(std::ssize(*state))) return;
  Node& parent = path[path.blocks() - 1];
  const std::string label = stop_label(tokens.subspan(path.blocks() * layout_.block_size));
  Node* stop = find_child(&parent, label);
  if (!stop) {
    stop = add_child(&parent, label, nullptr);
    ++parent.stops;
    state_bytes_ += std::ssize(*state);
    stop->state = std::move(state);
  }
  mark_used(*stop);
}

// Returns the longest of a node's stops that `rest` starts with, and that leaves a token of it.
PrefixIndex::Node* PrefixIndex::find_stop(const Node& parent, TokenIds rest) const {
  if (parent.stops == 0) return nullptr;
  for (int64_t count = std::min<int64_t>(std::ssize(rest), layout_.block_size); count-- > 0;) {
    if (Node* const stop = find_child(&parent, stop_label(rest.first(count)))) return stop;
  }
  return nullptr;
}

PrefixBlocks PrefixIndex::usable_blocks(const Path& path, int64_t most_tokens) const {
  return longest_prefix(layout_, most_tokens + 1, path.blocks(),
                        [&](int part, int64_t block) { return has(path, part, block); });
}

std::optional<Contents> PrefixIndex::resume(TokenIds tokens, std::string_view salt,
                                            const ResumeOptions& options, State& state) {
  const int64_t size = layout_.block_size;
  const Path path = find(tokens, salt);
  const PrefixBlocks longest = usable_blocks(path, std::ssize(tokens) - 1);
  PrefixBlocks plain = options.needs_stop ? PrefixBlocks{} : longest;
  for (auto range = options.unsplit.rbegin(); range != options.unsplit.rend(); ++range) {
    const int64_t length = plain.blocks * size;
    if (range->first < length && length < range->second) plain = usable_blocks(path, range->first);
  }

  const int64_t least = std::max<int64_t>(plain.blocks, 1);
  for (int64_t blocks = longest.blocks; options.takes_stops && blocks >= least; --blocks) {
    Node* const found = find_stop(path[blocks - 1], tokens.subspan(blocks * size));
    if (!found) continue;
    const PrefixBlocks prefix = usable_blocks(path, blocks * size);
    if (prefix.blocks < blocks) continue;
    const int64_t length = blocks * size + std::ssize(found->label) / int64_t{sizeof(int64_t)};
    const auto is_split = [&](auto range) { return range.first < length && length < range.second; };
    if (std::ranges::any_of(options.unsplit, is_split)) continue;
    state = found->state;
    mark_used(*found);
    return take(path, prefix, length);
  }
  return take(path, plain, plain.blocks * size);
}

// Returns the contents of a sequence that starts with the prefix, and counts a hit of `tokens`.
std::optional<Contents> PrefixIndex::take(const Path& path, const PrefixBlocks& prefix,
                                          int64_t tokens) {
  if (prefix.blocks == 0) return std::nullopt;
  const int64_t length = prefix.blocks * layout_.block_size;

  std::vector<const ExactSlots*> exact;
  for (int64_t block = 0; block < prefix.blocks && !exact_tokens_in(block).empty(); ++block) {
    exact.push_back(&path[block].exact);
  }
  Contents contents(layout_);
  contents.exact = exact_.from_lists(exact, length);
  contents.tokens = PagedTokens(layout_, prefix, [&](int layer_group, int64_t block) {
    return path[block].blocks[layer_group];
  });
  if (path[0].frames) contents.tokens.frames() = *path[0].frames;
  touch(path);
  ++hits_;
  hit_tokens_ += tokens;
  return contents;
}

std::string_view PrefixIndex::label_at(TokenIds tokens, std::string_view salt, size_t depth) const {
  if (depth == 0) return salt;
  const TokenIds block = tokens.subspan((depth - 1) * layout_.block_size, layout_.block_size);
  return {reinterpret_cast<const char*>(block.data()), block.size_bytes()};
}

uint64_t PrefixIndex::hash_of(const Node* parent, std::string_view label) {
  return Checksum(parent ? parent->hash : 0).add(label.data(), label.size()).value();
}

// The hash only finds candidates. Comparing the labels means that no collision can give a hit.
template <class Visit>
void PrefixIndex::for_children(const Node* parent, std::string_view label,
                               const Visit& visit) const {
  const auto [begin, end] = by_hash_.equal_range(hash_of(parent, label));
  for (auto entry = begin; entry != end; ++entry) {
    Node* const node = entry->second;
    if (node->parent == parent && node->label == label) visit(node);
  }
}

// Only first blocks can have the same parent and label.
PrefixIndex::Node* PrefixIndex::find_child(const Node* parent, std::string_view label) const {
  Node* found = nullptr;
  for_children(parent, label, [&](Node* child) { found = child; });
  return found;
}

PrefixIndex::Node* PrefixIndex::add_child(Node* parent, std::string_view label,
                                          const Frames* frames) {
  // The node starts in a list of its own, so that a failed allocation leaves no trace.
  std::list<Node> added;
  added.push_back({.parent = parent,
                   .hash = hash_of(parent, label),
                   .label = std::string(label),
                   .blocks = std::vector(layout_.layer_groups.size(), kNoBlock),
                   .depth = parent ? parent->depth + 1 : 0});
  Node* const node = &added.back();
  if (node->depth == 1 && layout_.cohort_tokens) node->frames = std::make_unique<Frames>(*frames);
  node->entry = added.begin();
  by_hash_.emplace(node->hash, node);
  nodes_.splice(nodes_.end(), added);
  if (parent) ++parent->children;
  charge(heap_bytes(*node));
  return node;
}

// A node has four allocations: its entries in the list and in the hash table, its label and its
// blocks. The ExactStore counts its slots.
int64_t PrefixIndex::heap_bytes(const Node& node) {
  constexpr int64_t kLinkBytes = 7 * sizeof(void*);
  const int64_t own_bytes = sizeof(Node) + node.label.size() + node.blocks.size() * sizeof(int32_t);
  const int64_t frame_bytes =
      node.frames ? sizeof(Frames) + node.frames->heap_bytes() + 2 * kAllocationBytes : 0;
  return own_bytes + frame_bytes + kLinkBytes + 4 * kAllocationBytes;
}

void PrefixIndex::charge(int64_t bytes) noexcept {
  heap_bytes_ += bytes;
  storage_.heap().add(bytes);
}

PrefixIndex::Path PrefixIndex::find(TokenIds tokens, std::string_view salt,
                                    const Frames* frames) const {
  Path longest;
  Node* const root = find_child(nullptr, salt);
  if (!root) return longest;
  longest.nodes_ = {root};
  const size_t blocks = tokens.size() / layout_.block_size;
  if (blocks == 0) return longest;
  for_children(root, label_at(tokens, salt, 1), [&](Node* first) {
    if (frames && first->frames && *first->frames != *frames) return;
    std::vector<Node*> nodes{root, first};
    while (nodes.size() <= blocks) {
      Node* const node = find_child(nodes.back(), label_at(tokens, salt, nodes.size()));
      if (!node) break;
      nodes.push_back(node);
    }
    if (nodes.size() > longest.nodes_.size()) longest.nodes_ = std::move(nodes);
  });
  return longest;
}

PrefixIndex::Path PrefixIndex::insert(TokenIds tokens, std::string_view salt,
                                      const Frames& frames) {
  Path path = find(tokens, salt, &frames);
  std::vector<Node*>& nodes = path.nodes_;
  const size_t depths = tokens.size() / layout_.block_size + 1;
  nodes.reserve(depths);
  try {
    while (nodes.size() < depths) {
      Node* const parent = nodes.empty() ? nullptr : nodes.back();
      nodes.push_back(add_child(parent, label_at(tokens, salt, nodes.size()), &frames));
    }
  } catch (...) {
    touch(path);
    throw;
  }
  return path;
}

bool PrefixIndex::has(const Path& path, int part, int64_t block) const {
  const bool is_exact = part == exact_part(layout_);
  if (is_exact && exact_tokens_in(block).empty()) return true;
  if (block >= path.blocks()) return false;
  return is_exact ? !path[block].exact.empty() : path[block].blocks[part] != kNoBlock;
}

void PrefixIndex::attach(const Path& path, int64_t block, int layer_group,
                         int32_t stored_block) noexcept {
  int32_t& held = path[block].blocks[layer_group];
  if (held != kNoBlock) return;
  held = stored_block;
  storage_.blocks(layer_group).share_with_prefix(stored_block);
  ++held_blocks_;
}

void PrefixIndex::attach_exact(const Path& path, int64_t block, ExactSlots slots) noexcept {
  Node& node = path[block];
  if (!node.exact.empty()) return;
  node.exact = std::move(slots);
  exact_.share_list(node.exact);
}

void PrefixIndex::make_room_beside(const char* operation, const Path& path,
                                   std::span<const int64_t> counts) {
  for (Node* node : path.nodes_) node->is_protected = true;
  const ScopeExit unprotect([&] {
    for (Node* node : path.nodes_) node->is_protected = false;
  });
  storage_.make_room(operation, counts);
}

bool PrefixIndex::is_empty_leaf(const Node& node) {
  return node.children == 0 && !node.state && std::ranges::max(node.blocks) == kNoBlock;
}

void PrefixIndex::touch(const Path& path) noexcept {
  for (auto entry = path.nodes_.rbegin(); entry != path.nodes_.rend(); ++entry) {
    Node& node = **entry;
    if (is_empty_leaf(node)) {
      erase(node);
    } else {
      mark_used(node);
    }
  }
}

void PrefixIndex::visit_blocks(int layer_group, const Compactor::ListVisitor& visit) {
  for (Node& node : nodes_) {
    if (node.blocks[layer_group] != kNoBlock) visit({&node.blocks[layer_group], 1});
  }
}

void PrefixIndex::visit_exact_slots(int shape, const Compactor::ListVisitor& visit) {
  for (Node& node : nodes_) {
    if (!node.exact.empty()) exact_.visit_list(node.exact, shape, visit);
  }
}

}  // namespace kvx::core
