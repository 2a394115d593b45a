#include "cache/prefix/prefixes.h"

#include <algorithm>

#include "base/message.h"

namespace kvx::core {

void check_publishable(const SequenceState& sequence, TokenIds tokens) {
  sequence.check_between_steps("publish");
  const Contents& contents = sequence.contents;
  if (contents.edited_from) {
    fail("publish: keep or write has changed the sequence from token ", *contents.edited_from,
         " on, so it is not what the model computes. Publish before such edits.");
  }
  if (contents.has_written_anchors) {
    fail("publish: write_anchors has changed the sequence. Call rebuild_anchors() first.");
  }
  if (std::ssize(tokens) > contents.claimed) {
    fail("publish: tokens has ", tokens.size(), " ids but the sequence holds ", contents.claimed,
         " tokens. Pass the ids of its first tokens: tokens[:len(seq)].");
  }
}

std::vector<int32_t> exact_slots(const Contents& contents, int64_t start, int64_t count) {
  std::vector<int32_t> slots;
  for (size_t layer = 0; count > 0 && layer < contents.exact.size(); ++layer) {
    const ExactCopy& copy = contents.exact[layer];
    if (!contents.layout->layers[layer].has_exact_copy) continue;
    if (copy.head < start + count) return {};
    slots.insert(slots.end(), copy.slots.begin() + start, copy.slots.begin() + start + count);
  }
  return slots;
}

Prefix longest_prefix(const Layout& layout, int64_t tokens, int64_t known_blocks,
                      const std::function<bool(int, int64_t)>& known) {
  const int64_t size = layout.block_size, sinks = layout.sink_blocks;
  const int groups = static_cast<int>(layout.groups.size());
  Prefix best{0, std::vector<int64_t>(groups)};
  std::vector<int64_t> run_starts(groups);  // of the known blocks that end at `blocks`
  for (int64_t blocks = 1; blocks <= std::min(known_blocks, (tokens - 1) / size); ++blocks) {
    if (!known(groups, blocks - 1)) return best;
    bool usable = true;
    for (int group = 0; group < groups; ++group) {
      const int64_t window = layout.groups[group].window;
      if (!known(group, blocks - 1)) run_starts[group] = blocks;
      if (run_starts[group] == 0) continue;
      if (!window || run_starts[group] <= sinks) return best;
      usable &= run_starts[group] * size + window <= blocks * size;
    }
    if (!usable) continue;
    best.blocks = blocks;
    for (int group = 0; group < groups; ++group) {
      const int64_t window = layout.groups[group].window;
      const int64_t wanted = window ? (blocks * size - layout.max_rollback - window) / size : 0;
      best.firsts[group] = std::max({run_starts[group], wanted, std::min(sinks, blocks)});
    }
  }
  return best;
}

}  // namespace kvx::core

namespace kvx {

void Sequence::publish(TokenIds tokens, std::string_view salt) const {
  const auto lock = state_->enter("publish");
  core::check_publishable(*state_, tokens);
  core::CacheState& cache = *state_->cache;
  const core::Contents& contents = state_->contents;
  const int64_t size = cache.layout.block_size;
  std::vector<std::vector<int32_t>> exact;
  while (std::ssize(exact) < std::ssize(tokens) / size &&
         cache.prefixes.exact_tokens(std::ssize(exact))) {
    const int64_t block = std::ssize(exact);
    exact.push_back(core::exact_slots(contents, block * size, cache.prefixes.exact_tokens(block)));
  }
  const core::PrefixIndex::Path path = cache.prefixes.insert(tokens, salt);
  for (size_t block = 0; block < exact.size(); ++block) {
    cache.prefixes.attach_exact(*path[block + 1], std::move(exact[block]));
  }
  for (int group = 0; group < cache.groups(); ++group) {
    for (int64_t block = 0; block + 1 < std::ssize(path); ++block) {
      if (!contents.holds(group, block * size, (block + 1) * size)) continue;
      cache.prefixes.attach(*path[block + 1], group, contents.block_of(group, block * size));
    }
  }
  cache.prefixes.touch(path);
}

Sequence Cache::match(TokenIds tokens, std::string_view salt) {
  Sequence sequence(state_);
  core::CacheState& cache = *state_;
  const Layout& layout = cache.layout;
  const auto lock = cache.enter();
  cache.storage.trim();
  const core::PrefixIndex::Path path = cache.prefixes.find(tokens, salt);
  const auto block_at = [&](int group, int64_t block) { return path[block + 1]->blocks[group]; };
  const core::Prefix prefix = core::longest_prefix(
      layout, std::ssize(tokens), std::ssize(path) - 1,
      [&](int group, int64_t block) { return cache.prefixes.has(path, group, block); });
  if (prefix.blocks == 0) return sequence;

  core::Contents contents(layout);
  int64_t reach = 0;
  for (int group = 0; group < cache.groups(); ++group) {
    core::BlockTable& table = contents.tables[group];
    const int64_t first = prefix.firsts[group], sinks = std::min(layout.sink_blocks, first);
    table.reserve(sinks + prefix.blocks - first + 1);
    for (int64_t block = 0; block < sinks; ++block) table.push(block_at(group, block));
    table.skip(first - sinks);
    for (int64_t block = first; block < prefix.blocks; ++block) table.push(block_at(group, block));
    if (first > sinks)
      reach = std::max(reach, first * layout.block_size + layout.groups[group].window);
  }
  for (core::ExactCopy& copy : contents.exact) copy.from = prefix.blocks * layout.block_size;
  for (int64_t block = 0; block < prefix.blocks && cache.prefixes.exact_tokens(block); ++block) {
    cache.prefixes.for_exact(path[block + 1]->exact,
                             [&](int layer, std::span<const int32_t> slots) {
                               core::ExactCopy& copy = contents.exact[layer];
                               copy.slots.insert(copy.slots.end(), slots.begin(), slots.end());
                               copy.head += std::ssize(slots);
                             });
  }
  contents.start_at(prefix.blocks * layout.block_size, reach);
  cache.hold(contents);
  sequence.state_->contents = std::move(contents);
  cache.prefixes.touch(path);
  ++cache.prefix_hits;
  cache.prefix_hit_tokens += prefix.blocks * layout.block_size;
  return sequence;
}

}  // namespace kvx
