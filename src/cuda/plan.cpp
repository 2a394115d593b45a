// Plans: all that a step's kernels read and write besides the planes lies in one fixed workspace.
#include <algorithm>

#include "backend/limits.h"
#include "base/message.h"
#include "cuda/manager.h"
#include "cuda/transfer.h"

namespace kvx::cuda {

class FixedPlan final : public DevicePlan {
 public:
  FixedPlan(CudaKVCacheManager& manager, const PlanShape& shape)
      : manager_(manager), layout_(*manager.layout_), tokens_(shape.sequences * shape.queries) {
    const InContext current(manager.gpu_);
    std::vector<std::vector<Segment>> longest;
    for (const int64_t blocks : shape.blocks) {
      const int64_t end = std::min(blocks * layout_.block_size, kMaxTokens);
      groups_.emplace_back().packed.pack(
          longest.emplace_back(shape.sequences, Segment{nullptr, end, shape.queries}),
          layout_.block_size);
      groups_.back().offset = take(groups_.back().packed.device_bytes());
    }
    int64_t partial_bytes = 0;
    for (Layer& layer : manager.layers_) {
      const LayerPlanes pools = layer.planes();
      const int group = layer.layout.group;
      const AttendJob job{.keys = pools.keys,
                          .values = pools.values,
                          .segments = longest[group],
                          .query_heads = shape.query_heads,
                          .rule = {.causal = true,
                                   .window = static_cast<int32_t>(layout_.groups[group].window),
                                   .sink_tokens = static_cast<int32_t>(layout_.sink_tokens)}};
      Step& step = layers_.emplace_back();
      step.schedule.make(manager.gpu_, job);
      step.offset = take(std::ssize(step.schedule.bytes()));
      step.planes = layer.memory();
      partial_bytes = std::max(partial_bytes, step.schedule.partial_bytes());
    }
    partials_ = take(partial_bytes);
  }

  // With room to align it.
  int64_t workspace_bytes() const override { return bytes_ + kAlignment; }

  void bind(const Tensor* given) override {
    manager_.in_order([&](Work& work) {
      workspace_ =
          given ? work.here(*given) : work.allocate({nullptr, kUInt8, {workspace_bytes()}});
      work.gpu.allocator.note_use(workspace_.bytes(), kAnyStream);
      start_ = reinterpret_cast<std::byte*>(round_up(address_of(workspace_.bytes()), kAlignment));
      // Until the first update, the segments have no tokens, and a replay does nothing.
      check(driver().cuMemsetD8Async(address_of(start_), 0, partials_, work.stream),
            "make the plan");
      for (const Step& step : layers_) {
        const std::span<const std::byte> tasks = step.schedule.bytes();
        work.write(start_ + step.offset, tasks.data(), std::ssize(tasks));
      }
    });
  }

  bool is_current() const override {
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (!manager_.layers_[i].has(layers_[i].planes)) return false;
    }
    return true;
  }

  void update(int group, std::span<const Segment> segments) override {
    PackedTables& packed = groups_[group].packed;
    packed.pack(segments, layout_.block_size);
    manager_.in_order([&](Work& work) {
      work.write(start_ + groups_[group].offset, packed.bytes().data(), std::ssize(packed.bytes()));
    });
  }

  void run(int layer, const TransferJob* store, const AttendJob& job, bool is_in_step) override {
    const auto launch = [&](Work& work) {
      const Group& group = groups_[layout_.layers[layer].group];
      AttendArguments arguments = attend_arguments(work, job);
      arguments.tables = group.packed.at(start_ + group.offset);
      if (store) launch_transfer(work, *store, true, arguments.tables, tokens_);
      layers_[layer].schedule.run(work, arguments, start_ + layers_[layer].offset,
                                  reinterpret_cast<float*>(start_ + partials_));
    };
    if (Work work(manager_.gpu_, Work::kAllowCapture); work.is_captured()) {
      manager_.was_captured_ = true;
      return launch(work);
    }
    if (!is_in_step) {
      fail("run: the plan has not advanced since it was made, or since the sequences were edited.",
           " Call advance() before each step.");
    }
    manager_.in_order(launch);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  struct Group {
    PackedTables packed;
    int64_t offset = 0;
  };
  struct Step {
    Schedule schedule;
    int64_t offset = 0;
    PlaneMemory planes;  // held, so that even an outdated graph touches no freed memory
  };

  int64_t take(int64_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up(bytes, kAlignment));
  }

  CudaKVCacheManager& manager_;
  const Layout& layout_;
  const int64_t tokens_;
  std::vector<Group> groups_;
  std::vector<Step> layers_;
  int64_t bytes_ = 0, partials_ = 0;
  Tensor workspace_;
  std::byte* start_ = nullptr;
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
