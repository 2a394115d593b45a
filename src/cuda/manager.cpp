#include "cuda/manager.h"

#include <algorithm>

#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cuda/spilled.h"
#include "cuda/summaries.h"
#include "cuda/transfer.h"

namespace kvx::cuda {

CudaKVCacheManager::CudaKVCacheManager(Gpu& gpu) : gpu_(gpu) {
  const InContext current(gpu);
  latest_.emplace(gpu);
}

bool CudaKVCacheManager::supports(const LayerLayout& layer, std::string& reason) const {
  const LayerPlanes pools = describe_planes(layer, 1, gpu_.device(), {});
  reason = why_no_attention(gpu_, pools.keys, pools.values);
  return reason.empty();
}

// Spare room takes memory here. Without virtual memory, more of it makes up for the copies.
int64_t CudaKVCacheManager::spare_blocks(int64_t blocks) const {
  return std::max(blocks / (gpu_.granularity ? 16 : 4), std::min<int64_t>(blocks, 16));
}

void CudaKVCacheManager::check_ready() { const Work work(gpu_); }

void CudaKVCacheManager::begin(Work& work) {
  if (!loss_.empty()) {
    fail<DeviceError>("an earlier edit failed on the GPU, so the cache's tokens are lost: ", loss_,
                      " Call cache.clear().");
  }
  if (latest_stream_ == work.stream_id()) return;
  if (was_captured_) check(driver().cuCtxSynchronize(), "run earlier work");
  latest_->hold_back(work.stream);
  latest_stream_ = work.stream_id();
}

void CudaKVCacheManager::synchronize() {
  Work work(gpu_);
  begin(work);
  was_captured_ ? work.wait() : latest_->wait();
}

void CudaKVCacheManager::resize(const Layout& layout) {
  layout_ = &layout;
  layers_.clear();
  in_order([&](Work& work) {
    for (const LayerLayout& layer : layout.layers)
      layers_.emplace_back(work, layer, layout.block_size);
  });
}

void CudaKVCacheManager::realloc(int layer, int64_t slots, int64_t live_slots) {
  if (auto* const host = layers_[layer].host()) return host->realloc(0, slots, live_slots);
  in_order([&](Work& work) { layers_[layer].grow(work, slots, live_slots); });
}

void CudaKVCacheManager::spill(int layer, const std::string& folder, int64_t live_slots) {
  if (auto* const host = layers_[layer].host()) {
    if (!folder.empty()) host->spill(0, folder, live_slots);
    return;
  }
  in_order([&](Work& work) { layers_[layer].spill(work, *layout_, folder, live_slots); });
}

void CudaKVCacheManager::populate(std::span<const int> layers, int64_t first_slot,
                                  int64_t slots) noexcept {
  constexpr int kOnly[] = {0};
  for (const int layer : layers) {
    if (auto* const host = layers_[layer].host()) host->populate(kOnly, first_slot, slots);
  }
}

void CudaKVCacheManager::discard(int layer, int64_t first_slot, int64_t slots) noexcept {
  if (auto* const host = layers_[layer].host()) host->discard(0, first_slot, slots);
}

void CudaKVCacheManager::release_workspace() noexcept {
  host_->release_workspace();
  uploads_ = {};
  try {
    const Work work(gpu_);
    gpu_.allocator.collect();
  } catch (const std::exception&) {
    // In a capture, or a forked child. The next allocation collects.
  }
}

// A garbage collector may come here at any time, so it must not disturb a capture.
void CudaKVCacheManager::clear() noexcept {
  loss_.clear();
  try {
    const InContext current(gpu_);
    const BesideCapture relaxed;
    latest_->wait();
    for (Layer& layer : layers_) layer.clear(true);
  } catch (const std::exception&) {
    for (Layer& layer : layers_) layer.clear(false);  // in a forked child, or on a failed GPU
  }
}

LayerPlanes CudaKVCacheManager::planes(int layer) {
  auto* const host = layers_[layer].host();
  return host ? host->planes(0) : layers_[layer].planes();
}

Buffers CudaKVCacheManager::buffers(int index, int64_t slots) {
  const Layer& layer = layers_[index];
  return layer.host() ? layer.host()->buffers(0, slots)
                      : describe_buffers(layer.layout, slots, layer.memory());
}

void CudaKVCacheManager::transfer(const TransferJob& job, bool stores) {
  int64_t tokens = 0;
  for (const Segment& segment : job.segments) tokens += segment.count;
  if (tokens == 0) return;
  in_order([&](Work& work) {
    if (is_host(job.keys.memory)) return transfer_on_host(work, *host_, job, stores);
    launch_transfer(work, job, stores, uploads_.send(work, job.segments, job.keys.block_size),
                    tokens);
  });
}

void CudaKVCacheManager::move(std::span<const int> layers,
                              std::span<const SlotMove> moves) noexcept {
  constexpr int kOnly[] = {0};
  try {
    std::vector<MovedPlane> planes;
    for (const int layer : layers) {
      auto* const host = layers_[layer].host();
      host ? host->move(kOnly, moves) : layers_[layer].list_planes(planes);
    }
    if (!planes.empty()) in_order([&](Work& work) { launch_moves(work, planes, moves); });
  } catch (const std::exception& error) {
    if (loss_.empty()) loss_ = error.what();
  }
}

void CudaKVCacheManager::attend(const AttendJob& job) {
  in_order([&](Work& work) {
    if (is_host(job.keys.memory)) return attend_on_host(work, *host_, job);
    AttendArguments arguments = attend_arguments(work, job);
    arguments.tables = uploads_.send(work, job.segments, job.keys.block_size);
    schedule_.make(gpu_, job);
    schedule_.run(work, uploads_, arguments);
  });
}

void CudaKVCacheManager::summarize(const SummarizeJob& job) {
  if (is_host(job.keys.memory)) return host_->summarize(job);
  in_order([&](Work& work) { launch_summarize(work, job); });
}

void CudaKVCacheManager::select(const SelectJob& job) {
  in_order([&](Work& work) {
    !is_host(job.keys.memory) ? run_select(work, job) : select_on_host(work, *host_, job);
  });
}

void CudaKVCacheManager::add_importance(const ImportanceJob& given) {
  in_order([&](Work& work) {
    AttendJob attention = given.attention;
    attention.out = attention.lse = attention.prior_out = attention.prior_lse = {};
    const Tensor keys = bring_keys(work, attention, given.memory);
    const ImportanceJob job{attention, given.lse, given.sequences, given.block_size,
                            given.importance};
    if (is_host(given.memory)) return weigh_on_host(work, *host_, job);
    AttendArguments arguments = attend_arguments(work, attention);
    arguments.lse = work.input(job.lse);
    arguments.importance = job.importance;
    arguments.tables = uploads_.send(work, attention.segments, attention.keys.block_size);
    arguments.sequences = uploads_.send(work, job.sequences, job.block_size);
    schedule_.make(gpu_, attention, true);
    schedule_.run(work, uploads_, arguments);
  });
}

void CudaKVCacheManager::zero_importance(int layer, int64_t first_slot, int64_t slots) {
  if (auto* const host = layers_[layer].host()) return host->zero_importance(0, first_slot, slots);
  const int64_t heads = layers_[layer].layout.keys.heads;
  const float* const first = layers_[layer].planes().summaries.importance + first_slot * heads;
  in_order([&](Work& work) {
    check(
        driver().cuMemsetD8Async(address_of(first), 0, slots * heads * sizeof(float), work.stream),
        "clear the importance");
  });
}

void CudaKVCacheManager::prefetch_spilled(int layer, const AttendJob& job) noexcept {
  if (auto* const host = layers_[layer].host()) host->prefetch_spilled(0, job);
}

}  // namespace kvx::cuda
