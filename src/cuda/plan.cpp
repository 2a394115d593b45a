// A GPU's part of a kvx::Plan. A graph replays fixed addresses, so all that a step's kernels use
// besides the planes and the caller's tensors lies in one workspace: the tables of each layer
// group, the tasks of each layer, and then the partial results.
#include <algorithm>

#include "backend/limits.h"
#include "base/message.h"
#include "cuda/manager.h"
#include "cuda/transfer.h"

namespace kvx::cuda {

class FixedPlan final : public DevicePlan {
 public:
  FixedPlan(CudaKVCacheManager& manager, const PlanShape& shape)
      : manager_(manager),
        layout_(*manager.layout_),
        step_tokens_(shape.sequences * shape.queries) {
    const InContext current(manager.gpu_);
    // Everything is sized for the longest sequences that the plan allows.
    std::vector<std::vector<Segment>> longest;  // by layer group
    for (const int64_t blocks : shape.blocks) {
      const Segment segment{.blocks = nullptr,
                            .end = std::min(blocks * layout_.block_size, kMaxTokens),
                            .count = shape.queries};
      longest.emplace_back(shape.sequences, segment);
      GroupTables& tables = tables_.emplace_back();
      tables.packed.pack(longest.back(), layout_.block_size);
      tables.offset = add_to_workspace(tables.packed.device_bytes());
    }
    int64_t partial_bytes = 0;
    for (Layer& layer : manager.layers_) {
      const LayerPlanes planes = layer.planes();
      const int layer_group = layer.layout.layer_group;
      const AttendJob job{
          .keys = planes.keys,
          .values = planes.values,
          .segments = longest[layer_group],
          .query_heads = shape.query_heads,
          .rule = {.causal = true,
                   .window = static_cast<int32_t>(layout_.layer_groups[layer_group].window),
                   .sink_tokens = static_cast<int32_t>(layout_.sink_tokens)}};
      LayerTasks& tasks = layers_.emplace_back();
      tasks.schedule.make(manager.gpu_, job);
      tasks.offset = add_to_workspace(std::ssize(tasks.schedule.bytes()));
      tasks.planes = layer.memory();
      partial_bytes = std::max(partial_bytes, tasks.schedule.partial_bytes());
    }
    partials_offset_ = add_to_workspace(partial_bytes);
  }

  // The size includes room to align a workspace that starts anywhere.
  int64_t workspace_bytes() const override { return used_bytes_ + kAlignment; }

  void bind(const Tensor* given) override {
    manager_.in_order([&](Work& work) {
      if (given) {
        workspace_ = work.to_gpu(*given);
      } else {
        workspace_ = work.allocate(Tensor(nullptr, kUInt8, {workspace_bytes()}));
      }
      work.gpu.allocator.note_use(workspace_.bytes(), kAnyStream);
      start_ = reinterpret_cast<std::byte*>(round_up(address_of(workspace_.bytes()), kAlignment));
      // Until the first update, the segments have no tokens, and a replay does nothing.
      check(driver().cuMemsetD8Async(address_of(start_), 0, partials_offset_, work.stream),
            "make the plan");
      for (const LayerTasks& tasks : layers_) {
        const std::span<const std::byte> bytes = tasks.schedule.bytes();
        work.write(start_ + tasks.offset, bytes.data(), std::ssize(bytes));
      }
    });
  }

  bool is_current() const override {
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (!manager_.layers_[i].is_still_at(layers_[i].planes)) return false;
    }
    return true;
  }

  void update(int layer_group, std::span<const Segment> segments) override {
    GroupTables& tables = tables_[layer_group];
    tables.packed.pack(segments, layout_.block_size);
    const std::span<const std::byte> bytes = tables.packed.bytes();
    manager_.in_order(
        [&](Work& work) { work.write(start_ + tables.offset, bytes.data(), std::ssize(bytes)); });
  }

  void run(int layer, const TransferJob* store, const AttendJob& job, bool is_in_step) override {
    // A captured launch does not run yet, so it must not be ordered with the cache's other work.
    if (Work work(manager_.gpu_, Work::kAllowCapture); work.is_captured()) {
      manager_.was_captured_ = true;
      launch(work, layer, store, job);
      return;
    }
    if (!is_in_step) {
      fail("run: the plan has not advanced since it was made, or since the sequences were edited.",
           " Call advance() before each step.");
    }
    manager_.in_order([&](Work& work) { launch(work, layer, store, job); });
  }

 private:
  static constexpr int64_t kAlignment = 256;

  struct GroupTables {
    PackedTables packed;
    int64_t offset = 0;
  };
  struct LayerTasks {
    Schedule schedule;
    int64_t offset = 0;
    // The plan keeps the planes alive, so that even an outdated graph touches no freed memory.
    PlaneMemory planes;
  };

  // Returns the offset of the added bytes.
  int64_t add_to_workspace(int64_t bytes) {
    const int64_t offset = used_bytes_;
    used_bytes_ += round_up(bytes, kAlignment);
    return offset;
  }

  void launch(Work& work, int layer, const TransferJob* store, const AttendJob& job) const {
    const GroupTables& tables = tables_[layout_.layers[layer].layer_group];
    const LayerTasks& tasks = layers_[layer];
    AttendArguments arguments = attend_arguments(work, job);
    arguments.tables = tables.packed.at(start_ + tables.offset);
    if (store) launch_transfer(work, *store, Direction::kStore, arguments.tables, step_tokens_);
    auto* const partials = reinterpret_cast<float*>(start_ + partials_offset_);
    tasks.schedule.run(work, arguments, start_ + tasks.offset, partials);
  }

  CudaKVCacheManager& manager_;
  const Layout& layout_;
  const int64_t step_tokens_;  // of all the sequences together
  std::vector<GroupTables> tables_;
  std::vector<LayerTasks> layers_;
  int64_t used_bytes_ = 0;
  int64_t partials_offset_ = 0;
  Tensor workspace_;
  std::byte* start_ = nullptr;  // the aligned address that offsets count from
};

std::unique_ptr<DevicePlan> CudaKVCacheManager::plan(const PlanShape& shape, std::string& reason) {
  const auto spilled = std::ranges::find_if(layers_, &Layer::host);
  if (spilled == layers_.end()) return std::make_unique<FixedPlan>(*this, shape);
  reason =
      text("layer ", spilled - layers_.begin(), " has spilled, or would with room for max_tokens,",
           " and the CPU serves it. Raise memory_limit.");
  return nullptr;
}

}  // namespace kvx::cuda
