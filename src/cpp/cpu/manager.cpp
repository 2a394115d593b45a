#include "cpu/manager.h"

#include "base/threads.h"
#include "cpu/transfer.h"

namespace kvx::cpu {

void CpuKVCacheManager::resize(const Layout& layout) {
  layers_.clear();
  for (const LayerLayout& layer : layout.layers) layers_.emplace_back(layer, layout.block_size);
}

// Estimates the size of so many slots in all the layers, by the first of them.
int64_t CpuKVCacheManager::bytes_of(std::span<const int> layers, int64_t slots) const {
  return slots * layers_[layers[0]].layout().slot_bytes() * std::ssize(layers);
}

// Calls body(layer, plane) on the threads, for each plane of codes or scales in the layers.
template <class Body>
void CpuKVCacheManager::for_each_token_plane(std::span<const int> layers, int threads,
                                             const Body& body) noexcept {
  parallel_for(std::ssize(layers) * kPlanes, threads, [&](int64_t task, int) {
    body(layers_[layers[task / kPlanes]], static_cast<int>(task % kPlanes));
  });
}

void CpuKVCacheManager::populate(std::span<const int> layers, int64_t first_slot,
                                 int64_t slots) noexcept {
  constexpr int64_t kPopulatedBytesPerThread = 4 << 20;
  const int threads = threads_for(bytes_of(layers, slots) / kPopulatedBytesPerThread);
  Interruption* const interruption = kernel_interruption();
  for_each_token_plane(layers, threads, [&](HostLayer& layer, int plane) {
    if (!is_requested(interruption)) layer.populate_plane(plane, first_slot, slots);
  });
  // A step reads a little of each page of sketches, so it gains from huge ones.
  for (const int index : layers) {
    HostLayer& layer = layers_[index];
    if (layer.layout().summaries.are_sketches()) layer.populate_plane(kAnchors, first_slot, slots);
  }
}

void CpuKVCacheManager::clear() noexcept {
  for (HostLayer& layer : layers_) layer.clear();
  release_workspace();
}

void CpuKVCacheManager::store(const TransferJob& job) { run_store(kernels_, job); }

void CpuKVCacheManager::gather(const TransferJob& job) { run_gather(kernels_, job); }

void CpuKVCacheManager::move(std::span<const int> layers,
                             std::span<const SlotMove> moves) noexcept {
  for (const int layer : layers) layers_[layer].move_summaries(moves);
  int64_t slots = 0;
  for (const SlotMove& move : moves) slots += move.count;
  const int threads = threads_for(bytes_of(layers, slots) / kBytesPerThread);
  for_each_token_plane(layers, threads,
                       [&](HostLayer& layer, int plane) { layer.move_in_plane(plane, moves); });
}

void CpuKVCacheManager::move_centred(int layer, std::span<const SlotMove> moves,
                                     Frame frame) noexcept {
  const LayerPlanes planes = layers_[layer].planes();
  for (const StoredRows& rows : {planes.keys, planes.values}) {
    if (rows.is_centred()) run_centred_moves(kernels_, {rows, moves, frame});
  }
}

}  // namespace kvx::cpu
