#include "persist/snapshot_tensors.h"

#include "base/message.h"

namespace kvx::persist {
namespace {

void add_run(std::vector<SlotRun>& runs, int64_t slot, int64_t count) {
  if (runs.empty() || runs.back().first + runs.back().count != slot) runs.push_back({slot, 0});
  runs.back().count += count;
}

}  // namespace

Kept::Kept(const Layout& layout, int group, int64_t length_, int64_t reach) : length(length_) {
  const int64_t window = layout.groups[group].window;
  if (!window || reach - window <= layout.sink_tokens) return;
  sinks = layout.sink_tokens;
  first = reach - window;
}

void Tensors::add(const std::string& prefix, PlaneSlots plane, int64_t tokens,
                  std::span<const SlotRun> runs) {
  plane.shape.insert(plane.shape.begin(), tokens);
  all_.emplace_back(
      Entry{prefix + plane.name, plane.dtype, std::move(plane.shape), 0, tokens * plane.slot_bytes},
      Place{plane.data, plane.slot_bytes, runs, plane.memory});
}

void Tensors::add_integers(const char* name, std::vector<int64_t> shape, const void* data) {
  const int64_t rows = shape[0], row_bytes = sizeof(int64_t) * (shape.size() > 1 ? shape[1] : 1);
  shape.erase(shape.begin());
  add("",
      {name, kInt64, std::move(shape), row_bytes, static_cast<std::byte*>(const_cast<void*>(data))},
      rows, runs_.emplace_back(1, SlotRun{0, rows}));
}

void Tensors::add_planes(core::CacheState& cache, const Extent& extent,
                         const core::Contents* contents) {
  const Layout& layout = cache.layout;
  if (contents) cache.storage.manager().synchronize();
  for (int group = 0; group < cache.groups(); ++group) {
    const Kept kept(layout, group, extent.length, extent.reach);
    std::vector<SlotRun>& runs = runs_.emplace_back();
    const auto add_slots = [&runs](int64_t slot, int64_t count) { add_run(runs, slot, count); };
    if (contents) {
      contents->for_slots(group, 0, kept.sinks, add_slots);
      contents->for_slots(group, kept.first, kept.length, add_slots);
    }
    for (const int layer : layout.groups[group].layers) {
      const LayerPlanes pools = contents ? cache.storage.manager().planes(layer) : LayerPlanes{};
      std::vector<PlaneSlots> planes = planes_of(layout.layers[layer], pools);
      // A sparse cache and a dense one load each other's snapshots.
      if (layout.layers[layer].importance_bytes()) planes.pop_back();
      if (extent.has_importance && !layout.groups[group].window) {
        planes.push_back(importance_of(layout.layers[layer], pools));
      }
      for (PlaneSlots& plane : planes)
        add(text("layers.", layer, "."), std::move(plane), kept.count(), runs);
      if (!layout.layers[layer].has_exact_copy) continue;
      add_exact(cache, layer, extent.exact[layer], contents ? &contents->exact[layer] : nullptr);
    }
  }
}

void Tensors::add_exact(core::CacheState& cache, int layer, ExactTokens counts,
                        const core::ExactCopy* copy) {
  KVCacheManager& manager = cache.exact.storage(layer).manager();
  if (copy) manager.synchronize();
  const LayerPlanes pools = copy ? manager.planes(0) : LayerPlanes{};
  for (const bool is_first : {true, false}) {
    const int64_t count = is_first ? counts.first : counts.last;
    std::vector<SlotRun>& runs = runs_.emplace_back();
    for (int64_t i = 0; copy && i < count; ++i) {
      add_run(runs, copy->slots[is_first ? i : std::ssize(copy->slots) - count + i], 1);
    }
    for (PlaneSlots& plane : planes_of(cache.exact.layout(layer), pools)) {
      add(text("layers.", layer, is_first ? ".first_" : ".last_"), std::move(plane), count, runs);
    }
  }
}

std::pair<std::vector<Entry>, std::vector<Place>> Tensors::lay_out() const {
  std::pair<std::vector<Entry>, std::vector<Place>> result;
  int64_t offset = 0;
  for (const int bits : {64, 32, 16, 8}) {
    for (const auto& [entry, place] : all_) {
      if (entry.dtype.bits != bits) continue;
      Entry& placed = result.first.emplace_back(entry);
      placed.begin = offset;
      offset = placed.end += offset;
      result.second.push_back(place);
    }
  }
  return result;
}

}  // namespace kvx::persist
