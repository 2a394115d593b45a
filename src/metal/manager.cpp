#include "metal/manager.h"

#include <algorithm>

#include "base/scope_exit.h"
#include "metal/memory.h"
#include "metal/query_rows.h"

namespace kvx::metal {
namespace {

// A caller may change its tensors once `append` returns. Up to this size, copying them is quicker
// than waiting for the GPU.
constexpr int64_t kMostCopiedBytes = 512 << 10;
// The GPU moves centred rows one after the other, so beyond this a wait for the CPU is quicker.
constexpr int64_t kMostCentredMoves = 256;

// Calls body(arguments) for as many of the moves at a time as a launch takes.
template <class Body>
void for_each_launch(std::span<const SlotMove> moves, const Body& body) {
  MoveArguments arguments{};
  for (const SlotMove& move : moves) {
    if (move.count == 0) continue;
    arguments.moves[arguments.count] = {.to = static_cast<int32_t>(move.to),
                                        .from = static_cast<int32_t>(move.from),
                                        .count = static_cast<int32_t>(move.count)};
    if (++arguments.count < kMovesPerLaunch) continue;
    body(arguments);
    arguments.count = 0;
  }
  if (arguments.count > 0) body(arguments);
}

}  // namespace

int64_t MetalKVCacheManager::spare_blocks(int64_t blocks) const {
  return std::max(blocks / 4, std::min<int64_t>(blocks, 16));
}

// The edits of a sparse cache make anchors, for which they wait.
void MetalKVCacheManager::check_ready() {
  if (is_sparse_) stream_->check_can_wait();
}

bool MetalKVCacheManager::use_queue(void* queue) {
  stream_->use_queue(queue);
  return true;
}

void MetalKVCacheManager::join(KVCacheManager& main) {
  stream_ = static_cast<MetalKVCacheManager&>(main).stream_;
}

void MetalKVCacheManager::resize(const Layout& layout) {
  layers_.clear();
  is_sparse_ = layout.sparse.has_value();
  int64_t slot_bytes = 0;
  for (const LayerLayout& layer : layout.layers) slot_bytes += layer.slot_bytes();
  for (const LayerLayout& layer : layout.layers) {
    layers_.emplace_back(layer, layout.block_size, memory_size() / slot_bytes);
  }
  // The kernels are compiled here because the moves could not report a failure.
  move_kernel();
  for (Layer& layer : layers_) {
    const LayerPlanes planes = layer.planes();
    for (const StoredRows& rows : {planes.keys, planes.values}) {
      if (rows.is_centred()) centred_move_kernel(rows);
    }
  }
}

void MetalKVCacheManager::realloc(int layer, int64_t slots, int64_t live_slots) {
  layers_[layer].realloc(*stream_, slots, live_slots);
}

void MetalKVCacheManager::spill(int layer, const std::string& folder, int64_t live_slots) {
  stream_->wait();
  layers_[layer].spill(folder, live_slots);
}

void MetalKVCacheManager::discard(int layer, int64_t first_slot, int64_t slots) noexcept {
  layers_[layer].discard(first_slot, slots);
}

// Launches that are still to run keep what they use.
void MetalKVCacheManager::release_workspace() noexcept {
  attention_ = {};
  host_->release_workspace();
  stream_->staging().trim(0);
  drop_reusable_buffers();
}

void MetalKVCacheManager::clear() noexcept {
  own_stream_.reset();
  held_ = {};
  for (Layer& layer : layers_) layer.clear();
  release_workspace();
}

LayerPlanes MetalKVCacheManager::planes(int layer) {
  stream_->check_planes();
  return layers_[layer].planes();
}

void MetalKVCacheManager::list_buffers(std::vector<Tensor>& buffers) {
  const auto add = [&](const Object& buffer) {
    // With a reference of its own, the tensor does not make the buffer count as busy or exported.
    if (buffer) buffers.push_back(tensor_of(retain(buffer.get())));
  };
  for (Layer& layer : layers_) {
    for (int plane = 0; plane < kPlanes; ++plane) add(layer.buffer(plane));
  }
  add(attention_.scratch());
  for (const Object& buffer : own_stream_.staging().buffers()) add(buffer);
}

void MetalKVCacheManager::store_both(const TransferJob& job, const TransferJob* of_copies) {
  if (job.tokens() == 0) return;
  check_ready();
  Stream& stream = *stream_;
  Staging& staging = stream.staging();
  // An awaited store needs no copy. Behind a host's work, which may still be making the tensors, it
  // is too early for one.
  const int64_t copy_limit = job.awaited || stream.follows_host() ? 0 : kMostCopiedBytes;
  // All launches are made before any is recorded, so that a bad tensor changes nothing.
  HeldStores stores{.key_plane = job.keys.code_buffer,
                    .new_tokens = stage_inputs(staging, job, copy_limit)};
  std::vector<Launch> launches;
  const auto add_launches = [&](const TransferJob& part, Binding& uploaded, int32_t& count) {
    Places places;
    places.add(part);
    uploaded = places.upload(staging);
    count = places.size();
    std::ranges::move(
        transfer_launches(staging, part, Direction::kStore, stores.new_tokens, uploaded),
        std::back_inserter(launches));
  };
  add_launches(job, stores.places, stores.tokens);
  if (of_copies) add_launches(*of_copies, stores.copy_places, stores.copies);
  stores.most_count = std::ranges::max(job.segments, {}, &Segment::count).count;

  const bool is_held =
      job.awaited && !job.raw && !stream.is_holding() && stores.most_count <= kMostDecodedQueries;
  stream.record_call([&] {
    for (Launch& launch : launches) {
      is_held ? stream.hold(std::move(launch)) : stream.record(std::move(launch));
    }
  });
  if (!job.awaited) stream.finish_store(stores.new_tokens.use_callers_memory());
  if (is_held) held_ = std::move(stores);
}

bool MetalKVCacheManager::store_from_copies(const TransferJob& job, KVCacheManager& owner,
                                            std::span<const int32_t> slots) {
  Stream& stream = *stream_;
  Staging& staging = stream.staging();
  const bool is_held = stream.is_holding() && held_.key_plane == job.keys.code_buffer;
  stream.record_call([&] {
    const TransferOperands sources = copies_as_inputs(staging, job, owner.planes(0));
    Places places;
    places.add(job);
    places.set_sources(slots);
    for (Launch& launch :
         transfer_launches(staging, job, Direction::kStore, sources, places.upload(staging))) {
      is_held ? stream.hold(std::move(launch)) : stream.record(std::move(launch));
    }
    if (!is_held) return;
    held_.cohort_sources = sources;
    held_.cohorts.add(job);
    held_.cohorts.set_sources(slots);
    stream.note_overwrite();
  });
  if (!is_held) stream.finish_store(false);
  return true;
}

void MetalKVCacheManager::gather(const TransferJob& job) {
  if (job.tokens() == 0) return;
  Staging& staging = stream_->staging();
  stream_->record_call([&] {
    Places places;
    places.add(job);
    for (Launch& launch : transfer_launches(staging, job, Direction::kGather,
                                            stage_outputs(staging, job), places.upload(staging))) {
      stream_->record(std::move(launch));
    }
  });
}

void MetalKVCacheManager::move(std::span<const int> layers,
                               std::span<const SlotMove> moves) noexcept {
  for (const int layer : layers) layers_[layer].host().move_summaries(moves);
  try {
    for_each_launch(moves, [&](const MoveArguments& arguments) {
      for (const int layer : layers) layers_[layer].move(*stream_, arguments);
      stream_->keep();
    });
  } catch (const std::exception& error) {
    stream_->lose_planes(error.what());
  }
}

void MetalKVCacheManager::move_centred(int layer, std::span<const SlotMove> moves,
                                       Frame frame) noexcept {
  int64_t rows = 0;
  for (const SlotMove& move : moves) rows += move.count;
  try {
    if (rows <= kMostCentredMoves || !stream_->may_wait()) {
      return for_each_launch(moves, [&](const MoveArguments& arguments) {
        layers_[layer].move_centred(*stream_, arguments, frame);
        stream_->keep();
      });
    }
    stream_->synchronize();
  } catch (const std::exception& error) {
    return stream_->lose_planes(error.what());
  }
  const LayerPlanes planes = layers_[layer].host().planes();
  for (const StoredRows& stored : {planes.keys, planes.values}) {
    if (stored.is_centred()) host_device().move_centred({stored, moves, frame});
  }
}

void MetalKVCacheManager::compile(const AttendJob& job, const LayerPlanes* copies) {
  AttendJob over_copies = job;
  if (copies) {
    over_copies.keys = copies->keys;
    over_copies.values = copies->values;
  }
  compile_attention({job, copies ? &over_copies : nullptr});
  copy_planes_kernel();
  if (job.rule.sinks != SinkPart::kNone) {
    turn_kernel();
    merge_kernel();
  }
  for (const StoredRows& rows : {job.keys, job.values, over_copies.keys, over_copies.values}) {
    transfer_kernel(rows, Direction::kStore, false);
    transfer_kernel(rows, Direction::kGather, false);
  }
}

void MetalKVCacheManager::prepare(const AttendJob& job) {
  stream_->record_call([&] { attention_.prepare({job}); });
}

void MetalKVCacheManager::run_attention(JobParts jobs) {
  const ScopeExit release([this] { held_ = {}; });
  stream_->record_call(
      [&] { attention_.run(jobs, *stream_, stream_->is_holding() ? &held_ : nullptr); });
}

bool MetalKVCacheManager::attend_with_copies(const AttendJob& job, KVCacheManager&,
                                             const AttendJob& over_copies) {
  stream_->record_call([&] { attention_.prepare({job, &over_copies}); });
  run_attention({job, &over_copies});
  return true;
}

void MetalKVCacheManager::turn(const TurnJob& job) {
  stream_->record_call([&] { record_turn(*stream_, job); });
}

void MetalKVCacheManager::merge(const MergeJob& job) {
  stream_->record_call([&] { record_merge(*stream_, job); });
}

void MetalKVCacheManager::summarize(const SummarizeJob& job) {
  stream_->wait();
  host_->summarize(job);
}

void MetalKVCacheManager::select(const SelectJob& job) {
  if (stream_->follows_host()) stream_->synchronize();
  SelectJob on_host = job;
  const Tensor kept_alive = point_to_host(on_host.q);
  host_->select(on_host);
}

void MetalKVCacheManager::add_importance(const ImportanceJob& job) {
  stream_->wait();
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

}  // namespace kvx::metal
