// The KVCacheManager of an Apple GPU.
#pragma once

#include <array>
#include <vector>

#include "backend/device.h"
#include "backend/host_layer.h"
#include "metal/attention.h"
#include "metal/memory.h"
#include "metal/stream.h"

namespace kvx::metal {

// The planes are the host's mapped pages, which shared Metal buffers wrap without a copy.
class MetalKVCacheManager final : public KVCacheManager {
 public:
  int64_t memory_size() const override { return find_gpu()->working_set_bytes; }
  int64_t spare_blocks(int64_t blocks) const override;

  bool use_queue(void* queue) override;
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
  void move_centred(int layer, std::span<const SlotMove> moves, Frame frame) noexcept override;
  void prepare(const AttendJob& job) override;
  void attend(const AttendJob& job) override;
  // The CPU works on anchors and importance, as the next launch needs the chosen blocks.
  void summarize(const SummarizeJob& job) override;
  void select(const SelectJob& job) override;
  void add_importance(const ImportanceJob& job) override;
  void prefetch_spilled(int layer, const AttendJob& job) noexcept override {
    layers_[layer].host.prefetch_spilled(job);
  }
  void synchronize() override;

 private:
  struct Layer {
    HostLayer host;
    std::array<Object, kPlanes> buffers = {};

    // Returns the buffer that wraps a plane, which is made on first use. An absent plane has null.
    const Object& buffer(int plane);
    void realloc_plane(int plane, int64_t slots, int64_t live_slots);
  };

  // Launches the job's kernels, and returns whether they use the caller's own memory.
  bool transfer(const TransferJob& job, Direction direction);
  // Launches the moves in `arguments` for each layer, and empties that list.
  void launch_moves(std::span<const int> layers, MoveArguments& arguments);

  std::vector<Layer> layers_;
  AttentionRunner attention_;
  // A manager of the CPU, with no planes of its own, runs the jobs on anchors and importance.
  const std::unique_ptr<KVCacheManager> host_ = host_device().make_manager();
  // This member is last because its destructor waits for the work that uses the others.
  Stream stream_;
};

}  // namespace kvx::metal
