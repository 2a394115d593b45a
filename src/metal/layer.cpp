#include "metal/layer.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/message.h"
#include "metal/memory.h"

namespace kvx::metal {
namespace {

static_assert(int{kPlanes} == kPlanesPerLayer);

// A plane gets the addresses for this many times its size, and grows within them without a copy.
// More would be better, but iOS is short of addresses.
constexpr int64_t kRoomFactor = 4;
constexpr int64_t kWordBytes = 16;  // of copy_planes

Object wrap(const HostPlane& plane) {
  return plane.data() ? wrap_pages(plane.data(), plane.bytes(), plane.share()) : nullptr;
}

}  // namespace

const Object& Layer::buffer(int plane) {
  if (!buffers_[plane]) buffers_[plane] = wrap(host_.plane(plane));
  return buffers_[plane];
}

LayerPlanes Layer::planes() {
  LayerPlanes planes = host_.planes();
  planes.keys.code_buffer = buffer(kKeys).get();
  planes.keys.scale_buffer = buffer(kKeyScales).get();
  planes.values.code_buffer = buffer(kValues).get();
  planes.values.scale_buffer = buffer(kValueScales).get();
  return planes;
}

Buffers Layer::buffers(int64_t slots) {
  const auto point_to_buffer = [&](Tensor& tensor, int plane) {
    Object wrapper = buffer(plane);
    // A Metal tensor needs a buffer even before its plane has any memory.
    if (!wrapper) wrapper = make_buffer(0);
    tensor.data = wrapper.get();
    tensor.device = kDevice;
    tensor.owner = wrapper;
  };
  Buffers exported = host_.buffers(slots);
  point_to_buffer(exported.keys.codes, kKeys);
  point_to_buffer(exported.values.codes, kValues);
  if (exported.keys.scales) point_to_buffer(*exported.keys.scales, kKeyScales);
  if (exported.values.scales) point_to_buffer(*exported.values.scales, kValueScales);
  return exported;
}

void Layer::realloc(Stream& stream, int64_t slots, int64_t live_slots) {
  if (slots > INT32_MAX) {
    fail<CacheFullError>("the planes would have ", slots, " slots, but Metal's limit is ",
                         INT32_MAX, ". Hold fewer tokens in one cache.");
  }
  for (int plane = 0; plane < kPlanes; ++plane) {
    check_buffer_size(slots * host_.plane(plane).row_bytes());
  }
  // The GPU never sees the summaries, so they need neither a wait nor a buffer.
  for (const int plane : {kImportance, kAnchors}) host_.realloc_plane(plane, slots, live_slots);
  if (host_.is_spilled()) {
    stream.wait();
    realloc_files(slots, live_slots);
  } else {
    realloc_memory(stream, slots, live_slots);
  }
}

void Layer::realloc_files(int64_t slots, int64_t live_slots) {
  for (int plane = 0; plane < kPlanes; ++plane) {
    const int64_t old_slots = host_.plane(plane).rows();
    buffers_[plane].reset();
    host_.realloc_plane(plane, slots, live_slots);
    try {
      buffer(plane);
    } catch (...) {
      // The plane shrinks again, or every later use would ask for the buffer that was just refused.
      host_.realloc_plane(plane, std::clamp<int64_t>(old_slots, 1, slots), live_slots);
      throw;
    }
  }
}

HostPlane Layer::fresh_plane(int plane, int64_t slots) const {
  return host_.plane(plane).fresh(slots, std::min(kRoomFactor * slots, most_slots_));
}

// Work that is on its way keeps the old buffers, and a launch hands over to the new ones.
void Layer::realloc_memory(Stream& stream, int64_t slots, int64_t live_slots) {
  const int64_t old_slots = host_.plane(kKeys).rows();
  if (slots == old_slots || (slots < old_slots && (is_exported(kKeys) || is_exported(kValues)))) {
    return;
  }
  std::array<HostPlane, kPlanes> planes;
  std::array<Object, kPlanes> wrappers;
  GrowArguments arguments{};
  std::vector<Binding> bindings(2 * kPlanes, stream.staging().unused());
  int64_t most_words = 0;
  bool has_old_buffers = false;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const HostPlane& old = host_.plane(plane);
    const bool stays = slots > old_slots && slots <= old.room();
    planes[plane] = stays ? old : fresh_plane(plane, slots);
    if (stays) planes[plane].resize(slots, live_slots);
    wrappers[plane] = wrap(planes[plane]);
    if (!stays) arguments.words[plane] = ceil_div(live_slots * old.row_bytes(), kWordBytes);
    most_words = std::max(most_words, arguments.words[plane]);
    if (!wrappers[plane] || (arguments.words[plane] == 0 && !buffers_[plane])) continue;
    bindings[plane] = Binding{retain(wrappers[plane].get())}.written();
    bindings[kPlanes + plane] = Binding{retain(buffer(plane).get())}.written();
    has_old_buffers = true;
  }
  if (has_old_buffers) {
    stream.record({.pipeline = copy_planes_kernel(),
                   .arguments = bytes_of(arguments),
                   .buffers = std::move(bindings),
                   .threadgroups = {std::max<int64_t>(ceil_div(most_words, kCopyThreads), 1), 1, 1},
                   .threads = kCopyThreads});
  }
  for (int plane = 0; plane < kPlanes; ++plane) host_.set_plane(plane, std::move(planes[plane]));
  buffers_ = std::move(wrappers);
  if (!has_old_buffers) return;
  stream.keep();
  // The old pages then go before the next layer gets its new ones.
  if (most_words > 0 && stream.may_wait()) stream.wait();
}

void Layer::spill(const std::string& folder, int64_t live_slots) {
  host_.spill(folder, live_slots);
  buffers_ = {};
}

void Layer::discard(int64_t first_slot, int64_t slots) noexcept {
  for (const int plane : {kImportance, kAnchors}) host_.discard_plane(plane, first_slot, slots);
  // Metal takes back all of a buffer's pages when it uses it, so only an empty plane gains.
  const int64_t all_slots = host_.plane(kKeys).rows();
  if (slots < all_slots || host_.is_spilled()) return;
  for (int plane = 0; plane < kPlanes; ++plane) {
    if (!buffers_[plane] || is_exported(plane)) continue;
    try {
      host_.set_plane(plane, fresh_plane(plane, all_slots));
      buffers_[plane].reset();
    } catch (const std::exception&) {
      // The plane only keeps its pages.
    }
  }
}

void Layer::clear() noexcept {
  buffers_ = {};
  host_.clear();
}

void Layer::move(Stream& stream, const MoveArguments& moves) {
  MoveArguments arguments = moves;
  std::vector<Binding> bindings(kPlanes, stream.staging().unused());
  // Each thread moves one column of the slots: 4 bytes if their size allows it, and else 1.
  int64_t columns = 0;
  for (int plane = 0; plane < kPlanes; ++plane) {
    const int64_t bytes =
        is_centred_plane(host_.layout(), plane) ? 0 : host_.plane(plane).row_bytes();
    arguments.slot_bytes[plane] = static_cast<int32_t>(bytes);
    if (bytes > 0) bindings[plane] = Binding{retain(buffer(plane).get())}.written();
    columns = std::max(columns, bytes % 4 == 0 ? bytes / 4 : bytes);
  }
  if (columns == 0) return;
  stream.record({.pipeline = move_kernel(),
                 .arguments = bytes_of(arguments),
                 .buffers = std::move(bindings),
                 .threadgroups = {ceil_div(columns, kSimdWidth), kPlanes, 1},
                 .threads = kSimdWidth});
}

void Layer::move_centred(Stream& stream, const MoveArguments& moves, Frame frame) {
  Staging& staging = stream.staging();
  const LayerPlanes all = planes();
  // Moves of whole blocks come without a frame, and read none.
  const Binding frame_bytes = frame.empty() ? staging.unused() : staging.upload(frame);
  for (const StoredRows& rows : {all.keys, all.values}) {
    if (!rows.is_centred()) continue;
    const StoredOperand stored = staging.stored(rows);
    stream.record({.pipeline = centred_move_kernel(rows),
                   .arguments = bytes_of(CentredMoveArguments{stored.argument, moves}),
                   .buffers = {stored.codes.written(), frame_bytes},
                   .threadgroups = {rows.heads, 1, 1},
                   .threads = kSimdWidth});
  }
}

}  // namespace kvx::metal
