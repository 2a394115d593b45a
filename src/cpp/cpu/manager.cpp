#include "cpu/manager.h"

#include "core/host_tensor.h"
#include "core/message.h"
#include "cpu/threads.h"
#include "cpu/transfer.h"

namespace kvx::cpu {
namespace {

Pool describe(PoolLayout& layout, int64_t block_size, const Plane& codes, const Plane& scales) {
  Pool pool{.format = layout.format,
            .rotated = layout.rotated,
            .heads = layout.heads,
            .dim = layout.dim,
            .block_size = block_size,
            .codes = codes.data(),
            .block_stride = block_size * layout.code_bytes(),
            .slot_stride = layout.code_bytes(),
            .head_stride = info(layout.format).row_bytes(layout.dim)};
  if (layout.has_scale_plane()) {
    pool.scales = reinterpret_cast<float*>(scales.data());
    pool.scale_block_stride = block_size * layout.heads;
    pool.scale_slot_stride = layout.heads;
  } else if (!layout.static_scales.empty()) {
    pool.scales = layout.static_scales.data();
  }
  return pool;
}

Planes share(const PoolLayout& layout, int64_t slots, const Plane& codes, const Plane& scales) {
  const FormatInfo& format = info(layout.format);
  const int64_t width = format.row_bytes(layout.dim) / format.code_type.bytes();
  Planes planes{layout.format, layout.rotated,
                Tensor(codes.data(), format.code_type, {slots, layout.heads, width}), std::nullopt,
                layout.static_scales};
  planes.codes.owner = codes.share();
  if (layout.has_scale_plane()) {
    planes.scales = Tensor(scales.data(), kFloat32, {slots, layout.heads});
    planes.scales->owner = scales.share();
  }
  return planes;
}

}  // namespace

bool CpuKVCacheManager::supports(const LayerLayout& layer, std::string& reason) const {
  for (const Format format : {layer.keys.format, layer.values.format}) {
    if (kernels_.has_codec(format)) continue;
    reason = text("the CPU has no codec for ", info(format).name, ". Choose another format.");
    return false;
  }
  return true;
}

void CpuKVCacheManager::resize(const Layout& layout) {
  layers_.clear();
  block_size_ = layout.block_size;
  for (const LayerLayout& layer : layout.layers) {
    layers_.push_back({layer,
                       {Plane(layer.keys.code_bytes()), Plane(layer.values.code_bytes()),
                        Plane(layer.keys.scale_bytes()), Plane(layer.values.scale_bytes())}});
  }
}

void CpuKVCacheManager::realloc(int layer, int64_t slots, int64_t live_slots) {
  for (Plane& plane : layers_[layer].planes) plane.resize(slots, live_slots);
}

void CpuKVCacheManager::populate(int layer, int64_t first_slot, int64_t slots) noexcept {
  for (Plane& plane : layers_[layer].planes) plane.populate(first_slot, slots);
}

void CpuKVCacheManager::discard(int layer, int64_t first_slot, int64_t slots) noexcept {
  for (Plane& plane : layers_[layer].planes) plane.discard(first_slot, slots);
}

void CpuKVCacheManager::clear() noexcept {
  for (Layer& layer : layers_) {
    for (Plane& plane : layer.planes) plane.clear();
  }
  attention_ = {};
}

LayerPools CpuKVCacheManager::pools(int layer) {
  auto& [layout, planes] = layers_[layer];
  return {describe(layout.keys, block_size_, planes[kKeys], planes[kKeyScales]),
          describe(layout.values, block_size_, planes[kValues], planes[kValueScales])};
}

Buffers CpuKVCacheManager::buffers(int layer, int64_t slots) {
  const auto& [layout, planes] = layers_[layer];
  return {share(layout.keys, slots, planes[kKeys], planes[kKeyScales]),
          share(layout.values, slots, planes[kValues], planes[kValueScales])};
}

Tensor CpuKVCacheManager::allocate(const Tensor& like) { return allocate_host(like); }

void CpuKVCacheManager::store(const TransferJob& job) { run_store(kernels_, job); }

void CpuKVCacheManager::gather(const TransferJob& job) { run_gather(kernels_, job); }

void CpuKVCacheManager::move(std::span<const int> layers,
                             std::span<const SlotMove> moves) noexcept {
  int64_t slots = 0;
  for (const SlotMove& move : moves) slots += move.count;
  const int64_t bytes = slots * layers_[layers[0]].layout.slot_bytes() * std::ssize(layers);
  parallel_for(std::ssize(layers) * kPlanes, threads_for(bytes / kBytesPerThread),
               [&](int64_t task, int) {
                 Plane& plane = layers_[layers[task / kPlanes]].planes[task % kPlanes];
                 for (const SlotMove& move : moves) plane.move(move.to, move.from, move.count);
               });
}

}  // namespace kvx::cpu
