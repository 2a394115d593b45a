// The KVCacheManager of an NVIDIA GPU.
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

  void store(const TransferJob& job) override { transfer(job, Direction::kStore); }
  void store_with_copies(const TransferJob& job, KVCacheManager& owner,
                         const TransferJob& of_copies) override;
  void gather(const TransferJob& job) override { transfer(job, Direction::kGather); }
  void move(std::span<const int> layers, std::span<const SlotMove> moves) noexcept override;
  void move_centred(int layer, std::span<const SlotMove> moves, Frame frame) noexcept override;
  // There is no `prepare`, as a failure in `attend` undoes the step's store too.
  void attend(const AttendJob& job) override;
  bool attend_with_copies(const AttendJob& job, KVCacheManager& owner,
                          const AttendJob& over_copies) override;
  void turn(const TurnJob& job) override;
  void merge(const MergeJob& job) override;
  void summarize(const SummarizeJob& job) override;
  void select(const SelectJob& job) override;
  void add_importance(const ImportanceJob& job) override;
  void zero_importance(int layer, int64_t first_slot, int64_t slots) override;
  void prefetch_spilled(int layer, const AttendJob& job) noexcept override;
  // The stream orders results on the GPU, and each call has already waited for those on the host.
  void deliver() override {}
  void synchronize() override;
  std::unique_ptr<DevicePlan> plan(const PlanShape& shape, std::string& reason) override;

 private:
  friend class FixedPlan;

  // Runs body(work) after all earlier work on the planes, and on those of their exact `copies`.
  template <class Body>
  void in_order(const Body& body, CudaKVCacheManager* copies = nullptr) {
    Work work(gpu_);
    order_after_earlier_work(work);
    if (copies) copies->order_after_earlier_work(work);
    const auto mark_end = [&] {
      latest_->record(work.stream);
      if (copies) copies->latest_->record(work.stream);
    };
    try {
      body(work);
    } catch (...) {
      mark_end();
      throw;
    }
    mark_end();
    work.deliver();
  }
  // Throws if the planes are lost.
  void order_after_earlier_work(Work& work);
  void transfer(const TransferJob& job, Direction direction);
  void launch_attention(Work& work, JobPair jobs);

  Gpu& gpu_;
  const Layout* layout_ = nullptr;
  std::vector<Layer> layers_;
  // A manager of the CPU, with no planes of its own, runs the jobs of spilled layers.
  const std::unique_ptr<KVCacheManager> host_ = host_device().make_manager();
  Uploads uploads_;
  Schedule schedule_;
  // The end of the cache's latest work, and the stream that it is in.
  std::optional<Event> latest_;
  StreamId latest_stream_ = kAnyStream;
  // A graph's replays come after `latest_`, in its stream, and kvx does not see them.
  bool was_captured_ = false;
  // If not empty, the planes do not hold what the block tables say, and this is why.
  std::string loss_reason_;
};

}  // namespace kvx::cuda
