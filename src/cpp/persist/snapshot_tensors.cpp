#include "persist/snapshot_tensors.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/message.h"
#include "formats/kv4.h"

namespace kvx::persist {
namespace {

void add_run(std::vector<SlotRun>& runs, int64_t slot, int64_t count) {
  if (runs.empty() || runs.back().first + runs.back().count != slot) runs.push_back({slot, 0});
  runs.back().count += count;
}

// Clears what a record has beyond its first members, which may be left from another sequence.
void clear_unused(uint8_t* record, Cohorts cohorts, int members) {
  bool uses_centre = false;
  for (int member = 0; member < members; ++member) {
    uses_centre |= record[cohorts.scale_at(member) + 1] << 8 < Kv4::kLooseBit;
  }
  if (!uses_centre) std::fill(record + cohorts.centre_at(), record + cohorts.record_bytes(), 0);
  std::fill(record + cohorts.scale_at(members), record + cohorts.scale_at(cohorts.tokens), 0);
  std::fill(record + cohorts.multiple_at(members), record + cohorts.centre_at(), 0);
  for (int member = members; member < cohorts.tokens; ++member) {
    for (int channel = 0; channel < cohorts.slabs() * kGroupValues; ++channel) {
      record[cohorts.code_at(member, channel)] = 0;
    }
  }
}

}  // namespace

void SnapshotTensors::add(const std::string& prefix, StoredPlane plane, int64_t slots,
                          std::span<const SlotRun> runs) {
  std::vector<int64_t> shape = std::move(plane.slot_shape);
  shape.insert(shape.begin(), slots);
  added_.entries.push_back({.name = prefix + plane.name,
                            .dtype = plane.dtype,
                            .shape = std::move(shape),
                            .end = slots * plane.slot_bytes});
  added_.places.push_back({plane.data, plane.slot_bytes, runs, plane.memory});
}

void SnapshotTensors::add_integers(const char* name, std::vector<int64_t> shape, const void* data) {
  const int64_t rows = shape[0];
  const int64_t columns = shape.size() > 1 ? shape[1] : 1;
  shape.erase(shape.begin());
  StoredPlane plane{.name = name,
                    .dtype = kInt64,
                    .slot_shape = std::move(shape),
                    .slot_bytes = columns * kInt64.bytes(),
                    .data = static_cast<std::byte*>(const_cast<void*>(data))};
  add("", std::move(plane), rows, runs_.emplace_back(1, SlotRun{0, rows}));
}

void SnapshotTensors::add_bytes(const char* name, int64_t size, const void* data) {
  if (size == 0) return;
  StoredPlane plane{.name = name,
                    .dtype = kUInt8,
                    .slot_shape = {},
                    .slot_bytes = 1,
                    .data = static_cast<std::byte*>(const_cast<void*>(data))};
  add("", std::move(plane), size, runs_.emplace_back(1, SlotRun{0, size}));
}

SnapshotTensors::CohortSlots SnapshotTensors::list_cohorts(const Layout& layout, int layer_group,
                                                           const SnapshotShape& shape,
                                                           const core::Contents* contents) {
  const int64_t size = layout.cohort_tokens;
  const int64_t full_end = shape.length - shape.length % size;
  const core::TokenRange unneeded =
      core::unneeded_tokens(layout, layer_group, shape.rollback_floor);
  core::TokenRange left_out{round_up(unneeded.begin, size), unneeded.end - unneeded.end % size};
  if (left_out.empty()) left_out = {};
  std::vector<SlotRun>& full = runs_.emplace_back();
  std::vector<SlotRun>& open = runs_.emplace_back();
  const auto list = [&](core::TokenRange tokens, std::vector<SlotRun>& runs) {
    if (!contents) return;
    contents->tokens.for_slot_runs(
        layer_group, tokens, [&](int64_t slot, int64_t count) { add_run(runs, slot, count); });
  };
  list({0, left_out.begin}, full);
  list({left_out.end, full_end}, full);
  list({full_end, round_up(shape.length, size)}, open);
  return {full_end - left_out.size(), full, static_cast<int>(shape.length - full_end), open};
}

void SnapshotTensors::add_cohorts(const std::string& prefix, StoredPlane plane,
                                  const CohortSlots& slots, Direction direction) {
  const Cohorts cohorts = plane.cohorts;
  add(prefix, plane, slots.in_full_cohorts, slots.full);
  std::span<const SlotRun> runs = slots.open;
  if (direction == Direction::kGather && !runs.empty()) {
    std::vector<uint8_t>& records = open_cohorts_.emplace_back(cohorts.tokens * plane.slot_bytes);
    get_device(plane.memory)
        .read_bytes(records.data(), plane.data + runs[0].first * plane.slot_bytes,
                    std::ssize(records));
    for (int head = 0; head < cohorts.heads; ++head) {
      clear_unused(records.data() + cohorts.record_at(0, head), cohorts, slots.open_members);
    }
    plane.data = reinterpret_cast<std::byte*>(records.data());
    plane.memory = kHost;
    runs = runs_.emplace_back(1, SlotRun{0, cohorts.tokens});
  }
  add(prefix + "open_", std::move(plane), slots.open_members > 0 ? cohorts.tokens : 0, runs);
}

void SnapshotTensors::add_layers(core::CacheState& cache, const SnapshotShape& shape,
                                 const core::Contents* contents, Direction direction) {
  const Layout& layout = cache.layout();
  KVCacheManager& manager = cache.storage().manager();
  if (contents) manager.synchronize();
  for (int layer_group = 0; layer_group < std::ssize(layout.layer_groups); ++layer_group) {
    const core::TokenRange left_out =
        core::unneeded_tokens(layout, layer_group, shape.rollback_floor);
    std::vector<SlotRun>& runs = runs_.emplace_back();
    if (contents) {
      const auto add_slots = [&](int64_t slot, int64_t count) { add_run(runs, slot, count); };
      contents->tokens.for_slot_runs(layer_group, {0, left_out.begin}, add_slots);
      contents->tokens.for_slot_runs(layer_group, {left_out.end, shape.length}, add_slots);
    }
    const CohortSlots cohort_slots =
        layout.cohort_tokens ? list_cohorts(layout, layer_group, shape, contents) : CohortSlots{};
    for (const int index : layout.layer_groups[layer_group].layers) {
      const LayerLayout& layer = layout.layers[index];
      const LayerPlanes planes = contents ? manager.planes(index) : LayerPlanes{};
      std::vector<StoredPlane> stored = token_planes(layer, planes);
      // The snapshot decides whether there is importance, not the cache, so that a sparse cache and
      // a dense one can load each other's snapshots.
      if (shape.has_importance && !layout.layer_groups[layer_group].window) {
        stored.push_back(importance_plane(layer, planes));
      }
      for (StoredPlane& plane : stored) {
        const std::string prefix = text("layers.", index, ".");
        if (plane.cohorts.tokens > 0) {
          add_cohorts(prefix, std::move(plane), cohort_slots, direction);
        } else {
          add(prefix, std::move(plane), shape.length - left_out.size(), runs);
        }
      }
      if (!layer.has_exact_copy) continue;
      add_exact_copies(cache.exact(), index, shape.exact[index],
                       contents ? &contents->exact[index] : nullptr);
    }
  }
}

void SnapshotTensors::add_exact_copies(core::ExactStore& exact, int layer, ExactTokens counts,
                                       const core::ExactCopy* copy) {
  if (copy) exact.manager(layer).synchronize();
  const LayerPlanes planes = copy ? exact.planes(layer) : LayerPlanes{};
  const auto add_end = [&](const char* end, int64_t count, std::span<const int32_t> slots) {
    std::vector<SlotRun>& runs = runs_.emplace_back();
    for (const int32_t slot : slots) add_run(runs, slot, 1);
    for (StoredPlane& plane : token_planes(exact.layout(layer), planes)) {
      add(text("layers.", layer, ".", end, "_"), std::move(plane), count, runs);
    }
  };
  const std::span<const int32_t> none;
  add_end("first", counts.first, copy ? copy->slots().first(counts.first) : none);
  add_end("last", counts.last, copy ? copy->slots().last(counts.last) : none);
}

FileOrder SnapshotTensors::in_file_order() const {
  FileOrder order;
  int64_t offset = 0;
  for (const int bits : {64, 32, 16, 8}) {
    for (size_t i = 0; i < added_.entries.size(); ++i) {
      if (added_.entries[i].dtype.bits != bits) continue;
      Entry& entry = order.entries.emplace_back(added_.entries[i]);
      entry.begin += offset;
      entry.end += offset;
      offset = entry.end;
      order.places.push_back(added_.places[i]);
    }
  }
  return order;
}

}  // namespace kvx::persist
