#include "cuda/manager.h"

#include <algorithm>

#include "base/host_tensor.h"
#include "base/message.h"
#include "cuda/query_rows.h"
#include "cuda/spilled.h"
#include "cuda/summaries.h"
#include "cuda/transfer.h"

namespace kvx::cuda {

CudaKVCacheManager::CudaKVCacheManager(Gpu& gpu) : gpu_(gpu) {
  const InContext current(gpu);
  latest_.emplace(gpu);
}

bool CudaKVCacheManager::supports(const LayerLayout& layer, std::string& reason) const {
  const LayerPlanes planes = describe_planes(layer, 1, gpu_.device(), {});
  reason = why_no_attention(gpu_, planes.keys, planes.values);
  return reason.empty();
}

// Spare room takes memory on a GPU. Planes that grow by a copy get more, to copy rarely.
int64_t CudaKVCacheManager::spare_blocks(int64_t blocks) const {
  const int64_t share = gpu_.granularity ? blocks / 16 : blocks / 4;
  return std::max(share, std::min<int64_t>(blocks, 16));
}

// Starting a Work throws in a capture, and in a forked child.
void CudaKVCacheManager::check_ready() { const Work work(gpu_); }

void CudaKVCacheManager::order_after_earlier_work(Work& work) {
  if (!loss_reason_.empty()) {
    fail<DeviceError>("an earlier edit failed on the GPU, so the cache's tokens are lost: ",
                      loss_reason_, " Call cache.clear().");
  }
  if (latest_stream_ == work.stream_id()) return;
  if (was_captured_) check(driver().cuCtxSynchronize(), "run earlier work");
  latest_->hold_back(work.stream);
  latest_stream_ = work.stream_id();
}

void CudaKVCacheManager::synchronize() {
  Work work(gpu_);
  order_after_earlier_work(work);
  if (was_captured_) {
    work.wait();
  } else {
    latest_->wait();
  }
}

void CudaKVCacheManager::resize(const Layout& layout) {
  layout_ = &layout;
  layers_.clear();
  in_order([&](Work& work) {
    for (const LayerLayout& layer : layout.layers) {
      layers_.emplace_back(work, layer, layout.block_size);
    }
  });
}

void CudaKVCacheManager::realloc(int layer, int64_t slots, int64_t live_slots) {
  if (auto* const host = layers_[layer].host()) {
    host->realloc(Layer::kHostLayer, slots, live_slots);
  } else {
    in_order([&](Work& work) { layers_[layer].grow(work, slots, live_slots); });
  }
}

void CudaKVCacheManager::spill(int layer, const std::string& folder, int64_t live_slots) {
  if (auto* const host = layers_[layer].host()) {
    if (!folder.empty()) host->spill(Layer::kHostLayer, folder, live_slots);
  } else {
    in_order([&](Work& work) { layers_[layer].spill(work, *layout_, folder, live_slots); });
  }
}

void CudaKVCacheManager::populate(std::span<const int> layers, int64_t first_slot,
                                  int64_t slots) noexcept {
  for (const int layer : layers) {
    auto* const host = layers_[layer].host();
    if (host) host->populate({&Layer::kHostLayer, 1}, first_slot, slots);
  }
}

void CudaKVCacheManager::discard(int layer, int64_t first_slot, int64_t slots) noexcept {
  if (auto* const host = layers_[layer].host()) host->discard(Layer::kHostLayer, first_slot, slots);
}

void CudaKVCacheManager::release_workspace() noexcept {
  host_->release_workspace();
  uploads_ = {};
  try {
    const Work work(gpu_);
    gpu_.allocator.collect();
  } catch (const std::exception&) {
    // Nothing can be freed in a capture or in a forked child. A later allocation collects it.
  }
}

// A garbage collector may clear a cache at any time, so this must not disturb a capture.
void CudaKVCacheManager::clear() noexcept {
  loss_reason_.clear();
  try {
    const InContext current(gpu_);
    const BesideCapture relaxed;
    latest_->wait();
    for (Layer& layer : layers_) layer.clear(PendingWork::kNone);
  } catch (const std::exception&) {
    // This is a forked child, or the GPU has failed.
    for (Layer& layer : layers_) layer.clear(PendingWork::kUnknown);
  }
}

LayerPlanes CudaKVCacheManager::planes(int layer) {
  if (auto* const host = layers_[layer].host()) return host->planes(Layer::kHostLayer);
  return layers_[layer].planes();
}

Buffers CudaKVCacheManager::buffers(int index, int64_t slots) {
  const Layer& layer = layers_[index];
  if (auto* const host = layer.host()) return host->buffers(Layer::kHostLayer, slots);
  return describe_buffers(layer.layout, slots, layer.memory());
}

void CudaKVCacheManager::transfer(const TransferJob& job, Direction direction) {
  const int64_t tokens = job.tokens();
  if (tokens == 0) return;
  in_order([&](Work& work) {
    if (is_host(job.keys.memory)) {
      transfer_on_host(work, *host_, job, direction);
    } else {
      const Tables tables = uploads_.send(work, job.segments, job.keys.block_size);
      launch_transfer(work, job, direction, tables, tokens);
    }
  });
}

void CudaKVCacheManager::store_with_copies(const TransferJob& job, KVCacheManager& owner,
                                           const TransferJob& of_copies) {
  if (is_host(job.keys.memory) || is_host(of_copies.keys.memory)) {
    return KVCacheManager::store_with_copies(job, owner, of_copies);
  }
  const auto launch = [&](Work& work) {
    const Tables tables = uploads_.send(work, job.segments, job.keys.block_size);
    const CopyTarget copies{of_copies.keys, of_copies.values,
                            uploads_.send(work, of_copies.segments, of_copies.keys.block_size)};
    launch_transfer(work, job, Direction::kStore, tables, job.tokens(), &copies);
  };
  in_order(launch, static_cast<CudaKVCacheManager*>(&owner));
}

void CudaKVCacheManager::move(std::span<const int> layers,
                              std::span<const SlotMove> moves) noexcept {
  try {
    std::vector<MovedPlane> planes;
    for (const int layer : layers) {
      if (auto* const host = layers_[layer].host()) {
        host->move({&Layer::kHostLayer, 1}, moves);
      } else {
        layers_[layer].list_planes(planes);
      }
    }
    if (!planes.empty()) in_order([&](Work& work) { launch_moves(work, planes, moves); });
  } catch (const std::exception& error) {
    if (loss_reason_.empty()) loss_reason_ = error.what();
  }
}

void CudaKVCacheManager::move_centred(int layer, std::span<const SlotMove> moves,
                                      Frame frame) noexcept {
  if (auto* const host = layers_[layer].host())
    return host->move_centred(Layer::kHostLayer, moves, frame);
  try {
    in_order(
        [&](Work& work) { launch_centred_moves(work, layers_[layer].planes(), moves, frame); });
  } catch (const std::exception& error) {
    if (loss_reason_.empty()) loss_reason_ = error.what();
  }
}

void CudaKVCacheManager::attend(const AttendJob& job) {
  in_order([&](Work& work) {
    if (is_host(job.keys.memory)) {
      attend_on_host(work, *host_, job);
    } else {
      launch_attention(work, {job});
    }
  });
}

bool CudaKVCacheManager::attend_with_copies(const AttendJob& job, KVCacheManager& owner,
                                            const AttendJob& over_copies) {
  if (is_host(job.keys.memory) || is_host(over_copies.keys.memory)) return false;
  in_order([&](Work& work) { launch_attention(work, {job, &over_copies}); },
           static_cast<CudaKVCacheManager*>(&owner));
  return true;
}

void CudaKVCacheManager::launch_attention(Work& work, JobPair jobs) {
  const AttendJob& job = jobs.stored;
  WaveArguments arguments = wave_arguments(work, jobs);
  arguments.sources[kStored].tables = uploads_.send(work, job.segments, job.keys.block_size);
  if (const AttendJob* const copies = jobs.copies) {
    arguments.sources[kCopies].tables =
        uploads_.send(work, copies->segments, copies->keys.block_size);
  }
  schedule_.make(gpu_, jobs);
  schedule_.run(work, uploads_, arguments);
}

void CudaKVCacheManager::turn(const TurnJob& job) {
  in_order([&](Work& work) { launch_turn(work, job); });
}

void CudaKVCacheManager::merge(const MergeJob& job) {
  in_order([&](Work& work) { launch_merge(work, job); });
}

void CudaKVCacheManager::summarize(const SummarizeJob& job) {
  if (is_host(job.keys.memory)) {
    host_->summarize(job);
  } else {
    in_order([&](Work& work) { launch_summarize(work, job); });
  }
}

void CudaKVCacheManager::select(const SelectJob& job) {
  in_order([&](Work& work) {
    if (is_host(job.keys.memory)) {
      select_on_host(work, *host_, job);
    } else {
      run_select(work, job);
    }
  });
}

void CudaKVCacheManager::add_importance(const ImportanceJob& given) {
  in_order([&](Work& work) {
    // Weighing needs no results, and any that were named would be copied or overwritten.
    AttendJob attention = given.attention;
    attention.out = {};
    attention.lse = {};
    attention.prior_out = {};
    attention.prior_lse = {};
    const Tensor kept_alive = point_keys_to(given.memory, work, attention);
    const ImportanceJob job{.attention = attention,
                            .lse = given.lse,
                            .sequences = given.sequences,
                            .block_size = given.block_size,
                            .importance = given.importance};
    if (is_host(given.memory)) {
      add_importance_on_host(work, *host_, job);
      return;
    }
    WaveArguments arguments = wave_arguments(work, {attention});
    AttendArguments& source = arguments.sources[kStored];
    source.lse = work.input(job.lse);
    source.tables = uploads_.send(work, attention.segments, attention.keys.block_size);
    arguments.importance = job.importance;
    arguments.sequences = uploads_.send(work, job.sequences, job.block_size);
    schedule_.make_weighing(gpu_, attention);
    schedule_.run(work, uploads_, arguments);
  });
}

void CudaKVCacheManager::zero_importance(int layer, int64_t first_slot, int64_t slots) {
  if (auto* const host = layers_[layer].host()) {
    host->zero_importance(Layer::kHostLayer, first_slot, slots);
    return;
  }
  const int64_t heads = layers_[layer].layout.keys.heads;
  const float* const first = layers_[layer].planes().summaries.importance + first_slot * heads;
  const int64_t bytes = slots * heads * sizeof(float);
  in_order([&](Work& work) {
    check(driver().cuMemsetD8Async(address_of(first), 0, bytes, work.stream),
          "clear the importance");
  });
}

void CudaKVCacheManager::prefetch_spilled(int layer, const AttendJob& job) noexcept {
  if (auto* const host = layers_[layer].host()) host->prefetch_spilled(Layer::kHostLayer, job);
}

}  // namespace kvx::cuda
