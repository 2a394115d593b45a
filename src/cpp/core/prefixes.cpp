#include "core/prefixes.h"

#include <algorithm>

#include "core/message.h"

namespace kvx::core {

void check_publishable(const SequenceState& sequence, TokenIds tokens) {
  sequence.check_between_steps("publish");
  const Contents& contents = sequence.contents;
  if (contents.edited_from) {
    fail("publish: keep or write has changed the sequence from token ", *contents.edited_from,
         " on, so it is not what the model computes. Publish before such edits.");
  }
  if (std::ssize(tokens) > contents.claimed) {
    fail("publish: tokens has ", tokens.size(), " ids but the sequence holds ", contents.claimed,
         " tokens. Pass the ids of its first tokens: tokens[:len(seq)].");
  }
}

Prefix longest_prefix(const Layout& layout, int64_t tokens, int64_t known_blocks,
                      const std::function<bool(int, int64_t)>& known) {
  const int64_t size = layout.block_size, sinks = layout.sink_blocks;
  const int groups = static_cast<int>(layout.groups.size());
  Prefix best{0, std::vector<int64_t>(groups)};
  std::vector<int64_t> run_starts(groups);  // of the known blocks that end at `blocks`
  for (int64_t blocks = 1; blocks <= std::min(known_blocks, (tokens - 1) / size); ++blocks) {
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
  const core::PrefixIndex::Path path = cache.prefixes.insert(tokens, salt);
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
      [&](int group, int64_t block) { return block_at(group, block) != core::kNoBlock; });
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
  contents.start_at(prefix.blocks * layout.block_size, reach);
  cache.hold(contents);
  sequence.state_->contents = std::move(contents);
  cache.prefixes.touch(path);
  ++cache.prefix_hits;
  cache.prefix_hit_tokens += prefix.blocks * layout.block_size;
  return sequence;
}

}  // namespace kvx
