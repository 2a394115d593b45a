#include "metal/manager.h"

#include <algorithm>

#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::metal {
namespace {

static_assert(int{kPlanes} == kPlanesPerLayer);

// A caller may change its tensors once `append` returns. Up to this size, copying them is quicker
// than waiting for the GPU.
constexpr int64_t kMostCopiedBytes = 512 << 10;

}  // namespace

const Object& MetalKVCacheManager::Layer::buffer(int index) {
  const HostPlane& plane = host.planes[index];
  if (!wrappers[index] && plane.data()) {
    wrappers[index] = wrap_pages(plane.data(), plane.bytes(), plane.share());
  }
  return wrappers[index];
}

// Metal may keep all of a buffer in memory, so unused room is not free here.
int64_t MetalKVCacheManager::spare_blocks(int64_t blocks) const {
  return std::max(blocks / 4, std::min<int64_t>(blocks, 16));
}

void MetalKVCacheManager::resize(const Layout& layout) {
  clear();
  layers_.clear();
  for (const LayerLayout& layer : layout.layers) layers_.push_back({{layer, layout.block_size}});
  move_kernel();  // `move` cannot report a failure
}

void MetalKVCacheManager::realloc(int index, int64_t slots, int64_t live_slots) {
  Layer& layer = layers_[index];
  if (slots > INT32_MAX) {
    fail<CacheFullError>("the planes would have ", slots, " slots, but Metal's limit is ",
                         INT32_MAX, ". Hold fewer tokens in one cache.");
  }
  for (const HostPlane& plane : layer.host.planes) check_buffer_size(slots * plane.slot_bytes());
  layer.host.resize_summaries(slots, live_slots);
  stream_.wait();
  for (int plane = 0; plane < kPlanes; ++plane) {
    HostPlane& pages = layer.host.planes[plane];
    const int64_t before = pages.slots();
    layer.wrappers[plane].reset();
    pages.resize(slots, live_slots);
    try {
      layer.buffer(plane);
    } catch (...) {
      // Else every later use would ask for the buffer that was just refused.
      pages.resize(std::clamp<int64_t>(before, 1, slots), live_slots);
      throw;
    }
  }
}

void MetalKVCacheManager::spill(int index, const std::string& folder, int64_t live_slots) {
  stream_.wait();
  layers_[index].host.spill(folder, live_slots);
  layers_[index].wrappers = {};
}

// Metal takes back all of a buffer's pages when it uses it, so only an empty plane gains.
void MetalKVCacheManager::discard(int index, int64_t first_slot, int64_t slots) noexcept {
  layers_[index].host.discard_summaries(first_slot, slots);
  const HostPlane& keys = layers_[index].host.planes[kKeys];
  if (slots < keys.slots()) return;
  try {
    stream_.wait();
  } catch (...) {
    // The stream remembers a failure that cost any tokens.
  }
  Layer& layer = layers_[index];
  for (int plane = 0; plane < kPlanes; ++plane) {
    // Under a live buffer, the host and the GPU could be left with different pages.
    if (layer.wrappers[plane].use_count() > 1) continue;
    layer.wrappers[plane].reset();
    if (!layer.host.planes[plane].exported()) layer.host.planes[plane].discard(first_slot, slots);
  }
}

// Each attention has been waited for, so no kernel is using these.
void MetalKVCacheManager::release_workspace() noexcept {
  attention_ = {};
  host_->release_workspace();
}

void MetalKVCacheManager::clear() noexcept {
  stream_.reset();
  for (Layer& layer : layers_) {
    layer.wrappers = {};
    for (HostPlane& plane : layer.host.planes) plane.clear();
    layer.host.clear_summaries();
  }
  release_workspace();
}

LayerPlanes MetalKVCacheManager::planes(int index) {
  stream_.check_planes();
  Layer& layer = layers_[index];
  LayerPlanes pools = layer.host.describe();
  pools.keys.code_buffer = layer.buffer(kKeys).get();
  pools.keys.scale_buffer = layer.buffer(kKeyScales).get();
  pools.values.code_buffer = layer.buffer(kValues).get();
  pools.values.scale_buffer = layer.buffer(kValueScales).get();
  return pools;
}

Buffers MetalKVCacheManager::buffers(int index, int64_t slots) {
  Layer& layer = layers_[index];
  const auto rebase = [&](Tensor& tensor, int plane) {
    const Object buffer = layer.buffer(plane) ? layer.buffer(plane) : make_buffer(0);
    tensor.data = buffer.get();
    tensor.device = kDevice;
    tensor.owner = buffer;
  };
  Buffers buffers = layer.host.buffers(slots);
  rebase(buffers.keys.codes, kKeys);
  rebase(buffers.values.codes, kValues);
  if (buffers.keys.scales) rebase(*buffers.keys.scales, kKeyScales);
  if (buffers.values.scales) rebase(*buffers.values.scales, kValueScales);
  return buffers;
}

bool MetalKVCacheManager::transfer(const TransferJob& job, bool stores) {
  int64_t tokens = 0;
  for (const Segment& segment : job.segments) tokens += segment.count;
  if (tokens == 0) return false;
  const auto [places, memory] = stream_.take(tokens * sizeof(TokenPlace));
  auto* place = reinterpret_cast<TokenPlace*>(memory);
  const int64_t size = job.keys.block_size;
  for (const Segment& segment : job.segments) {
    for (int64_t i = 0, token = segment.end - segment.count; i < segment.count; ++i, ++token) {
      *place++ = {static_cast<int32_t>(segment.blocks[token / size] * size + token % size),
                  static_cast<int32_t>(segment.batch), segment.first + i};
    }
  }

  struct Side {
    void* kernel;
    PoolOperand pool;
    Operand rows, scales;
  };
  // In the host's queue, earlier work may still be making the tensors.
  const int64_t copy_limit = job.awaited || stream_.is_shared() ? 0 : kMostCopiedBytes;
  const auto operand = [&](const TensorRows& rows) {
    return stores ? stream_.input(rows, copy_limit) : stream_.output(rows);
  };
  const auto side = [&](const StoredRows& pool, const TensorRows& rows,
                        const TensorRows& scales) -> Side {
    return {transfer_kernel(pool, stores, job.raw), stream_.pool(pool), operand(rows),
            operand(scales)};
  };
  // Both are made ready before either is launched, so that a bad tensor changes nothing.
  const Side sides[] = {side(job.keys, job.k, job.k_scales), side(job.values, job.v, job.v_scales)};
  bool borrows = false;
  for (const auto& [kernel, pool, rows, scales] : sides) {
    const Binding buffers[] = {places, pool.codes, pool.scales, rows.binding, scales.binding};
    stream_.launch(kernel, TransferArguments{pool.argument, rows.argument, scales.argument},
                   buffers, {tokens, job.keys.heads, 1}, kSimdWidth);
    borrows |= rows.borrowed || scales.borrowed;
  }
  return borrows;
}

void MetalKVCacheManager::store(const TransferJob& job) {
  const bool borrows = transfer(job, true);
  if (job.awaited) return;
  stream_.trust_writes();
  if (borrows || stream_.is_full()) stream_.wait();
}

void MetalKVCacheManager::gather(const TransferJob& job) {
  stream_.owing([&] { transfer(job, false); });
}

void MetalKVCacheManager::launch_moves(std::span<const int> layers, MoveArguments& arguments) {
  if (arguments.count == 0) return;
  for (const int index : layers) {
    Layer& layer = layers_[index];
    Binding buffers[kPlanes];
    int64_t columns = 0;
    for (int plane = 0; plane < kPlanes; ++plane) {
      const int64_t bytes = layer.host.planes[plane].slot_bytes();
      arguments.slot_bytes[plane] = static_cast<int32_t>(bytes);
      buffers[plane] = {layer.buffer(bytes ? plane : kKeys).get()};
      columns = std::max(columns, bytes % 4 == 0 ? bytes / 4 : bytes);
    }
    stream_.launch(move_kernel(), arguments, buffers, {ceil_div(columns, kSimdWidth), kPlanes, 1},
                   kSimdWidth);
  }
  arguments.count = 0;
  stream_.trust_writes();
  if (stream_.is_full()) stream_.wait();
}

void MetalKVCacheManager::move(std::span<const int> layers,
                               std::span<const SlotMove> moves) noexcept {
  for (const int layer : layers) layers_[layer].host.move_summaries(moves);
  try {
    MoveArguments arguments{};
    for (const SlotMove& move : moves) {
      if (move.count == 0) continue;
      arguments.moves[arguments.count++] = {static_cast<int32_t>(move.to),
                                            static_cast<int32_t>(move.from),
                                            static_cast<int32_t>(move.count)};
      if (arguments.count == kMovesPerLaunch) launch_moves(layers, arguments);
    }
    launch_moves(layers, arguments);
  } catch (const std::exception& error) {
    stream_.lose_planes(error.what());
  }
}

void MetalKVCacheManager::prepare(const AttendJob& job) { attention_.prepare(job); }

void MetalKVCacheManager::attend(const AttendJob& job) {
  stream_.owing([&] { attention_.run(job, stream_); });
}

void MetalKVCacheManager::summarize(const SummarizeJob& job) {
  stream_.wait();
  host_->summarize(job);
}

void MetalKVCacheManager::select(const SelectJob& job) {
  stream_.catch_up();
  SelectJob own = job;
  const Tensor q = move_to_host(own.q);
  host_->select(own);
}

void MetalKVCacheManager::add_importance(const ImportanceJob& job) {
  AttendJob attention = job.attention;
  ImportanceJob own{attention, job.lse, job.sequences, job.block_size, job.importance};
  const Tensor held[] = {move_to_host(attention.q), move_to_host(attention.mask),
                         move_to_host(own.lse)};
  host_->add_importance(own);
}

}  // namespace kvx::metal
