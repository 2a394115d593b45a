#include "backend/packing.h"

namespace kvx {

void PackedTables::pack(std::span<const Segment> segments, int64_t block_size) {
  int64_t all_positions = 0;
  int64_t given_entries = 0;
  // The segments of one sequence, and those of its forks, have one frame between them.
  const auto repeats_frame = [&](const Segment& segment) {
    return &segment != segments.data() && (&segment - 1)->frame.data() == segment.frame.data();
  };
  for (const Segment& segment : segments) {
    all_positions += std::ssize(segment.positions);
    if (segment.blocks) given_entries += ceil_div(segment.end, block_size);
    if (segment.chosen) given_entries += ceil_div(segment.end, block_size);
    if (!repeats_frame(segment)) given_entries += ceil_div(segment.frame.size(), sizeof(int32_t));
  }
  block_size_ = block_size;
  positions_offset_ = segments.size() * sizeof(PackedSegment);
  blocks_offset_ = positions_offset_ + all_positions * sizeof(int64_t);
  bytes_.resize(blocks_offset_ + given_entries * sizeof(int32_t));
  auto* next_segment = reinterpret_cast<PackedSegment*>(bytes_.data());
  auto* const positions = reinterpret_cast<int64_t*>(bytes_.data() + positions_offset_);
  auto* const blocks = reinterpret_cast<int32_t*>(bytes_.data() + blocks_offset_);

  int64_t next_entry = 0;
  int64_t next_room = given_entries;
  // Copies a table, or makes room for one that is null. Returns where it starts.
  const auto add_table = [&](const int32_t* table, int64_t entries) {
    int64_t& next = table ? next_entry : next_room;
    const int64_t start = next;
    if (table) std::copy_n(table, entries, blocks + start);
    next += entries;
    return start;
  };
  int64_t next_position = 0;
  int64_t frame_word = 0;
  int64_t tokens = 0;
  for (const Segment& segment : segments) {
    const int64_t entries = ceil_div(segment.end, block_size);
    PackedSegment packed = pack_segment(segment);
    packed.first_block = add_table(segment.blocks, entries);
    if (segment.chosen) packed.first_chosen = add_table(segment.chosen, entries);
    if (!repeats_frame(segment)) {
      frame_word = next_entry;
      std::ranges::copy(segment.frame, reinterpret_cast<uint8_t*>(blocks + frame_word));
      next_entry += ceil_div(segment.frame.size(), sizeof(int32_t));
    }
    packed.first_frame_word = frame_word;
    packed.first_position = next_position;
    packed.tokens_before = tokens;
    *next_segment++ = packed;
    std::ranges::copy(segment.positions, positions + next_position);
    next_position += packed.positions;
    tokens += segment.count;
  }
  device_bytes_ = blocks_offset_ + next_room * sizeof(int32_t);
}

Tables PackedTables::at(const void* copy) const {
  const auto* const start = static_cast<const std::byte*>(copy);
  return {.segments = reinterpret_cast<const PackedSegment*>(start),
          .blocks = reinterpret_cast<const int32_t*>(start + blocks_offset_),
          .positions = reinterpret_cast<const int64_t*>(start + positions_offset_),
          .count = static_cast<int32_t>(positions_offset_ / sizeof(PackedSegment)),
          .block_size = static_cast<int32_t>(block_size_),
          .block_shift = block_shift_of(block_size_)};
}

}  // namespace kvx
