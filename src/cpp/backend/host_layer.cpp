#include "backend/host_layer.h"

#include <algorithm>

#include "backend/limits.h"

namespace kvx {

HostLayer::HostLayer(const LayerLayout& layer, int64_t slots_per_block)
    : layout(layer),
      block_size(slots_per_block),
      planes{HostPlane(layer.keys.code_bytes()), HostPlane(layer.values.code_bytes()),
             HostPlane(layer.keys.scale_bytes()), HostPlane(layer.values.scale_bytes())},
      importance(layer.importance_bytes()),
      anchors(layer.summaries.block_bytes) {}

void HostLayer::resize_summaries(int64_t slots, int64_t live_slots) {
  importance.resize(slots, live_slots);
  anchors.resize(slots / block_size, live_slots / block_size);
}

void HostLayer::discard_summaries(int64_t first_slot, int64_t slots) noexcept {
  importance.discard(first_slot, slots);
  anchors.discard(first_slot / block_size, slots / block_size);
}

void HostLayer::move_summaries(std::span<const SlotMove> moves) noexcept {
  if (layout.summaries.count == 0) return;
  for (const SlotMove& move : moves) {
    importance.move(move.to, move.from, move.count);
    if (move.to % block_size != 0 || move.from % block_size != 0) continue;
    anchors.move(move.to / block_size, move.from / block_size, move.count / block_size);
  }
}

void HostLayer::clear_summaries() noexcept {
  importance.clear();
  anchors.clear();
}

// Left to itself, the system reads far around each fault, and one fault at a time.
void HostLayer::prefetch_spilled(const AttendJob& job) noexcept {
  if (!planes[kKeys].is_spilled()) return;
  const bool sparse = std::ranges::all_of(job.segments, &Segment::chosen);
  for (HostPlane& plane : planes) plane.expect_random_reads(sparse);
  for (const Segment& segment : job.segments) {
    const std::span blocks(segment.blocks, segment.chosen ? ceil_div(segment.end, block_size) : 0);
    // Asking for every block would cost more than the step, while they are all in memory.
    const auto is_cold = [&](size_t i) {
      return !planes[kKeys].is_resident(blocks[i] * block_size);
    };
    if (blocks.empty() || !(is_cold(blocks.size() / 4) || is_cold(blocks.size() / 2))) continue;
    for (const int32_t block : blocks) {
      for (HostPlane& plane : planes) plane.read_ahead(block * block_size, block_size);
    }
  }
}

void HostLayer::spill(const std::string& folder, int64_t live_slots) {
  if (planes[kKeys].is_spilled()) {
    HostPlane moved = importance.spilled(folder, live_slots);
    anchors = anchors.spilled(folder, live_slots / block_size);
    importance = std::move(moved);
    return;
  }
  std::array<HostPlane, kPlanes> moved = planes;
  for (HostPlane& plane : moved) plane = plane.spilled(folder, live_slots);
  planes = std::move(moved);
}

PlaneAddresses HostLayer::addresses() const {
  return {planes[kKeys].data(),        planes[kValues].data(), planes[kKeyScales].data(),
          planes[kValueScales].data(), importance.data(),      anchors.data()};
}

Buffers HostLayer::buffers(int64_t slots) const {
  PlaneMemory memory{{kDLCPU, 0}};
  for (int i = 0; i < kPlanes; ++i) memory.planes[i] = {planes[i].data(), planes[i].share()};
  return describe_buffers(layout, slots, memory);
}

}  // namespace kvx
