#pragma once

#include <array>
#include <vector>

#include "backend/device.h"
#include "backend/host_layer.h"
#include "metal/attention.h"
#include "metal/memory.h"
#include "metal/stream.h"

namespace kvx::metal {

// The planes are the CPU's own mapped pages, which shared buffers wrap without a copy.
class MetalKVCacheManager final : public KVCacheManager {
 public:
  int64_t memory_size() const override { return find_gpu()->working_set_bytes; }
  int64_t spare_blocks(int64_t blocks) const override;

  bool use_queue(void* queue) override { return stream_.use_queue(queue), true; }
  void resize(const Layout& layout) override;
  void realloc(int layer, int64_t slots, int64_t live_slots) override;
  void spill(int layer, const std::string& folder, int64_t live_slots) override;
  void discard(int layer, int64_t first_slot, int64_t slots) noexcept override;
  void release_workspace() noexcept override;
  void clear() noexcept override;

  LayerPlanes planes(int layer) override;
  Buffers buffers(int layer, int64_t slots) override;

  void store(const TransferJob& job) override;
  void gather(const TransferJob& job) override;
  void move(std::span<const int> layers, std::span<const SlotMove> moves) noexcept override;
  void prepare(const AttendJob& job) override;
  void attend(const AttendJob& job) override;
  // Anchors and importance are the CPU's work: the host needs the chosen blocks for the next
  // launch.
  void summarize(const SummarizeJob& job) override;
  void select(const SelectJob& job) override;
  void add_importance(const ImportanceJob& job) override;
  void prefetch_spilled(int layer, const AttendJob& job) noexcept override {
    layers_[layer].host.prefetch_spilled(job);
  }
  void synchronize() override { stream_.is_shared() ? stream_.catch_up() : stream_.wait(); }

 private:
  struct Layer {
    HostLayer host;
    std::array<Object, kPlanes> wrappers = {};  // made when they are needed

    // Null for an absent plane.
    const Object& buffer(int plane);
  };

  // Returns whether the kernels use the caller's own memory.
  bool transfer(const TransferJob& job, bool stores);
  void launch_moves(std::span<const int> layers, MoveArguments& arguments);

  std::vector<Layer> layers_;
  AttentionRunner attention_;
  // The host runs the jobs on anchors and importance. This manager of its has no planes.
  const std::unique_ptr<KVCacheManager> host_ = host_device().make_manager();
  Stream stream_;  // last, as it waits for the work that uses the rest
};

}  // namespace kvx::metal
