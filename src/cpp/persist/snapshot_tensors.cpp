#include "persist/snapshot_tensors.h"

#include "base/message.h"

namespace kvx::persist {
namespace {

void add_run(std::vector<SlotRun>& runs, int64_t slot, int64_t count) {
  if (runs.empty() || runs.back().first + runs.back().count != slot) runs.push_back({slot, 0});
  runs.back().count += count;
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

void SnapshotTensors::add_layers(core::CacheState& cache, const SnapshotShape& shape,
                                 const core::Contents* contents) {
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
    for (const int index : layout.layer_groups[layer_group].layers) {
      const LayerLayout& layer = layout.layers[index];
      const LayerPlanes planes = contents ? manager.planes(index) : LayerPlanes{};
      std::vector<StoredPlane> stored = token_planes(layer, planes);
      // This goes by the snapshot, so that a sparse cache and a dense one load each other's.
      if (shape.has_importance && !layout.layer_groups[layer_group].window) {
        stored.push_back(importance_plane(layer, planes));
      }
      for (StoredPlane& plane : stored) {
        add(text("layers.", index, "."), std::move(plane), shape.length - left_out.size(), runs);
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
