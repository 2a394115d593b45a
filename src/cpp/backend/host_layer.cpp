#include "backend/host_layer.h"

#include <algorithm>
#include <cstdlib>

#include "base/arithmetic.h"
#include "base/host_tensor.h"
#include "base/interruption.h"

namespace kvx {
namespace {

// A disk reads through a gap this short sooner than it starts another request.
constexpr int64_t kBridgedBytes = 16 << 10;

// Reads units of rows ahead in runs, which start and end on multiples of `grid` rows.
void read_runs_ahead(HostPlane& plane, std::span<const int32_t> units, int64_t unit_rows,
                     int64_t grid) noexcept {
  if (plane.row_bytes() == 0) return;
  const int64_t bridged_rows = kBridgedBytes / plane.row_bytes();
  int64_t begin = 0;
  int64_t end = 0;
  for (const int32_t unit : units) {
    const int64_t first = unit * unit_rows / grid * grid;
    if (begin == end || first < begin || first > end + bridged_rows) {
      plane.read_ahead(begin, end - begin);
      begin = first;
      end = first;
    }
    end = std::max(end, round_up(unit * unit_rows + unit_rows, grid));
  }
  plane.read_ahead(begin, end - begin);
}

}  // namespace

HostLayer::HostLayer(const LayerLayout& layout, int64_t block_size)
    : layout_(layout), block_size_(block_size) {
  const std::array<int64_t, kAllPlanes> bytes = row_bytes(layout);
  for (int index = 0; index < kAllPlanes; ++index) planes_[index] = HostPlane(bytes[index]);
}

LayerPlanes HostLayer::planes() const {
  PlaneAddresses addresses;
  for (int index = 0; index < kAllPlanes; ++index) addresses[index] = planes_[index].data();
  return describe_planes(layout_, block_size_, kHost, addresses);
}

Buffers HostLayer::buffers(int64_t slots) const {
  PlaneMemory memory{.device = kHost};
  for (int index = 0; index < kPlanes; ++index) {
    memory.planes[index] = {.data = planes_[index].data(), .owner = planes_[index].share()};
  }
  return describe_buffers(layout_, slots, memory);
}

void HostLayer::realloc(int64_t slots, int64_t live_slots) {
  for (int index = 0; index < kAllPlanes; ++index) realloc_plane(index, slots, live_slots);
}

void HostLayer::reserve_addresses(int64_t slots, int64_t live_slots) noexcept {
  for (HostPlane& plane : token_planes()) plane.reserve(slots, live_slots);
}

void HostLayer::discard(int64_t first_slot, int64_t slots) noexcept {
  for (int index = 0; index < kAllPlanes; ++index) discard_plane(index, first_slot, slots);
}

void HostLayer::spill(const std::string& folder, int64_t live_slots) {
  // The first call spills the tokens, and the second their summaries.
  const bool spills_summaries = planes_[kKeys].is_spilled();
  const int first = spills_summaries ? kPlanes : 0;
  const int end = spills_summaries ? kAllPlanes : kPlanes;
  // No plane changes until all the files are written.
  std::array<HostPlane, kAllPlanes> result = planes_;
  for (int index = first; index < end; ++index) {
    result[index] = planes_[index].spilled_copy(folder, rows(index, live_slots));
  }
  planes_ = std::move(result);
}

// Only a few units are sampled. Asking about all would cost more than a step that needs no disk.
bool HostLayer::is_on_disk(std::span<const int32_t> units, int64_t unit_slots) const {
  // Single tokens differ more from one step to the next than blocks do.
  const size_t samples = std::min<size_t>(unit_slots == 1 ? 16 : 2, units.size());
  for (size_t i = 1; i <= samples; ++i) {
    const int64_t slot = units[units.size() * i / (samples + 1)] * unit_slots;
    if (!planes_[i % 2 ? kKeys : kValues].is_resident(slot)) return true;
  }
  return false;
}

// Left to itself, the system reads far around each fault, and serves one fault at a time. That
// suits a dense step, but not a sparse one.
void HostLayer::prefetch_spilled(const AttendJob& job) noexcept {
  if (!is_spilled() || job.segments.empty()) return;
  const bool is_sparse = std::ranges::all_of(job.segments, &Segment::chosen);
  for (HostPlane& plane : token_planes()) plane.expect_random_reads(is_sparse);
  for (const Segment& segment : job.segments) {
    if (!segment.chosen) continue;
    const std::span blocks(segment.blocks, ceil_div(segment.end, block_size_));
    if (is_on_disk(blocks, block_size_)) read_ahead(blocks, block_size_);
  }
}

// Whether reading all of so many tokens in order would beat a request for each run of these slots.
// The other heads share their pages, and are taken to need as many.
bool HostLayer::is_cheaper_in_order(std::span<const int32_t> slots, int64_t tokens) const {
  const int64_t row_bytes = planes_[kKeys].row_bytes();
  int64_t bytes = 0;  // that could be read in the same time
  for (size_t i = 1; i < slots.size(); ++i) {
    bytes += std::min(std::abs(slots[i] - slots[i - 1]) * row_bytes, 2 * kBridgedBytes);
  }
  return bytes * layout_.keys.heads > tokens * row_bytes;
}

void HostLayer::prefetch_spilled_picks(const Segment& picks, const Segment& whole) noexcept {
  const std::span slots(picks.blocks, picks.end);
  if (!is_spilled() || !is_on_disk(slots, 1)) return;
  if (!is_cheaper_in_order(slots, whole.end)) return read_ahead(slots, 1);
  for (HostPlane& plane : token_planes()) plane.expect_random_reads(false);
  const std::span blocks(whole.blocks, whole.end / block_size_);
  for (size_t i = 0; i < blocks.size() && !is_requested(kernel_interruption()); ++i) {
    for (HostPlane& plane : token_planes()) plane.read_now(blocks[i] * block_size_, block_size_);
  }
}

void HostLayer::read_ahead(std::span<const int32_t> units, int64_t unit_slots) noexcept {
  for (int index = 0; index < kPlanes; ++index) {
    // A centred row lies all over its cohort's record.
    const RowLayout& rows = index == kKeys ? layout_.keys : layout_.values;
    const int64_t grid = is_centred_plane(layout_, index) ? rows.cohorts.tokens : 1;
    read_runs_ahead(planes_[index], units, unit_slots, grid);
  }
}

void HostLayer::clear() noexcept {
  for (HostPlane& plane : planes_) plane.clear();
}

void HostLayer::move_summaries(std::span<const SlotMove> moves) noexcept {
  if (layout_.summaries.count == 0) return;
  move_in_plane(kImportance, moves);
  move_in_plane(kAnchors, moves);
}

void HostLayer::realloc_plane(int index, int64_t slots, int64_t live_slots) {
  planes_[index].resize(rows(index, slots), rows(index, live_slots));
}

void HostLayer::populate_plane(int index, int64_t first_slot, int64_t slots) noexcept {
  planes_[index].populate(rows(index, first_slot), rows(index, slots));
}

void HostLayer::discard_plane(int index, int64_t first_slot, int64_t slots) noexcept {
  planes_[index].discard(rows(index, first_slot), rows(index, slots));
}

void HostLayer::move_in_plane(int index, std::span<const SlotMove> moves) noexcept {
  if (is_centred_plane(layout_, index)) return;
  HostPlane& plane = planes_[index];
  if (index != kAnchors) {
    for (const SlotMove& move : moves) plane.move(move.to, move.from, move.count);
    return;
  }
  // Anchors follow only whole blocks.
  for (const SlotMove& move : moves) {
    if (move.to % block_size_ != 0 || move.from % block_size_ != 0) continue;
    plane.move(move.to / block_size_, move.from / block_size_, move.count / block_size_);
  }
}

}  // namespace kvx
