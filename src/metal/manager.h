// The KVCacheManager of an Apple GPU.
#pragma once

#include <memory>
#include <vector>

#include "backend/device.h"
#include "metal/attention.h"
#include "metal/layer.h"
#include "metal/stream.h"
#include "metal/transfer.h"

namespace kvx::metal {

class MetalKVCacheManager final : public KVCacheManager {
 public:
  int64_t memory_size() const override { return find_gpu()->working_set_bytes; }
  int64_t spare_blocks(int64_t blocks) const override;
  // Metal may keep all of a buffer in memory.
  bool pays_for_free_blocks() const override { return true; }
  void check_ready() override;

  bool use_queue(void* queue) override;
  void join(KVCacheManager& main) override;
  void resize(const Layout& layout) override;
  void realloc(int layer, int64_t slots, int64_t live_slots) override;
  void spill(int layer, const std::string& folder, int64_t live_slots) override;
  void discard(int layer, int64_t first_slot, int64_t slots) noexcept override;
  void release_workspace() noexcept override;
  void clear() noexcept override;

  LayerPlanes planes(int layer) override;
  Buffers buffers(int layer, int64_t slots) override { return layers_[layer].buffers(slots); }
  void list_buffers(std::vector<Tensor>& buffers) override;

  void store(const TransferJob& job) override { store_both(job, nullptr); }
  void store_with_copies(const TransferJob& job, KVCacheManager&,
                         const TransferJob& of_copies) override {
    store_both(job, &of_copies);
  }
  bool store_from_copies(const TransferJob& job, KVCacheManager& owner,
                         std::span<const int32_t> slots) override;
  void gather(const TransferJob& job) override;
  void move(std::span<const int> layers, std::span<const SlotMove> moves) noexcept override;
  void move_centred(int layer, std::span<const SlotMove> moves, Frame frame) noexcept override;
  void compile(const AttendJob& job, const LayerPlanes* copies) override;
  void prepare(const AttendJob& job) override;
  void attend(const AttendJob& job) override { run_attention({job}); }
  bool attend_with_copies(const AttendJob& job, KVCacheManager&,
                          const AttendJob& over_copies) override;
  void turn(const TurnJob& job) override;
  void merge(const MergeJob& job) override;
  // The CPU works on anchors and importance, as the next launch needs the chosen blocks.
  void summarize(const SummarizeJob& job) override;
  void select(const SelectJob& job) override;
  void add_importance(const ImportanceJob& job) override;
  void prefetch_spilled(int layer, const AttendJob& job) noexcept override {
    layers_[layer].host().prefetch_spilled(job);
  }

  void synchronize() override { stream_->synchronize(); }
  void deliver() override { stream_->deliver(); }
  bool has_lost_tokens() override { return stream_->has_lost_planes(); }
  bool is_claimed_by_another_thread() override { return stream_->is_claimed_by_another_thread(); }

 private:
  void store_both(const TransferJob& job, const TransferJob* of_copies);
  void run_attention(JobParts jobs);

  std::vector<Layer> layers_;
  bool is_sparse_ = false;
  AttentionRunner attention_;
  // A manager of the CPU, with no planes of its own, runs the jobs on anchors and importance.
  const std::unique_ptr<KVCacheManager> host_ = host_device().make_manager();
  Stream own_stream_{" The cache is as it was before this call."};
  Stream* stream_ = &own_stream_;  // The managers of exact copies use that of the main one.
  HeldStores held_;                // It counts only while the stream is holding.
};

}  // namespace kvx::metal
