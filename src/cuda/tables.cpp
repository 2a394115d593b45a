#include "cuda/tables.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/limits.h"

namespace kvx::cuda {

void PackedTables::pack(std::span<const Segment> segments, int64_t block_size) {
  const auto entries = [&](const Segment& segment) { return ceil_div(segment.end, block_size); };
  count_ = std::ssize(segments);
  block_size_ = block_size;
  positions_ = 0;
  int64_t given = 0;
  for (const Segment& segment : segments) {
    positions_ += std::ssize(segment.positions);
    given += entries(segment) * (!!segment.blocks + !!segment.chosen);
  }
  const int64_t before_blocks = count_ * sizeof(SegmentArgument) + positions_ * sizeof(int64_t);
  bytes_.resize(before_blocks + given * sizeof(int32_t));
  auto* packed = reinterpret_cast<SegmentArgument*>(bytes_.data());
  auto* const positions = reinterpret_cast<int64_t*>(packed + count_);
  auto* const blocks = reinterpret_cast<int32_t*>(positions + positions_);

  int64_t next_block = 0, next_room = given, next_position = 0, tokens = 0;
  const auto add = [&](const int32_t* table, int64_t count) {
    if (table) std::copy_n(table, count, blocks + next_block);
    int64_t& next = table ? next_block : next_room;
    return (next += count) - count;
  };
  const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
  for (const Segment& segment : segments) {
    *packed++ = {.first_block = add(segment.blocks, entries(segment)),
                 .first_chosen = segment.chosen ? add(segment.chosen, entries(segment)) : 0,
                 .first_position = next_position,
                 .first = segment.first,
                 .tokens_before = tokens,
                 .end = narrow(segment.end),
                 .count = narrow(segment.count),
                 .batch = narrow(segment.batch),
                 .gap_begin = narrow(std::min(segment.gap_begin, kMaxTokens)),
                 .gap = narrow(segment.gap),
                 .positions = narrow(std::ssize(segment.positions)),
                 .exact_head = narrow(segment.exact_head),
                 .exact_from = narrow(segment.exact_from),
                 .has_chosen = segment.chosen != nullptr,
                 .first_query_head = segment.first_query_head,
                 .query_heads = segment.query_heads,
                 .is_broken = false};
    next_position = std::ranges::copy(segment.positions, positions + next_position).out - positions;
    tokens += segment.count;
  }
  device_bytes_ = before_blocks + next_room * sizeof(int32_t);
}

Tables PackedTables::at(const void* copy) const {
  const auto* const segments = static_cast<const SegmentArgument*>(copy);
  const auto* const positions = reinterpret_cast<const int64_t*>(segments + count_);
  const auto size = static_cast<uint32_t>(block_size_);
  return {segments,
          reinterpret_cast<const int32_t*>(positions + positions_),
          positions,
          static_cast<int32_t>(count_),
          static_cast<int32_t>(size),
          std::has_single_bit(size) ? std::countr_zero(size) : -1};
}

const void* Uploads::send(Work& work, std::span<const std::byte> bytes) {
  auto entry = std::ranges::find_if(entries_, [&](const Entry& known) {
    return known.stream == work.stream_id() && known.bytes.size() == bytes.size() &&
           (bytes.empty() || std::memcmp(known.bytes.data(), bytes.data(), bytes.size()) == 0);
  });
  if (entry == entries_.end()) {
    (--entry)->stream = kAnyStream;
    entry->bytes.assign(bytes.begin(), bytes.end());
    entry->copy = work.allocate(std::ssize(bytes));
    work.write(entry->copy.get(), bytes.data(), std::ssize(bytes));
    entry->stream = work.stream_id();
  }
  std::rotate(entries_.begin(), entry, entry + 1);
  return entries_[0].copy.get();
}

Tables Uploads::send(Work& work, std::span<const Segment> segments, int64_t block_size) {
  packed_.pack(segments, block_size);
  return packed_.at(send(work, packed_.bytes()));
}

}  // namespace kvx::cuda
