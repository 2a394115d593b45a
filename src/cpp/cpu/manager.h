// The KVCacheManager of the CPU. Its kernels have finished when a call returns.
#pragma once

#include <vector>

#include "backend/host_layer.h"
#include "backend/manager.h"
#include "base/resources.h"
#include "cpu/attention.h"
#include "cpu/query_rows.h"
#include "cpu/sketched_attention.h"
#include "cpu/summaries.h"

namespace kvx::cpu {

class CpuKVCacheManager final : public KVCacheManager {
 public:
  int64_t memory_size() const override { return system_memory(); }
  int64_t fast_memory_size() const override { return usable_memory(); }
  bool supports_sketches() const override { return true; }
  // Planes double, since unwritten room takes only address space.
  int64_t spare_blocks(int64_t blocks) const override { return blocks; }

  void resize(const Layout& layout) override;
  void realloc(int layer, int64_t slots, int64_t live_slots) override {
    layers_[layer].realloc(slots, live_slots);
  }
  void spill(int layer, const std::string& folder, int64_t live_slots) override {
    layers_[layer].spill(folder, live_slots);
  }
  void reserve_addresses(int layer, int64_t slots, int64_t live_slots) noexcept override {
    layers_[layer].reserve_addresses(slots, live_slots);
  }
  void populate(std::span<const int> layers, int64_t first_slot, int64_t slots) noexcept override;
  void discard(int layer, int64_t first_slot, int64_t slots) noexcept override {
    layers_[layer].discard(first_slot, slots);
  }
  int64_t page_bytes() const override { return page_size(); }
  int64_t workspace_bytes() const override {
    return attention_.workspace_bytes() + summaries_.workspace_bytes() +
           sketched_.workspace_bytes();
  }
  void release_workspace() noexcept override {
    attention_ = {};
    summaries_ = {};
    sketched_ = {};
  }
  void clear() noexcept override;

  LayerPlanes planes(int layer) override { return layers_[layer].planes(); }
  Buffers buffers(int layer, int64_t slots) override { return layers_[layer].buffers(slots); }

  void store(const TransferJob& job) override;
  void gather(const TransferJob& job) override;
  void move(std::span<const int> layers, std::span<const SlotMove> moves) noexcept override;
  void move_centred(int layer, std::span<const SlotMove> moves, Frame frame) noexcept override;
  void prepare(const AttendJob& job) override { attention_.prepare(kernels_, job); }
  void attend(const AttendJob& job) override { attention_.run(kernels_, job); }
  void turn(const TurnJob& job) override { run_turn(job); }
  void merge(const MergeJob& job) override { run_merge(kernels_, job); }
  void summarize(const SummarizeJob& job) override { summaries_.summarize(job); }
  void select(const SelectJob& job) override { summaries_.select(job); }
  void attend_by_sketches(int layer, const SketchJob& job) override {
    sketched_.run(job, layers_[layer]);
  }
  void add_importance(const ImportanceJob& job) override { summaries_.add_importance(job); }
  void prefetch_spilled(int layer, const AttendJob& job) noexcept override {
    layers_[layer].prefetch_spilled(job);
  }
  void synchronize() override {}

 private:
  int64_t bytes_of(std::span<const int> layers, int64_t slots) const;
  template <class Body>
  void for_each_token_plane(std::span<const int> layers, int threads, const Body& body) noexcept;

  const Kernels& kernels_ = chosen_kernels();
  std::vector<HostLayer> layers_;
  AttentionRunner attention_;
  SummaryRunner summaries_;
  SketchedAttention sketched_;
};

}  // namespace kvx::cpu
