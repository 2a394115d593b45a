#include "cpu/manager.h"

#include "base/message.h"
#include "base/threads.h"
#include "cpu/transfer.h"

namespace kvx::cpu {

void CpuKVCacheManager::resize(const Layout& layout) {
  layers_.clear();
  for (const LayerLayout& layer : layout.layers) layers_.emplace_back(layer, layout.block_size);
}

void CpuKVCacheManager::realloc(int layer, int64_t slots, int64_t live_slots) {
  for (HostPlane& plane : layers_[layer].planes) plane.resize(slots, live_slots);
  layers_[layer].resize_summaries(slots, live_slots);
}

void CpuKVCacheManager::populate(std::span<const int> layers, int64_t first_slot,
                                 int64_t slots) noexcept {
  constexpr int64_t kPopulatedPerThread = 4 << 20;
  const int64_t bytes = slots * layers_[layers[0]].layout.slot_bytes() * std::ssize(layers);
  parallel_for(std::ssize(layers) * kPlanes, threads_for(bytes / kPopulatedPerThread),
               [&](int64_t task, int) {
                 layers_[layers[task / kPlanes]].planes[task % kPlanes].populate(first_slot, slots);
               });
}

void CpuKVCacheManager::discard(int layer, int64_t first_slot, int64_t slots) noexcept {
  for (HostPlane& plane : layers_[layer].planes) plane.discard(first_slot, slots);
  layers_[layer].discard_summaries(first_slot, slots);
}

void CpuKVCacheManager::clear() noexcept {
  for (HostLayer& layer : layers_) {
    for (HostPlane& plane : layer.planes) plane.clear();
    layer.clear_summaries();
  }
  release_workspace();
}

void CpuKVCacheManager::store(const TransferJob& job) { run_store(kernels_, job); }

void CpuKVCacheManager::gather(const TransferJob& job) { run_gather(kernels_, job); }

void CpuKVCacheManager::move(std::span<const int> layers,
                             std::span<const SlotMove> moves) noexcept {
  for (const int layer : layers) layers_[layer].move_summaries(moves);
  int64_t slots = 0;
  for (const SlotMove& move : moves) slots += move.count;
  const int64_t bytes = slots * layers_[layers[0]].layout.slot_bytes() * std::ssize(layers);
  parallel_for(std::ssize(layers) * kPlanes, threads_for(bytes / kBytesPerThread),
               [&](int64_t task, int) {
                 HostPlane& plane = layers_[layers[task / kPlanes]].planes[task % kPlanes];
                 for (const SlotMove& move : moves) plane.move(move.to, move.from, move.count);
               });
}

}  // namespace kvx::cpu
