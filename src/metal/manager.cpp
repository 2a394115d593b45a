#include "metal/manager.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::metal {
namespace {

static_assert(int{kPlanes} == kPlanesPerLayer);

// A caller may change its tensors once `append` returns. Up to this size, copying them is quicker
// than waiting for the GPU.
constexpr int64_t kMostCopiedBytes = 512 << 10;

// Uploads the place of each of the job's tokens, in the planes and in the caller's tensors.
Binding upload_token_places(Stream& stream, const TransferJob& job, int64_t tokens) {
  const auto [binding, memory] = stream.allocate(tokens * sizeof(TokenPlace));
  auto* places = reinterpret_cast<TokenPlace*>(memory);
  const int64_t block_size = job.keys.block_size;
  const Cohorts cohorts = (job.keys.is_centred() ? job.keys : job.values).cohorts;
  int32_t frame_at = 0;
  for (const Segment& segment : job.segments) {
    for (int64_t i = 0; i < segment.count; ++i) {
      const int64_t token = segment.end - segment.count + i;
      const int64_t slot = segment.blocks[token / block_size] * block_size + token % block_size;
      places[i] = {
          .slot = static_cast<int32_t>(slot),
          .batch = static_cast<int32_t>(segment.batch),
          .token = segment.first + i,
          .frame_at = frame_at,
          .is_in_whole_cohort = cohorts.has_whole(segment.end - segment.count, segment.end, token)};
    }
    places += segment.count;
    frame_at += static_cast<int32_t>(segment.frame.size());
  }
  return binding;
}

// Uploads the frames of the job's segments, one after the other.
Binding upload_frames(Stream& stream, const TransferJob& job) {
  auto [binding, memory] = stream.allocate(job.segments.size() * job.segments[0].frame.size());
  for (const Segment& segment : job.segments) {
    memory = std::ranges::copy(std::as_bytes(segment.frame), memory).out;
  }
  return binding;
}

}  // namespace

const Object& MetalKVCacheManager::Layer::buffer(int plane) {
  const HostPlane& pages = host.plane(plane);
  if (!buffers[plane] && pages.data()) {
    buffers[plane] = wrap_pages(pages.data(), pages.bytes(), pages.share());
  }
  return buffers[plane];
}

// Metal may keep all of a buffer in memory, so unused room is not free here.
int64_t MetalKVCacheManager::spare_blocks(int64_t blocks) const {
  return std::max(blocks / 4, std::min<int64_t>(blocks, 16));
}

bool MetalKVCacheManager::use_queue(void* queue) {
  stream_.use_queue(queue);
  return true;
}

void MetalKVCacheManager::resize(const Layout& layout) {
  clear();
  layers_.clear();
  for (const LayerLayout& layer : layout.layers) {
    layers_.push_back({.host = HostLayer(layer, layout.block_size)});
  }
  // The kernel is compiled here because `move` could not report a failure.
  move_kernel();
}

void MetalKVCacheManager::Layer::realloc_plane(int plane, int64_t slots, int64_t live_slots) {
  const int64_t old_slots = host.plane(plane).rows();
  buffers[plane].reset();
  host.realloc_plane(plane, slots, live_slots);
  try {
    buffer(plane);
  } catch (...) {
    // The plane shrinks again, or every later use would ask for the buffer that was just refused.
    host.realloc_plane(plane, std::clamp<int64_t>(old_slots, 1, slots), live_slots);
    throw;
  }
}

void MetalKVCacheManager::realloc(int index, int64_t slots, int64_t live_slots) {
  Layer& layer = layers_[index];
  if (slots > INT32_MAX) {
    fail<CacheFullError>("the planes would have ", slots, " slots, but Metal's limit is ",
                         INT32_MAX, ". Hold fewer tokens in one cache.");
  }
  for (int plane = 0; plane < kPlanes; ++plane) {
    check_buffer_size(slots * layer.host.plane(plane).row_bytes());
  }
  // The GPU never sees the summaries, so they need neither a wait nor a buffer.
  for (const int plane : {kImportance, kAnchors})
    layer.host.realloc_plane(plane, slots, live_slots);
  stream_.wait();
  for (int plane = 0; plane < kPlanes; ++plane) layer.realloc_plane(plane, slots, live_slots);
}

void MetalKVCacheManager::spill(int index, const std::string& folder, int64_t live_slots) {
  stream_.wait();
  layers_[index].host.spill(folder, live_slots);
  layers_[index].buffers = {};
}

void MetalKVCacheManager::discard(int index, int64_t first_slot, int64_t slots) noexcept {
  Layer& layer = layers_[index];
  for (const int plane : {kImportance, kAnchors})
    layer.host.discard_plane(plane, first_slot, slots);
  // Metal takes back all of a buffer's pages when it uses it, so only an empty plane gains.
  if (slots < layer.host.plane(kKeys).rows()) return;
  try {
    stream_.wait();
  } catch (...) {
    // The stream remembers a failure that cost any tokens.
  }
  for (int plane = 0; plane < kPlanes; ++plane) {
    // Under a buffer that a caller holds, the host and the GPU could be left with different pages.
    if (layer.buffers[plane].use_count() > 1) continue;
    layer.buffers[plane].reset();
    if (!layer.host.plane(plane).is_shared()) layer.host.discard_plane(plane, first_slot, slots);
  }
}

// Each attention has been waited for, so no kernel is using its workspace.
void MetalKVCacheManager::release_workspace() noexcept {
  attention_ = {};
  host_->release_workspace();
}

void MetalKVCacheManager::clear() noexcept {
  stream_.reset();
  for (Layer& layer : layers_) {
    layer.buffers = {};
    layer.host.clear();
  }
  release_workspace();
}

LayerPlanes MetalKVCacheManager::planes(int index) {
  stream_.check_planes();
  Layer& layer = layers_[index];
  LayerPlanes planes = layer.host.planes();
  planes.keys.code_buffer = layer.buffer(kKeys).get();
  planes.keys.scale_buffer = layer.buffer(kKeyScales).get();
  planes.values.code_buffer = layer.buffer(kValues).get();
  planes.values.scale_buffer = layer.buffer(kValueScales).get();
  return planes;
}

Buffers MetalKVCacheManager::buffers(int index, int64_t slots) {
  Layer& layer = layers_[index];
  const auto point_to_buffer = [&](Tensor& tensor, int plane) {
    Object buffer = layer.buffer(plane);
    // A Metal tensor needs a buffer even before its plane has any memory.
    if (!buffer) buffer = make_buffer(0);
    tensor.data = buffer.get();
    tensor.device = kDevice;
    tensor.owner = buffer;
  };
  Buffers buffers = layer.host.buffers(slots);
  point_to_buffer(buffers.keys.codes, kKeys);
  point_to_buffer(buffers.values.codes, kValues);
  if (buffers.keys.scales) point_to_buffer(*buffers.keys.scales, kKeyScales);
  if (buffers.values.scales) point_to_buffer(*buffers.values.scales, kValueScales);
  return buffers;
}

bool MetalKVCacheManager::transfer(const TransferJob& job, Direction direction) {
  const int64_t tokens = job.tokens();
  if (tokens == 0) return false;
  const Binding places = upload_token_places(stream_, job, tokens);
  const Binding frames = upload_frames(stream_, job);

  // An awaited store needs no copy. In the host's queue, earlier work may still be making the
  // tensors, so it is too early for one.
  const int64_t copy_limit = job.awaited || stream_.is_in_host_queue() ? 0 : kMostCopiedBytes;
  const bool stores = direction == Direction::kStore;
  const auto operand = [&](const TensorRows& rows) {
    return stores ? stream_.input(rows, copy_limit) : stream_.output(rows);
  };
  // The launch for the keys, or for the values.
  struct Side {
    void* kernel;
    StoredOperand stored;
    Operand rows;
    Operand scales;
  };
  const auto make_side = [&](const StoredRows& stored, const TensorRows& rows,
                             const TensorRows& scales) {
    return Side{.kernel = transfer_kernel(stored, stores, job.raw),
                .stored = stream_.stored(stored),
                .rows = operand(rows),
                .scales = operand(scales)};
  };
  // Both sides are made ready before either is launched, so that a bad tensor changes nothing.
  const Side sides[] = {make_side(job.keys, job.k, job.k_scales),
                        make_side(job.values, job.v, job.v_scales)};

  bool uses_callers_memory = false;
  for (const auto& [kernel, stored, rows, scales] : sides) {
    if (rows.argument.type == kAbsent) continue;
    const TransferArguments arguments{stored.argument, rows.argument, scales.argument};
    const Binding buffers[] = {places,       stored.codes,   stored.scales,
                               rows.binding, scales.binding, frames};
    stream_.launch(kernel, arguments, buffers, {tokens, job.keys.heads, 1}, kSimdWidth);
    uses_callers_memory |= rows.is_callers_memory || scales.is_callers_memory;
  }
  return uses_callers_memory;
}

void MetalKVCacheManager::store(const TransferJob& job) {
  const bool uses_callers_memory = transfer(job, Direction::kStore);
  if (job.awaited) return;
  stream_.note_unawaited_writes();
  if (uses_callers_memory || stream_.is_full()) stream_.wait();
}

void MetalKVCacheManager::gather(const TransferJob& job) {
  stream_.with_outputs([&] { transfer(job, Direction::kGather); });
}

void MetalKVCacheManager::launch_moves(std::span<const int> layers, MoveArguments& arguments) {
  if (arguments.count == 0) return;
  for (const int index : layers) {
    Layer& layer = layers_[index];
    Binding buffers[kPlanes];
    // Each thread moves one column of the slots: 4 bytes if their size allows it, and else 1.
    int64_t columns = 0;
    for (int plane = 0; plane < kPlanes; ++plane) {
      const int64_t bytes =
          is_centred_plane(layer.host.layout(), plane) ? 0 : layer.host.plane(plane).row_bytes();
      arguments.slot_bytes[plane] = static_cast<int32_t>(bytes);
      // An absent plane still needs some buffer, which the kernel does not touch.
      buffers[plane] = {.buffer = layer.buffer(bytes ? plane : kKeys).get()};
      columns = std::max(columns, bytes % 4 == 0 ? bytes / 4 : bytes);
    }
    if (columns == 0) continue;
    stream_.launch(move_kernel(), arguments, buffers, {ceil_div(columns, kSimdWidth), kPlanes, 1},
                   kSimdWidth);
  }
  arguments.count = 0;
  stream_.note_unawaited_writes();
  if (stream_.is_full()) stream_.wait();
}

void MetalKVCacheManager::move(std::span<const int> layers,
                               std::span<const SlotMove> moves) noexcept {
  for (const int layer : layers) layers_[layer].host.move_summaries(moves);
  try {
    MoveArguments arguments{};
    for (const SlotMove& move : moves) {
      if (move.count == 0) continue;
      arguments.moves[arguments.count] = {.to = static_cast<int32_t>(move.to),
                                          .from = static_cast<int32_t>(move.from),
                                          .count = static_cast<int32_t>(move.count)};
      ++arguments.count;
      if (arguments.count == kMovesPerLaunch) launch_moves(layers, arguments);
    }
    launch_moves(layers, arguments);
  } catch (const std::exception& error) {
    stream_.lose_planes(error.what());
  }
}

// The CPU makes these moves, in the memory that it shares with the GPU.
void MetalKVCacheManager::move_centred(int layer, std::span<const SlotMove> moves,
                                       Frame frame) noexcept {
  try {
    synchronize();
  } catch (const std::exception& error) {
    stream_.lose_planes(error.what());
    return;
  }
  const LayerPlanes planes = layers_[layer].host.planes();
  for (const StoredRows& rows : {planes.keys, planes.values}) {
    if (rows.is_centred()) host_device().move_centred({rows, moves, frame});
  }
}

void MetalKVCacheManager::prepare(const AttendJob& job) { attention_.prepare(job); }

void MetalKVCacheManager::attend(const AttendJob& job) {
  stream_.with_outputs([&] { attention_.run(job, stream_); });
}

void MetalKVCacheManager::summarize(const SummarizeJob& job) {
  stream_.wait();
  host_->summarize(job);
}

void MetalKVCacheManager::select(const SelectJob& job) {
  stream_.wait_for_host_queue();
  SelectJob on_host = job;
  const Tensor kept_alive = point_to_host(on_host.q);
  host_->select(on_host);
}

void MetalKVCacheManager::add_importance(const ImportanceJob& job) {
  AttendJob attention = job.attention;
  TensorRows lse = job.lse;
  const Tensor kept_alive[] = {point_to_host(attention.q), point_to_host(attention.mask),
                               point_to_host(lse)};
  host_->add_importance({.attention = attention,
                         .lse = lse,
                         .sequences = job.sequences,
                         .block_size = job.block_size,
                         .importance = job.importance});
}

void MetalKVCacheManager::synchronize() {
  if (stream_.is_in_host_queue()) {
    stream_.wait_for_host_queue();
  } else {
    stream_.wait();
  }
}

}  // namespace kvx::metal
