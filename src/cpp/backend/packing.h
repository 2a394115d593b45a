// Turns a job's segments into the form in which the shared rule and the GPUs read them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/attention_rule.h"
#include "backend/jobs.h"
#include "backend/limits.h"
#include "backend/tables.h"

namespace kvx {

// Packs one segment's numbers, as if its entries were the first in each array.
inline PackedSegment pack_segment(const Segment& segment) {
  return {.first = segment.first,
          .end = static_cast<int32_t>(segment.end),
          .count = static_cast<int32_t>(segment.count),
          .batch = static_cast<int32_t>(segment.batch),
          .gap_begin = static_cast<int32_t>(std::min(segment.gap_begin, kMaxTokens)),
          .gap = static_cast<int32_t>(segment.gap),
          .positions = static_cast<int32_t>(segment.positions.size()),
          .exact_head = static_cast<int32_t>(segment.exact_head),
          .exact_from = static_cast<int32_t>(segment.exact_from),
          .has_chosen = segment.chosen != nullptr,
          .first_query_head = segment.first_query_head,
          .query_heads = segment.query_heads};
}

// The value of Tables::block_shift.
inline int32_t block_shift_of(int64_t block_size) {
  const auto size = static_cast<uint32_t>(block_size);
  return std::has_single_bit(size) ? std::countr_zero(size) : -1;
}

// The rule for one of a job's segments, on the host. It reads the segment's chosen blocks and
// positions where they are.
class HostVisibility : private PackedSegment, public Visibility {
 public:
  HostVisibility(const AttendJob& job, const Segment& segment)
      : PackedSegment(pack_segment(segment)),
        Visibility(job.rule, *this,
                   {.blocks = segment.chosen,
                    .positions = segment.positions.data(),
                    .block_size = static_cast<int32_t>(job.keys.block_size),
                    .block_shift = block_shift_of(job.keys.block_size)}) {}
  // A copy would point to the original's numbers.
  HostVisibility(const HostVisibility&) = delete;
};

// The arrays of Tables in one piece of memory, ready to be copied to a GPU: the segments, the
// positions, and then the blocks.
class PackedTables {
 public:
  // A segment without `blocks` gets room for them after the packed bytes, for the GPU to fill.
  void pack(std::span<const Segment> segments, int64_t block_size);

  std::span<const std::byte> bytes() const { return bytes_; }
  // The size of the GPU's copy, which includes that room.
  int64_t device_bytes() const { return device_bytes_; }
  // The tables within a copy of the bytes.
  Tables at(const void* copy) const;

  // The first two arrays, by whose sizes a GPU with buffer handles finds the next.
  std::span<const std::byte> segments() const { return bytes().first(positions_offset_); }
  std::span<const std::byte> positions() const {
    return bytes().first(blocks_offset_).subspan(positions_offset_);
  }

 private:
  std::vector<std::byte> bytes_;
  int64_t block_size_ = 0;
  int64_t positions_offset_ = 0;
  int64_t blocks_offset_ = 0;
  int64_t device_bytes_ = 0;
};

}  // namespace kvx
