#pragma once

#include <optional>
#include <vector>

#include "backend/manager.h"
#include "cuda/attention.h"
#include "cuda/layer.h"

namespace kvx::cuda {

// Each call works in the caller's current stream, after all earlier calls on whichever stream.
class CudaKVCacheManager final : public KVCacheManager {
 public:
  explicit CudaKVCacheManager(Gpu& gpu);
  ~CudaKVCacheManager() override { clear(); }

  int64_t memory_size() const override { return gpu_.memory_bytes; }
  bool supports(const LayerLayout& layer, std::string& reason) const override;
  int64_t spare_blocks(int64_t blocks) const override;
  void check_ready() override;

  void resize(const Layout& layout) override;
  void realloc(int layer, int64_t slots, int64_t live_slots) override;
  void spill(int layer, const std::string& folder, int64_t live_slots) override;
  void populate(std::span<const int> layers, int64_t first_slot, int64_t slots) noexcept override;
  // The GPU keeps a plane's pages: mapping them again could fail in mid-step.
  void discard(int layer, int64_t first_slot, int64_t slots) noexcept override;
  void release_workspace() noexcept override;
  void clear() noexcept override;

  LayerPlanes planes(int layer) override;
  Buffers buffers(int layer, int64_t slots) override;

  void store(const TransferJob& job) override { transfer(job, true); }
  void gather(const TransferJob& job) override { transfer(job, false); }
  void move(std::span<const int> layers, std::span<const SlotMove> moves) noexcept override;
  // Nothing is prepared ahead, as a failure here undoes the store too.
  void attend(const AttendJob& job) override;
  void summarize(const SummarizeJob& job) override;
  void select(const SelectJob& job) override;
  void add_importance(const ImportanceJob& job) override;
  void zero_importance(int layer, int64_t first_slot, int64_t slots) override;
  void prefetch_spilled(int layer, const AttendJob& job) noexcept override;
  void deliver() override {}  // the stream orders results, and host tensors were waited for
  void synchronize() override;
  std::unique_ptr<DevicePlan> plan(const PlanShape& shape, std::string& reason) override;

 private:
  friend class FixedPlan;

  // Runs body(work) after all earlier work on the planes.
  template <class Body>
  void in_order(const Body& body) {
    Work work(gpu_);
    begin(work);
    try {
      body(work);
    } catch (...) {
      latest_->record(work.stream);
      throw;
    }
    latest_->record(work.stream);
    work.deliver();
  }
  void begin(Work& work);
  void transfer(const TransferJob& job, bool stores);

  Gpu& gpu_;
  const Layout* layout_ = nullptr;
  std::vector<Layer> layers_;
  // The host runs the jobs of spilled layers. This manager of its has no planes.
  const std::unique_ptr<KVCacheManager> host_ = host_device().make_manager();
  Uploads uploads_;
  Schedule schedule_;
  std::optional<Event> latest_;
  StreamId latest_stream_ = kAnyStream;
  // A graph's replays come after `latest_`, in its stream, and kvx does not see them.
  bool was_captured_ = false;
  std::string loss_;  // why the planes no longer hold what the tables say
};

}  // namespace kvx::cuda
