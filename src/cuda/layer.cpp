#include "cuda/layer.h"

namespace kvx::cuda {
namespace {

// Returns the geometry of a cache that has only that layer.
Layout layout_of_one_layer(Layout cache, LayerLayout layer) {
  const int64_t window = cache.layer_groups[layer.layer_group].window;
  const int64_t block_bytes = layer.block_bytes(cache.block_size);
  layer.layer_group = 0;
  cache.zero_frame = std::vector<uint8_t>();
  // New vectors replace the copied ones, whose capacity each spilled layer would otherwise keep.
  cache.layers = std::vector<LayerLayout>{layer};
  cache.layer_groups = std::vector<LayerGroup>{
      {.window = window, .layers = {Layer::kHostLayer}, .block_bytes = block_bytes}};
  return cache;
}

}  // namespace

Layer::Layer(Work& work, const LayerLayout& layer, int64_t block_size)
    : layout(layer), device_(work.gpu.device()), block_size_(block_size) {
  for (const int64_t bytes : row_bytes(layer)) planes_.emplace_back(bytes);
  std::vector<float> scales = layer.keys.static_scales;
  scales.insert(scales.end(), layer.values.static_scales.begin(), layer.values.static_scales.end());
  if (scales.empty()) return;
  const int64_t bytes = scales.size() * sizeof(float);
  static_scales_ = work.allocate(bytes);
  work.gpu.allocator.note_use(static_scales_.get(), kAnyStream);
  work.write(static_scales_.get(), scales.data(), bytes);
}

void Layer::grow(Work& work, int64_t slots, int64_t live_slots) {
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    planes_[plane].grow(work, rows(plane, slots), rows(plane, live_slots));
  }
  slots_ = slots;
}

void Layer::spill(Work& work, const Layout& cache_layout, const std::string& folder,
                  int64_t live_slots) {
  host_layout_ = std::make_unique<Layout>(layout_of_one_layer(cache_layout, layout));
  std::unique_ptr<KVCacheManager> host = host_device().make_manager();
  host->resize(*host_layout_);
  // Spilling the host's planes while they are empty makes them grow in files from the start.
  if (!folder.empty()) host->spill(kHostLayer, folder, 0);
  host->alloc(kHostLayer, slots_);
  const PlaneAddresses targets = plane_addresses(layout, host->planes(kHostLayer));
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    const int64_t live_bytes = rows(plane, live_slots) * planes_[plane].row_bytes();
    work.read(targets[plane], planes_[plane].data(), live_bytes);
  }
  // Reading has waited for the stream.
  clear(PendingWork::kNone);
  host_ = std::move(host);
}

void Layer::clear(PendingWork pending) noexcept {
  for (Plane& plane : planes_) plane.clear(pending);
  slots_ = 0;
  host_.reset();
}

PlaneMemory Layer::memory() const {
  PlaneMemory memory{.device = device_};
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    memory.planes[plane] = {.data = planes_[plane].data(), .owner = planes_[plane].share()};
  }
  return memory;
}

bool Layer::is_still_at(const PlaneMemory& earlier) const {
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    if (planes_[plane].data() != earlier.planes[plane].data) return false;
  }
  return true;
}

LayerPlanes Layer::planes() {
  PlaneAddresses addresses;
  for (int plane = 0; plane < kAllPlanes; ++plane) addresses[plane] = planes_[plane].data();
  LayerPlanes planes = describe_planes(layout, block_size_, device_, addresses);
  // Kernels read the static scales from their copy on the GPU.
  auto* const scales = reinterpret_cast<float*>(static_scales_.get());
  if (!layout.keys.static_scales.empty()) planes.keys.scales = scales;
  if (!layout.values.static_scales.empty()) {
    planes.values.scales = scales + layout.keys.static_scales.size();
  }
  return planes;
}

void Layer::list_planes(std::vector<MovedPlane>& planes) const {
  for (int plane = 0; plane < kAllPlanes; ++plane) {
    if (!planes_[plane].data() || is_centred_plane(layout, plane)) continue;
    planes.push_back({.data = reinterpret_cast<uint8_t*>(planes_[plane].data()),
                      .row_bytes = static_cast<int32_t>(planes_[plane].row_bytes()),
                      .row_slots = static_cast<int32_t>(plane == kAnchors ? block_size_ : 1)});
  }
}

}  // namespace kvx::cuda
