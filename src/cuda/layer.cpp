#include "cuda/layer.h"

namespace kvx::cuda {

Layer::Layer(Work& work, const LayerLayout& layer, int64_t block_size)
    : layout(layer), device_(work.gpu.device()), block_size_(block_size) {
  for (const int64_t bytes : row_bytes(layer)) planes_.emplace_back(bytes);
  std::vector<float> scales = layer.keys.static_scales;
  scales.insert(scales.end(), layer.values.static_scales.begin(), layer.values.static_scales.end());
  if (scales.empty()) return;
  static_scales_ = work.allocate(scales.size() * sizeof(float));
  work.gpu.allocator.note_use(static_scales_.get(), kAnyStream);
  work.write(static_scales_.get(), scales.data(), scales.size() * sizeof(float));
}

void Layer::grow(Work& work, int64_t slots, int64_t live_slots) {
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    planes_[plane].grow(work, rows(plane, slots), rows(plane, live_slots));
  }
  slots_ = slots;
}

void Layer::spill(Work& work, const Layout& all, const std::string& folder, int64_t live_slots) {
  host_layout_ = std::make_unique<Layout>(all);
  host_layout_->layers = {layout};
  auto host = host_device().make_manager();
  host->resize(*host_layout_);
  if (!folder.empty()) host->spill(0, folder, 0);
  host->alloc(0, slots_);
  const PlaneAddresses targets = plane_addresses(layout, host->planes(0));
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    work.read(targets[plane], planes_[plane].data(),
              rows(plane, live_slots) * planes_[plane].slot_bytes());
  }
  clear(true);
  host_ = std::move(host);
}

void Layer::clear(bool is_done) noexcept {
  for (Plane& plane : planes_) plane.clear(is_done);
  slots_ = 0;
  host_.reset();
}

PlaneMemory Layer::memory() const {
  PlaneMemory memory{device_};
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    memory.planes[plane] = {planes_[plane].data(), planes_[plane].share()};
  }
  return memory;
}

bool Layer::has(const PlaneMemory& earlier) const {
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    if (planes_[plane].data() != earlier.planes[plane].data) return false;
  }
  return true;
}

LayerPlanes Layer::planes() {
  PlaneAddresses addresses;
  for (int plane = 0; plane < kAllPlanes; ++plane) addresses[plane] = planes_[plane].data();
  LayerPlanes pools = describe_planes(layout, block_size_, device_, addresses);
  auto* const scales = reinterpret_cast<float*>(static_scales_.get());
  if (!layout.keys.static_scales.empty()) pools.keys.scales = scales;
  if (!layout.values.static_scales.empty()) {
    pools.values.scales = scales + layout.keys.static_scales.size();
  }
  return pools;
}

void Layer::list_planes(std::vector<MovedPlane>& planes) const {
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    if (!planes_[plane].data()) continue;
    planes.push_back({reinterpret_cast<uint8_t*>(planes_[plane].data()),
                      static_cast<int32_t>(planes_[plane].slot_bytes()),
                      static_cast<int32_t>(plane == kAnchors ? block_size_ : 1)});
  }
}

}  // namespace kvx::cuda
